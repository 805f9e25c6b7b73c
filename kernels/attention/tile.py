"""What prefill and decoding share: the cache's layout, and the online softmax over its tiles.

A cached token has two parts: key and value, or a latent's main part and its tail. The state of a
softmax is (peak [rows], weight [rows], mix [rows, width]), in float32 and to the base 2.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# A finite first peak, so that a row which has seen no key yet gives no NaN.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def _addresses(
    cache: tl.tensor, pages: tl.tensor, offsets: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    return cache + pages.to(tl.int64) * G.page_stride + offsets * G.width


@triton.jit
def store_token(
    cache: tl.tensor,
    slot: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    real: tl.tensor,
    G: tl.constexpr,
) -> None:
    """`cache` points at each row's KV head in page 0."""
    rows = _addresses(cache, slot // G.page_size, slot % G.page_size, G)
    channels = tl.arange(0, G.main.block)[None, :]
    tl.store(rows + channels, first, real & (channels < G.main.width))
    if G.second.width > 0:
        rest = tl.arange(0, G.second.block)[None, :]
        tl.store(rows + G.second_offset + rest, second, real & (rest < G.second.width))


@triton.jit
def _tile_keys(tile: tl.tensor, bounds: tl.tuple, KEYS: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """Keys outside the inclusive `bounds` may hold NaN or have no page: the nearest stands in.

    That takes fewer instructions than a masked load, and the scores are masked either way.
    """
    keys = tl.minimum(tl.arange(0, KEYS)[:, None] + tile * KEYS, bounds[1])
    return tl.maximum(keys, bounds[0]) if G.window > 0 else keys


@triton.jit
def find_pages(
    table_row: tl.tensor,
    tile: tl.tensor,
    bounds: tl.tuple,
    wanted: tl.tensor,
    KEYS: tl.constexpr,
    G: tl.constexpr,
) -> tl.tensor:
    """Loops call this a tile ahead. Left to the pipeliner, it takes half of the stages."""
    return tl.load(table_row + (_tile_keys(tile, bounds, KEYS, G) >> G.page_bits), wanted, 0)


@triton.jit
def load_tile(
    cache: tl.tensor, pages: tl.tensor, tile: tl.tensor, bounds: tl.tuple, G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    offsets = _tile_keys(tile, bounds, pages.shape[0], G) & (G.page_size - 1)
    rows = _addresses(cache, pages, offsets, G)
    channels = tl.arange(0, G.main.block)[None, :]
    first = tl.load(rows + channels, channels < G.main.width, 0.0)
    second = first
    if G.second.width > 0:
        rest = tl.arange(0, G.second.block)[None, :]
        second = tl.load(rows + G.second_offset + rest, rest < G.second.width, 0.0)
    return first, second


@triton.jit
def first_visible(position: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - G.window, 0) if G.window > 0 else position * 0


@triton.jit
def start_softmax(
    sinks: tl.tensor, heads: tl.tensor, real: tl.tensor, G: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The state before any key. Rows that are `real` begin with their head's sink, if any."""
    peak = tl.full(heads.shape, NO_PEAK, tl.float32)
    weight = tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        peak = tl.maximum(tl.load(sinks + heads, real, NO_PEAK).to(tl.float32) * LOG2_E, peak)
        weight = real.to(tl.float32)
    return peak, weight, tl.full([heads.shape[0], G.main.block], 0, tl.float32)


@triton.jit
def score(
    q: tl.tensor, q_tail: tl.tensor, first: tl.tensor, second: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    scores = tl.dot(q, tl.trans(first), input_precision="ieee")
    if G.tail.width > 0:
        scores = tl.dot(q_tail, tl.trans(second), scores, input_precision="ieee")
    return scores


@triton.jit
def absorb(
    peak: tl.tensor,
    weight: tl.tensor,
    mix: tl.tensor,
    scores: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    G: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The state after one more tile, whose scores are not yet scaled."""
    values = first if G.latent else second
    higher = tl.maximum(peak, tl.max(scores, 1) * G.scale)
    shares = tl.exp2(scores * G.scale - higher[:, None])
    fade = tl.exp2(peak - higher)
    mix = tl.dot(shares.to(values.dtype), values, mix * fade[:, None], input_precision="ieee")
    return higher, weight * fade + tl.sum(shares, 1), mix


@triton.jit
def store_heads(
    out: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    result: tl.tensor,
    real: tl.tensor,
    G: tl.constexpr,
) -> None:
    channels = tl.arange(0, G.main.block)[None, :]
    rows = out + (tokens.to(tl.int64) * G.heads + heads) * G.main.width
    tl.store(rows[:, None] + channels, result, real[:, None] & (channels < G.main.width))
