"""The depthwise causal convolution, with SiLU, that comes before a recurrence.

conv_state holds each sequence's last inputs, and only its first few tokens in a step read them. One
program computes those tokens and updates conv_state, so none can overwrite what another has yet to
read. A decode-only step or a verify step needs that kernel alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.recurrent.sequences import (
    METADATA_ARGUMENTS,
    has_prefill,
    load_sequence,
    metadata_arguments,
    stepped_len,
    with_token_stride,
    zero_padding,
)
from nibble.kernels.runtime.launch import cache_pointer, launch_kernel, pdl_options, pdl_wait
from nibble.kernels.specs import Convolution, RecurrentMetadata

# These were the fastest on an H100 for 6144 channels.
TILE_TOKENS, TILE_CHANNELS = 8, 256
STATE_CHANNELS = 256


@triton.jit
def _load_weights(
    weight: tl.tensor, bias: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr, TAPS: tl.constexpr
) -> tl.tuple:
    """Load a tuple of each tap's weights, followed by the bias."""
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(weight + tap * WIDTH + channels, channels < WIDTH, 0.0),)
    if bias is None:
        weights += (tl.zeros(channels.shape, tl.float32),)
    else:
        weights += (tl.load(bias + channels, channels < WIDTH, 0.0),)
    return weights


@triton.jit
def _conv_silu(
    window: tl.tuple,
    weights: tl.tuple,
    FIRST: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    acc = weights[TAPS].to(tl.float32)
    for tap in tl.static_range(TAPS):
        acc += window[FIRST + tap].to(tl.float32) * weights[tap].to(tl.float32)
    return acc * tl.sigmoid(acc)


@triton.jit(do_not_specialize=["num_tokens"])
def conv_all_tokens(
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
    """Convolve x [T, WIDTH] into out [T, WIDTH] as if it were one sequence.

    That is wrong for each sequence's first TAPS - 1 tokens, which `conv_first_tokens` rewrites.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    first = (tl.program_id(0) // BLOCKS).to(tl.int64) * TOKENS
    channels = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    tokens = first + tl.arange(0, TOKENS)[:, None]
    mask = (tokens < num_tokens) & (channels < WIDTH)
    # Each thread loads the taps that it needs, which saves passing them between warps.
    weights = _load_weights(weight, bias, channels + tl.zeros([TOKENS, 1], tl.int32), WIDTH, TAPS)
    pdl_wait(PDL)
    window: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        earlier = tokens - (TAPS - 1 - tap)
        window += (tl.load(x + earlier * x_stride + channels, mask & (earlier >= 0), 0.0),)
    tl.store(out + tokens * WIDTH + channels, _conv_silu(window, weights, 0, TAPS), mask)


@triton.jit(do_not_specialize=METADATA_ARGUMENTS)
def conv_first_tokens(
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    conv_state: tl.tensor,
    slot_stride: int,
    query_start_loc: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    num_seqs: int,
    num_tokens: int,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Convolve each sequence's first OUTPUTS tokens, update its conv_state, and zero the padding.

    x [T, WIDTH], rows strided; out [T, WIDTH]; conv_state [slots, TAPS - 1, WIDTH], float32

    conv_state is read before the PDL wait, so the kernel just before this one must not write it.
    """
    STATE_LEN: tl.constexpr = TAPS - 1
    seq, channels = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    start, query_len, read_slot, write_slot = load_sequence(
        query_start_loc, read_slots, write_slots, seq
    )
    padding = tl.load(query_start_loc + num_seqs)
    weights = _load_weights(weight, bias, channels, WIDTH, TAPS)
    valid = (channels < WIDTH) & (query_len > 0)
    old_state, has_state = conv_state + read_slot * slot_stride + channels, valid & (read_slot >= 0)
    window: tl.tuple = ()
    shifted_state: tl.tuple = ()
    for i in tl.static_range(STATE_LEN):
        window += (tl.load(old_state + i * WIDTH, has_state, 0.0),)
        moved = tl.minimum(query_len, STATE_LEN) + i
        shifted_state += (tl.load(old_state + moved * WIDTH, has_state & (moved < STATE_LEN), 0.0),)

    pdl_wait(PDL)
    x += start * x_stride + channels
    for i in tl.static_range(OUTPUTS):
        window += (tl.load(x + i * x_stride, valid & (i < query_len), 0.0),)
    new_state: tl.tuple = ()
    for i in tl.static_range(STATE_LEN):
        token = (query_len - STATE_LEN + i).to(tl.int64)
        new_input = tl.load(x + token * x_stride, valid & (token >= 0), 0.0)
        new_state += (tl.where(token >= 0, new_input.to(tl.float32), shifted_state[i]),)
    for i in tl.static_range(OUTPUTS):
        if i < query_len:
            tl.store(
                out + (start + i) * WIDTH + channels, _conv_silu(window, weights, i, TAPS), valid
            )
    tl.debug_barrier()  # the thread that writes a channel may not be the one that read it
    for i in tl.static_range(STATE_LEN):
        tl.store(
            conv_state + write_slot * slot_stride + i * WIDTH + channels,
            new_state[i],
            valid & (write_slot >= 0),
        )
    zero_padding(out + channels, channels < WIDTH, padding + seq, num_seqs, num_tokens, WIDTH)


def convolve(
    x: Tensor, conv_state: Tensor, metadata: RecurrentMetadata, spec: Convolution
) -> Tensor:
    """Apply the convolution and SiLU to x [T, channels], and update conv_state in place."""
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if not out.numel():
        return out
    num_tokens, width = x.shape
    tensors = *with_token_stride(x), spec.weight.contiguous(), spec.bias, out
    constants = {"WIDTH": width, "TAPS": len(spec.weight), **pdl_options(x.device)}
    if has_prefill(metadata):
        tiles = triton.cdiv(num_tokens, TILE_TOKENS) * triton.cdiv(width, TILE_CHANNELS)
        launch_kernel(
            conv_all_tokens,
            (tiles,),
            *tensors,
            num_tokens,
            TOKENS=TILE_TOKENS,
            BLOCK=TILE_CHANNELS,
            **constants,
        )
    launch_kernel(
        conv_first_tokens,
        (triton.cdiv(width, STATE_CHANNELS), len(metadata.read_slots)),
        *tensors,
        cache_pointer(conv_state),
        conv_state.stride(0),
        *metadata_arguments(metadata),
        num_tokens,
        OUTPUTS=max(len(spec.weight) - 1, stepped_len(metadata)),
        BLOCK=STATE_CHANNELS,
        **constants,
    )
    return out
