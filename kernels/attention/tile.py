"""What prefill and decoding share: the cache's layout, and the online softmax over its tiles.

A cached token has two parts: key and value, or a latent's main part and its tail. The state of a
softmax is (peak [rows], weight [rows], mix [rows, width]), in float32 and to the base 2. Queries,
widened tiles and `mix` are tuples of planes; see fp8.py.
"""

import triton
import triton.language as tl

from nibble.kernels.attention.fp8 import narrow, to_planes

LOG2_E = tl.constexpr(1.4426950408889634)
# A finite first peak, so that a row which has seen no key yet gives no NaN.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def store_token(
    cache: tl.tensor,
    slot: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    real: tl.tensor,
    G: tl.constexpr,
) -> None:
    """`cache` points at each row's KV head in page 0. The parts come from `as_cached`."""
    page, offset = slot // G.page_size, slot % G.page_size
    rows = cache + page.to(tl.int64) * G.page_stride + offset * G.width
    channels = tl.arange(0, G.main.block)[None, :]
    tl.store(rows + channels, narrow(first, G), real & (channels < G.main.width))
    if G.second.width > 0:
        rest = tl.arange(0, G.second.block)[None, :]
        tl.store(rows + G.second_offset + rest, narrow(second, G), real & (rest < G.second.width))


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
def _load_part(rows: tl.tensor, SPAN: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    if G.fp8:
        pairs = tl.arange(0, SPAN.block // 2)[None, :]
        return tl.load(rows + pairs, pairs < SPAN.width // 2, 0)
    else:
        channels = tl.arange(0, SPAN.block)[None, :]
        return tl.load(rows + channels, channels < SPAN.width, 0.0)


@triton.jit
def load_tile(
    cache: tl.tensor, pages: tl.tensor, tile: tl.tensor, bounds: tl.tuple, G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    offsets = _tile_keys(tile, bounds, pages.shape[0], G) & (G.page_size - 1)
    MAIN: tl.constexpr = G.main
    SECOND: tl.constexpr = G.second
    PACK: tl.constexpr = MAIN.planes
    if G.fp8:
        cache = cache.to(tl.pointer_type(tl.int16))
    rows = cache + pages.to(tl.int64) * (G.page_stride // PACK) + offsets * (G.width // PACK)
    first = _load_part(rows, MAIN, G)
    second = first
    if G.second.width > 0:
        second = _load_part(rows + G.second_offset // PACK, SECOND, G)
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
    return peak, weight, to_planes(tl.full([heads.shape[0], G.main.block], 0, tl.float32), G)


@triton.jit
def score(
    q: tl.tuple, q_tail: tl.tuple, first: tl.tuple, second: tl.tuple, G: tl.constexpr
) -> tl.tensor:
    scores = tl.zeros([q[0].shape[0], first[0].shape[0]], tl.float32)
    for plane in tl.static_range(len(q)):
        scores = tl.dot(q[plane], tl.trans(first[plane]), scores, input_precision="ieee")
        if G.tail.width > 0:
            scores = tl.dot(q_tail[plane], tl.trans(second[plane]), scores, input_precision="ieee")
    return scores


@triton.jit
def absorb(
    peak: tl.tensor,
    weight: tl.tensor,
    mix: tl.tuple,
    scores: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    scale: tl.tensor,
    G: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The state after one more tile, whose scores are not yet scaled."""
    values = first if G.latent else second
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    shares = tl.exp2(scores * scale - higher[:, None])
    fade = tl.exp2(peak - higher)
    rounded = shares.to(values[0].dtype)
    mixed: tl.tuple = ()
    for plane in tl.static_range(len(mix)):
        faded = mix[plane] * fade[:, None]
        mixed += (tl.dot(rounded, values[plane], faded, input_precision="ieee"),)
    return higher, weight * fade + tl.sum(shares, 1), mixed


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
