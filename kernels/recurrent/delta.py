"""Launches the gated delta rule: one kernel for decoding, and two more for prefill."""

from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor

from nibble.kernels.recurrent.delta_scan import delta_scan, delta_solve
from nibble.kernels.recurrent.delta_step import delta_step
from nibble.kernels.recurrent.kda_solve import kda_solve
from nibble.kernels.recurrent.sequences import (
    has_prefill,
    metadata_arguments,
    stepped_len,
    with_token_stride,
)
from nibble.kernels.runtime.launch import (
    cache_pointer,
    launch_kernel,
    next_power_of_2,
    num_sms,
    nvidia_arch,
    pdl_options,
)
from nibble.kernels.specs import DeltaRule, RecurrentMetadata

# This and Hopper's tiles were measured on an H100 with the heads of Qwen3.6-35B-A3B.
STEP_ROWS = 8
# In a mixed step, a grid for the most work that the shapes allow would be mostly idle programs, at
# a nanosecond each. So grids stop at this many programs for each SM, with a grid-stride loop.
STEP_PROGRAMS, SOLVE_PROGRAMS, SCAN_PROGRAMS = 28, 2, 4  # Registers limit the first to 28.


@dataclass(frozen=True)
class Geometry:
    """A layer's sizes, as compile-time constants of the kernels."""

    heads: int
    value_dim: int
    key_dim: int
    group: int  # value head h reads key head (h + offset) // group
    offset: int
    slot_stride: int
    eps: float
    per_channel: bool
    lower_bound: float  # 0 for none

    @property
    def key_block(self) -> int:
        return max(16, next_power_of_2(self.key_dim))

    @property
    def width(self) -> int:
        return self.heads * self.value_dim

    @property
    def scale(self) -> float:
        return float(self.key_dim**-0.5)


@dataclass(frozen=True)
class Tiles:
    chunk: int  # tokens, at most 64
    scan_rows: int  # rows of a head's state for each program
    scan_stages: int


def choose_tiles(geometry: Geometry, dtype: torch.dtype, arch: int) -> Tiles:
    if dtype == torch.float32 or geometry.key_block > 128:
        return Tiles(16, 16, 1)
    if arch == 90:  # With more tokens, KDA's solve would spill.
        return Tiles(32 if geometry.per_channel else 64, 64, 3)
    # These fit 64 KiB of shared memory. For AMD, Triton 3.7 fails to compile a second stage.
    return Tiles(32, 32, 2 if arch else 1)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    ssm_state: Tensor,
    metadata: RecurrentMetadata,
    spec: DeltaRule,
) -> Tensor:
    """Compute the output [T, heads * value_dim], and update ssm_state in place."""
    num_tokens, heads, value_dim = v.shape
    out = v.new_empty((num_tokens, heads * value_dim))
    if not (out.numel() and len(metadata.read_slots)):
        return out.zero_()
    if not ssm_state[0].is_contiguous():
        raise ValueError("each slot of the recurrent state must be contiguous")
    sizes = heads, value_dim, k.shape[2], spec.group_size, spec.head_offset, ssm_state.stride(0)
    geometry = Geometry(*sizes, spec.norm_eps, spec.per_channel, float(spec.lower_bound or 0))
    grid = heads * triton.cdiv(value_dim, STEP_ROWS), len(metadata.read_slots)
    if has_prefill(metadata):
        grid = _grid(*grid, STEP_PROGRAMS, v.device)
    elif metadata.states_only:  # Every other sequence is skipped, so an odd stride evens the work.
        grid = grid[0], grid[1] // 2 | 1
    launch_kernel(
        delta_step,
        grid,
        *_strided([q, k, v, a, b]),
        spec.a_log,
        spec.dt_bias,
        cache_pointer(ssm_state),
        out,
        *metadata_arguments(metadata),
        num_tokens,
        TOKENS=stepped_len(metadata),
        STATES_ONLY=metadata.states_only,
        ROWS=STEP_ROWS,
        G=geometry,
        num_warps=1,  # No reduction then crosses warps.
        **pdl_options(v.device),
    )
    if num_tokens > 1 and has_prefill(metadata):
        tiles = choose_tiles(geometry, v.dtype, nvidia_arch(v.device))
        chunk_matrices = _solve([q, k, a, b], metadata, spec, geometry, tiles)
        if spec.per_channel:  # Each value head has decayed queries and keys of its own.
            (q, k), geometry = chunk_matrices.pop().unbind(1), replace(geometry, group=1, offset=0)
        _scan([q, k, v], chunk_matrices, cache_pointer(ssm_state), out, metadata, geometry, tiles)
    return out


def _solve(
    inputs: list[Tensor],
    metadata: RecurrentMetadata,
    spec: DeltaRule,
    geometry: Geometry,
    tiles: Tiles,
) -> list[Tensor]:
    q, num_seqs = inputs[0], len(metadata.read_slots)
    shape = len(q), geometry.heads
    chunk_matrices = [q.new_empty((*shape, width)) for width in (tiles.chunk, geometry.key_block)]
    max_chunks = len(q) // tiles.chunk + num_seqs
    factors = (max_chunks, geometry.heads, geometry.key_block) if spec.per_channel else (*shape, 4)
    chunk_matrices.append(q.new_empty(factors, dtype=torch.float32))
    if spec.per_channel:
        chunk_matrices.append(q.new_empty((len(q), 2, geometry.heads, geometry.key_dim)))
    launch_kernel(
        kda_solve if spec.per_channel else delta_solve,
        _grid(geometry.heads, max_chunks, SOLVE_PROGRAMS, q.device),
        *_strided(inputs),
        spec.a_log,
        spec.dt_bias,
        *chunk_matrices,
        metadata.query_start_loc,
        num_seqs,
        CHUNK=tiles.chunk,
        G=geometry,
        num_stages=1,
        **pdl_options(q.device),
    )
    return chunk_matrices


def _scan(
    inputs: list[Tensor],
    chunk_matrices: list[Tensor],
    ssm_state: Tensor,
    out: Tensor,
    metadata: RecurrentMetadata,
    geometry: Geometry,
    tiles: Tiles,
) -> None:
    num_seqs = len(metadata.read_slots)
    blocks = geometry.heads * triton.cdiv(geometry.value_dim, tiles.scan_rows)
    launch_kernel(
        delta_scan,
        _grid(blocks, num_seqs, SCAN_PROGRAMS, out.device),
        *_strided(inputs),
        *chunk_matrices,
        ssm_state,
        out,
        *metadata_arguments(metadata),
        CHUNK=tiles.chunk,
        ROWS=tiles.scan_rows,
        STAGES=tiles.scan_stages,
        G=geometry,
        num_stages=1,
        **pdl_options(out.device),
    )


def _strided(tensors: list[Tensor]) -> list[Tensor | int]:
    return [argument for tensor in tensors for argument in with_token_stride(tensor)]


def _grid(
    blocks: int, max_items: int, programs_per_sm: int, device: torch.device
) -> tuple[int, int]:
    return blocks, min(max_items, max(programs_per_sm * num_sms(device) // blocks, 1))
