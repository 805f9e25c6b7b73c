"""The online softmax of FlashAttention, which the prefill and decode kernels share.

Its state is row_max [rows], row_sum [rows] and acc [rows, width], in float32. Scores are scaled by
log2(e), so that exp2 and log2 serve throughout. Queries, KV tiles and `acc` are tuples of planes,
which fp8.py defines.
"""

import triton
import triton.language as tl

from nibble.kernels.attention.fp8 import to_planes

LOG2_E = tl.constexpr(1.4426950408889634)
# This is finite, so that a row which has seen no key yet gives no NaN.
INITIAL_MAX = tl.constexpr(-1e30)


@triton.jit
def online_softmax_init(
    sinks: tl.tensor, heads: tl.tensor, valid: tl.tensor, G: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The state before any key. Rows that are `valid` begin with their head's sink, if any."""
    row_max = tl.full(heads.shape, INITIAL_MAX, tl.float32)
    row_sum = tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        row_max = tl.maximum(
            tl.load(sinks + heads, valid, INITIAL_MAX).to(tl.float32) * LOG2_E, row_max
        )
        row_sum = valid.to(tl.float32)
    return row_max, row_sum, to_planes(tl.full([heads.shape[0], G.main.block], 0, tl.float32), G)


@triton.jit
def qk_scores(q: tl.tuple, keys: tl.tuple, scores: tl.tensor = None) -> tl.tensor:
    """The unscaled scores [rows, keys] of a KV tile, added to `scores` if given."""
    for plane in tl.static_range(len(q)):
        scores = tl.dot(q[plane], tl.trans(keys[plane]), scores, input_precision="ieee")
    return scores


@triton.jit
def online_softmax_update(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tuple,
    scores: tl.tensor,
    values: tl.tuple,
    scale: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Update the state with one more KV tile, whose scores are not yet scaled."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    probs = tl.exp2(scores * scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    rounded = probs.to(values[0].dtype)
    new_acc: tl.tuple = ()
    for plane in tl.static_range(len(acc)):
        rescaled = acc[plane] * rescale[:, None]
        new_acc += (tl.dot(rounded, values[plane], rescaled, input_precision="ieee"),)
    return new_max, row_sum * rescale + tl.sum(probs, 1), new_acc


@triton.jit
def store_output(
    out: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    result: tl.tensor,
    valid: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Write each valid row of `result` to its token and head in out [T, heads, width]."""
    channels = tl.arange(0, G.main.block)[None, :]
    rows = out + (tokens.to(tl.int64) * G.heads + heads) * G.main.width
    tl.store(rows[:, None] + channels, result, valid[:, None] & (channels < G.main.width))
