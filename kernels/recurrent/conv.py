"""The causal convolution before a recurrence, with its SiLU.

Only a sequence's first few tokens look into its saved tail. One program does those and renews the
tail, so none can overwrite what another has yet to read. A step that only decodes needs no more.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.recurrent.sequences import (
    STEP_ARGUMENTS,
    locate,
    rows,
    step_arguments,
    zero_padding,
)
from nibble.kernels.runtime.launch import launch_kernel, pdl_options, pdl_wait
from nibble.kernels.specs import Convolution, RecurrentMetadata

# The fastest on an H100 for 6144 channels.
TILE_TOKENS, TILE_CHANNELS = 8, 256
EDGE_CHANNELS = 256


@triton.jit
def _load_filter(
    weight: tl.tensor, bias: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr, TAPS: tl.constexpr
) -> tl.tuple:
    """The taps, then the bias."""
    factors: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        factors += (tl.load(weight + tap * WIDTH + channels, channels < WIDTH, 0.0),)
    if bias is None:
        factors += (tl.zeros(channels.shape, tl.float32),)
    else:
        factors += (tl.load(bias + channels, channels < WIDTH, 0.0),)
    return factors


@triton.jit
def _filter(
    line: tl.tuple,
    factors: tl.tuple,
    FIRST: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    total = factors[TAPS].to(tl.float32)
    for tap in tl.static_range(TAPS):
        total += line[FIRST + tap].to(tl.float32) * factors[tap].to(tl.float32)
    return total * tl.sigmoid(total)


@triton.jit(do_not_specialize=["num_tokens"])
def convolve_tiles(
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Convolves x [T, WIDTH] into out [T, WIDTH] as if it were one sequence.

    That is wrong for each sequence's first TAPS - 1 tokens, which `convolve_edges` then rewrites.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    first = (tl.program_id(0) // BLOCKS).to(tl.int64) * TOKENS
    channels = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    tokens = first + tl.arange(0, TOKENS)[:, None]
    inside = (tokens < num_tokens) & (channels < WIDTH)
    # Each thread loads the taps that it needs, which saves passing them between warps.
    factors = _load_filter(weight, bias, channels + tl.zeros([TOKENS, 1], tl.int32), WIDTH, TAPS)
    pdl_wait(PDL)
    line: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        earlier = tokens - (TAPS - 1 - tap)
        line += (tl.load(x + earlier * x_stride + channels, inside & (earlier >= 0), 0.0),)
    tl.store(out + tokens * WIDTH + channels, _filter(line, factors, 0, TAPS), inside)


@triton.jit(do_not_specialize=STEP_ARGUMENTS)
def convolve_edges(
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tail: tl.tensor,
    slot_stride: int,
    query_start_loc: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    num_seqs: int,
    num_tokens: int,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each sequence: the outputs of its first tokens, and its new tail. Zeroes padding tokens.

    x [T, WIDTH], rows strided; out [T, WIDTH]; tail [slots, TAPS - 1, WIDTH], float32

    The tail is read before the wait for x, so the kernel just before this one must not write it.
    """
    KEPT: tl.constexpr = TAPS - 1
    OUTPUTS: tl.constexpr = KEPT if KEPT > 0 else 1
    seq, channels = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    start, count, source, target = locate(query_start_loc, sources, targets, seq)
    padding = tl.load(query_start_loc + num_seqs)
    factors = _load_filter(weight, bias, channels, WIDTH, TAPS)
    real = (channels < WIDTH) & (count > 0)
    saved, known = tail + source * slot_stride + channels, real & (source >= 0)
    line: tl.tuple = ()
    staying: tl.tuple = ()
    for i in tl.static_range(KEPT):
        line += (tl.load(saved + i * WIDTH, known, 0.0),)
        moved = tl.minimum(count, KEPT) + i
        staying += (tl.load(saved + moved * WIDTH, known & (moved < KEPT), 0.0),)

    pdl_wait(PDL)
    x += start * x_stride + channels
    for i in tl.static_range(OUTPUTS):
        line += (tl.load(x + i * x_stride, real & (i < count), 0.0),)
    renewed: tl.tuple = ()
    for i in tl.static_range(KEPT):
        token = (count - KEPT + i).to(tl.int64)
        arriving = tl.load(x + token * x_stride, real & (token >= 0), 0.0)
        renewed += (tl.where(token >= 0, arriving.to(tl.float32), staying[i]),)
    for i in tl.static_range(OUTPUTS):
        if i < count:
            tl.store(out + (start + i) * WIDTH + channels, _filter(line, factors, i, TAPS), real)
    tl.debug_barrier()  # the thread that writes a channel may not be the one that read it
    for i in tl.static_range(KEPT):
        tl.store(
            tail + target * slot_stride + i * WIDTH + channels, renewed[i], real & (target >= 0)
        )
    zero_padding(out + channels, channels < WIDTH, padding + seq, num_seqs, num_tokens, WIDTH)


def convolve(x: Tensor, tail: Tensor, recurrence: RecurrentMetadata, spec: Convolution) -> Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if not out.numel():
        return out
    num_tokens, width = x.shape
    tensors = *rows(x), spec.weight.contiguous(), spec.bias, out
    constants = {"WIDTH": width, "TAPS": len(spec.weight), **pdl_options(x.device)}
    if not recurrence.decode_only:
        tiles = triton.cdiv(num_tokens, TILE_TOKENS) * triton.cdiv(width, TILE_CHANNELS)
        launch_kernel(
            convolve_tiles,
            (tiles,),
            *tensors,
            num_tokens,
            TOKENS=TILE_TOKENS,
            BLOCK=TILE_CHANNELS,
            **constants,
        )
    launch_kernel(
        convolve_edges,
        (triton.cdiv(width, EDGE_CHANNELS), len(recurrence.read_slots)),
        *tensors,
        tail,
        tail.stride(0),
        *step_arguments(recurrence),
        num_tokens,
        BLOCK=EDGE_CHANNELS,
        **constants,
    )
    return out
