"""Launches Mamba-2: one kernel for prompts, and one for sequences with a single token."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from nibble.kernels.recurrent.mamba_kernels import SPAN, Shape, mamba_chunks, mamba_update
from nibble.kernels.recurrent.sequences import rows, step_arguments
from nibble.kernels.reference.mamba import output_dtype
from nibble.kernels.runtime.launch import launch_kernel, num_sms, nvidia_arch, pdl_options
from nibble.kernels.specs import Mamba, RecurrentMetadata

# tf32 has the digits of float16 and the range of float32. Three of its products are nearly exact.
NVIDIA_PRECISIONS = {torch.float16: "tf32", torch.float32: "tf32x3"}


@dataclass(frozen=True)
class Tiles:
    rows: int  # of a head's channels
    warps: int
    chunk: int = 1  # tokens
    stages: int = 1


def update_tiles(shape: Shape) -> Tiles:
    return Tiles(min(max(2048 // shape.state_block, 1), triton.next_power_of_2(shape.head_dim)), 4)


def chunk_tiles(
    shape: Shape, dtype: torch.dtype, arch: int, processors: int
) -> tuple[Tiles, Tiles | None]:
    """Tiles for any prompt, and perhaps others for one that has most of a step to itself."""
    if (arch, dtype, shape.head_dim, shape.state_block) == (90, torch.bfloat16, 64, 128):
        # On an H100 with 64 heads, 64 prompts of 128 tokens take 333 us in whole heads and 633 in
        # halves. One of 8192 tokens takes 391 and 248, since whole heads leave processors idle.
        halves = Tiles(32, 4, 64, 3) if 2 * shape.heads <= processors else None
        return Tiles(64, 4, 64, 2), halves
    # Only bfloat16 is multiplied as it is; the others' operands take twice the room.
    chunk = {torch.bfloat16: 64, torch.float16: 32}.get(dtype, 16)
    chunk = max(chunk * 128 // max(shape.state_block, 128), 16)
    rows = 32 if shape.head_dim > 16 and shape.state_block <= 256 else 16
    return Tiles(rows, 4, chunk, 3 if arch in (90, 100, 103, 110) else 2), None


def scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    state: Tensor,
    recurrence: RecurrentMetadata,
    spec: Mamba,
) -> Tensor:
    out = torch.empty(x.shape, dtype=output_dtype(x.dtype), device=x.device)
    if not out.numel():
        return out.flatten(1)
    (num_tokens, heads, head_dim), num_seqs = x.shape, len(recurrence.read_slots)
    shape, arch, processors = (
        _describe(state, spec),
        nvidia_arch(x.device),
        num_sms(x.device),
    )
    inputs = *rows(x), *rows(b), *rows(c), *rows(dt), spec.a, spec.d, spec.dt_bias
    arguments = *inputs, out, state, state.stride(0), *step_arguments(recurrence)

    def prompts(tiles: Tiles, above: int, most: int, count: int) -> None:
        programs = heads * triton.cdiv(head_dim, tiles.rows)
        # Not one for each sequence: most may have a single token, and idle programs take time too.
        lanes = min(count, max(4 * processors // programs, 1))
        launch_kernel(
            mamba_chunks,
            (programs, lanes),
            *arguments,
            above,
            most,
            out.new_empty((lanes * programs, 2, SPAN.value), dtype=torch.float32),
            ROWS=tiles.rows,
            CHUNK=tiles.chunk,
            STAGES=tiles.stages,
            PRECISION=NVIDIA_PRECISIONS.get(x.dtype, "ieee") if arch else "ieee",
            G=shape,
            num_warps=tiles.warps,
            **pdl_options(x.device),
        )

    if num_tokens > 1 and not recurrence.decode_only:
        usual, lone = chunk_tiles(shape, x.dtype, arch, processors)
        most = num_tokens * 3 // 4 if lone else num_tokens
        prompts(usual, 1, most, num_seqs)
        if lone:
            prompts(lone, most, num_tokens, 1)
    tiles = update_tiles(shape)
    launch_kernel(
        mamba_update,
        (heads * triton.cdiv(head_dim, tiles.rows), num_seqs),
        *arguments,
        num_tokens,
        ROWS=tiles.rows,
        G=shape,
        num_warps=tiles.warps,
        **pdl_options(x.device),
    )
    return out.flatten(1)


def _describe(state: Tensor, spec: Mamba) -> Shape:
    _, heads, head_dim, state_dim = state.shape
    block = max(triton.next_power_of_2(state_dim), 16)
    low, high = (float(min(limit, 1e30)) for limit in spec.dt_limits)
    return Shape(heads, head_dim, state_dim, block, spec.group_size, spec.head_offset, low, high)
