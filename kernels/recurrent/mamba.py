"""Launches Mamba-2: one kernel for prefill, and one for decoding and for verify steps."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from nibble.kernels.recurrent.mamba_kernels import (
    SEGMENT,
    Geometry,
    mamba_chunk_scan,
    mamba_state_update,
)
from nibble.kernels.recurrent.sequences import (
    has_prefill,
    metadata_arguments,
    stepped_len,
    with_token_stride,
)
from nibble.kernels.runtime.launch import (
    cache_pointer,
    launch_kernel,
    num_sms,
    nvidia_arch,
    pdl_options,
)
from nibble.kernels.specs import Mamba, RecurrentMetadata

# tf32 has the precision of float16 and the range of float32. tf32x3 is nearly as exact as float32.
NVIDIA_PRECISIONS = {torch.float16: "tf32", torch.float32: "tf32x3"}
# On these GPUs, Triton 3.6 and 3.7 can compile a race into a pipelined loop that carries a state
# through tcgen05 MMAs (triton-lang/triton#10590). With two warps, they use mma.sync instead.
TCGEN05_ARCHS = (100, 103, 110)


@dataclass(frozen=True)
class Tiles:
    rows: int  # a head's channels for each program
    warps: int
    chunk: int = 1  # tokens
    stages: int = 1


def update_tiles(geometry: Geometry) -> Tiles:
    rows = max(2048 // geometry.state_block, 1)
    return Tiles(min(rows, triton.next_power_of_2(geometry.head_dim)), 4)


def chunk_tiles(
    geometry: Geometry, dtype: torch.dtype, arch: int, sm_count: int
) -> tuple[Tiles, Tiles | None]:
    """Choose the prefill tiles, and perhaps others for a sequence that fills most of a step."""
    if (arch, dtype, geometry.head_dim, geometry.state_block) == (90, torch.bfloat16, 64, 128):
        # On an H100 with 64 heads, 64 prompts of 128 tokens take 333 us in whole heads and 633 in
        # halves. One of 8192 tokens takes 391 and 248, since whole heads leave SMs idle.
        halves = Tiles(32, 4, 64, 3) if 2 * geometry.heads <= sm_count else None
        return Tiles(64, 4, 64, 2), halves
    # Only bfloat16 is multiplied as it is. Other types are upcast, and take twice the room.
    chunk = {torch.bfloat16: 64, torch.float16: 32}.get(dtype, 16)
    chunk = max(chunk * 128 // max(geometry.state_block, 128), 16)
    rows = 32 if geometry.head_dim > 16 and geometry.state_block <= 256 else 16
    if arch in TCGEN05_ARCHS:
        return Tiles(rows, 2, min(chunk, 32), 2), None
    return Tiles(rows, 4, chunk, 3 if arch == 90 else 2), None


def scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    ssm_state: Tensor,
    metadata: RecurrentMetadata,
    spec: Mamba,
) -> Tensor:
    """Compute Mamba-2's output [T, heads * head_dim], and update ssm_state in place."""
    out = torch.empty(x.shape, dtype=spec.output_dtype(x.dtype), device=x.device)
    if not out.numel():
        return out.flatten(1)
    (num_tokens, heads, head_dim), num_seqs = x.shape, len(metadata.read_slots)
    geometry, arch, sm_count = _describe(ssm_state, spec), nvidia_arch(x.device), num_sms(x.device)
    inputs: list[Tensor | int] = [
        arg for tensor in (x, b, c, dt) for arg in with_token_stride(tensor)
    ]
    inputs += spec.a, spec.d, spec.dt_bias
    inputs += out, cache_pointer(ssm_state), ssm_state.stride(0)
    arguments = *inputs, *metadata_arguments(metadata)

    def launch_prefill(tiles: Tiles, above_len: int, max_len: int, max_seqs: int) -> None:
        programs = heads * triton.cdiv(head_dim, tiles.rows)
        # Most sequences may be decoding, and a program for each would take time even when idle.
        seq_stride = min(max_seqs, max(4 * sm_count // programs, 1))
        launch_kernel(
            mamba_chunk_scan,
            (programs, seq_stride),
            *arguments,
            above_len,
            max_len,
            out.new_empty((seq_stride * programs, 2, SEGMENT.value), dtype=torch.float32),
            ROWS=tiles.rows,
            CHUNK=tiles.chunk,
            STAGES=tiles.stages,
            PRECISION=NVIDIA_PRECISIONS.get(x.dtype, "ieee") if arch else "ieee",
            G=geometry,
            num_warps=tiles.warps,
            **pdl_options(x.device),
        )

    if num_tokens > 1 and has_prefill(metadata):
        usual, dominant = chunk_tiles(geometry, x.dtype, arch, sm_count)
        max_len = num_tokens * 3 // 4 if dominant else num_tokens
        launch_prefill(usual, 1, max_len, num_seqs)
        if dominant:
            launch_prefill(dominant, max_len, num_tokens, 1)
    tiles = update_tiles(geometry)
    launch_kernel(
        mamba_state_update,
        (heads * triton.cdiv(head_dim, tiles.rows), num_seqs),
        *arguments,
        num_tokens,
        TOKENS=stepped_len(metadata),
        STATES_ONLY=metadata.states_only,
        ROWS=tiles.rows,
        G=geometry,
        num_warps=tiles.warps,
        **pdl_options(x.device),
    )
    return out.flatten(1)


def _describe(ssm_state: Tensor, spec: Mamba) -> Geometry:
    _, heads, head_dim, state_dim = ssm_state.shape
    block = max(triton.next_power_of_2(state_dim), 16)
    low, high = (float(min(limit, 1e30)) for limit in spec.dt_limits)
    return Geometry(heads, head_dim, state_dim, block, spec.group_size, spec.head_offset, low, high)
