"""What the sampling kernels read of one row: its settings, its logits and its random numbers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nibble.kernels.sampling import state as state
from nibble.kernels.sampling.state import Settings

GROUP = tl.constexpr(64)  # tokens: a cache line of 16-bit logits, and two words of a mask
MAX_COUNT = tl.constexpr(state.MAX_COUNT)
_IN_PROMPT = tl.constexpr(state.IN_PROMPT)
_IS_STOP = tl.constexpr(state.IS_STOP)
_BIAS_SHIFT = tl.constexpr(state.BIAS_SHIFT)
_BIAS_UNIT = tl.constexpr(state.BIAS_UNIT)
_MAX_LOGIT = tl.constexpr(state.MAX_LOGIT)
_LAST_RESORT = tl.constexpr(state.LAST_RESORT)
_NUM_SETTINGS = tl.constexpr(len(Settings._fields))


class Row(NamedTuple):
    """Pointers to one row of each array, and what `Settings` says for this draw."""

    logits: Any
    mask: Any
    marks: Any
    masked: Any
    marked: Any
    repetition: Any
    frequency: Any
    presence: Any
    held_back: Any  # the bit of the marks that holds a token back now, or 0
    sharpness: Any
    min_p_gap: Any
    top_k: Any
    top_p: Any
    first_key: Any
    second_key: Any


@triton.jit
def open_row(
    draw: tl.tensor,
    index: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    lengths: tl.tensor,
    masks: tl.tensor,
    masked: tl.tensor,
    settings: tl.tensor,
    marks: tl.tensor,
    VOCAB: tl.constexpr,
) -> Row:
    """The `draw`-th logits, length and mask, with the state in row `index`."""
    own = settings + index * _NUM_SETTINGS  # in the order of the fields of `Settings`
    length = tl.load(lengths + draw)
    first_key = _mix(tl.load(own + 9).to(tl.uint32) ^ _mix(length.to(tl.uint32)))
    return Row(
        logits + draw.to(tl.int64) * stride,
        masks + draw * ((VOCAB + 31) // 32),
        marks + index.to(tl.int64) * VOCAB,
        masked != 0,
        tl.load(own + 1) != 0,
        tl.load(own + 2).to(tl.float32),
        tl.load(own + 3).to(tl.float32),
        tl.load(own + 4).to(tl.float32),
        tl.where(length < tl.load(own + 5).to(tl.int32), _IS_STOP, 0),
        tl.load(own).to(tl.float32),
        tl.load(own + 6).to(tl.float32),
        tl.load(own + 7).to(tl.int32),
        tl.load(own + 8).to(tl.float32),
        first_key,
        _mix(tl.load(own + 10).to(tl.uint32) ^ first_key),
    )


@triton.jit
def tokens_of(groups: tl.tensor) -> tl.tensor:
    return groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def raw_logits(row: Row, groups: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    tokens = tokens_of(groups)
    return tl.load(row.logits + tokens, tokens < VOCAB, 0.0).to(tl.float32)


@triton.jit
def adjust(row: Row, x: tl.tensor, groups: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """The logits x [groups, GROUP] after bias, penalties and mask; -inf past the vocabulary.

    Both kernels must get the same bits, so the one multiply-add that rounds is spelt out.
    """
    tokens = tokens_of(groups)
    inside = tokens < VOCAB
    if row.marked:
        marks = tl.load(row.marks + tokens, inside, 0)
        count = marks & MAX_COUNT
        x += (marks >> _BIAS_SHIFT).to(tl.float32) * _BIAS_UNIT
        factor = tl.where(x > 0, 1 / row.repetition, row.repetition)
        x = tl.where((marks & (MAX_COUNT | _IN_PROMPT)) != 0, x * factor, x)
        x = tl.where(count > 0, tl.fma(count.to(tl.float32), -row.frequency, x) - row.presence, x)
        x = tl.minimum(tl.maximum(x, -_MAX_LOGIT), _MAX_LOGIT)
        x = tl.where((marks & row.held_back) != 0, _LAST_RESORT, x)
    if row.masked:
        # Loading a word for each token would send every tile through shared memory.
        low = tl.load(row.mask + 2 * groups, groups * GROUP < VOCAB, 0)
        high = tl.load(row.mask + 2 * groups + 1, groups * GROUP + 32 < VOCAB, 0)
        words = tl.where(tl.arange(0, GROUP)[None, :] < 32, low[:, None], high[:, None])
        x = tl.where((words >> (tokens & 31)) & 1 != 0, x, -float("inf"))
    return tl.where(inside, x, -float("inf"))


@triton.jit
def weight(row: Row, x: tl.tensor, best: tl.tensor) -> tl.tensor:
    """The probability of a logit, relative to that of the logit `best`."""
    return tl.exp((x - best) * row.sharpness)


@triton.jit
def waiting_time(row: Row, tokens: tl.tensor) -> tl.tensor:
    """An exponential variate for each token, from the seed, the position and the token alone."""
    bits = _mix(_mix(tokens.to(tl.uint32) ^ row.first_key) ^ row.second_key)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Unlikely tokens win by the shortest times, whose digits 1 - u would round away.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return tl.where(u < 1 / 32, series, -tl.log(1 - u))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
