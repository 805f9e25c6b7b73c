"""Device functions that write tokens to the paged KV cache, and load tiles of it.

A cached token has two parts, called `first` and `second`. They are its key and value or, in a
latent cache, the compressed KV and the RoPE key (k_pe).
"""

import triton
import triton.language as tl

from nibble.kernels.attention.fp8 import to_fp8_bytes


@triton.jit
def store_kv(
    cache: tl.tensor,
    slot: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    valid: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Write a token's parts, as `fake_quantize` gives them, to its slot.

    `cache` points at each row's KV head in page 0.
    """
    page, offset = slot // G.page_size, slot % G.page_size
    rows = cache + page.to(tl.int64) * G.page_stride + offset * G.width
    channels = tl.arange(0, G.main.block)[None, :]
    tl.store(rows + channels, to_fp8_bytes(first, G), valid & (channels < G.main.width))
    if G.second.width > 0:
        second_channels = tl.arange(0, G.second.block)[None, :]
        tl.store(
            rows + G.second_offset + second_channels,
            to_fp8_bytes(second, G),
            valid & (second_channels < G.second.width),
        )


@triton.jit
def _tile_keys(
    tile: tl.tensor, bounds: tl.tuple, BLOCK_N: tl.constexpr, G: tl.constexpr
) -> tl.tensor:
    """The positions of a tile's keys, clamped to the inclusive `bounds`.

    Keys outside them may hold NaN or have no page. Clamping takes fewer instructions than a masked
    load, and the scores are masked either way.
    """
    keys = tl.minimum(tl.arange(0, BLOCK_N)[:, None] + tile * BLOCK_N, bounds[1])
    return tl.maximum(keys, bounds[0]) if G.window > 0 else keys


@triton.jit
def load_page_ids(
    table_row: tl.tensor,
    tile: tl.tensor,
    bounds: tl.tuple,
    wanted: tl.tensor,
    BLOCK_N: tl.constexpr,
    G: tl.constexpr,
) -> tl.tensor:
    """Look up the page of each key of a tile.

    Loops call this one tile ahead. Left to Triton's pipeliner, it would take half of the stages.
    """
    return tl.load(table_row + (_tile_keys(tile, bounds, BLOCK_N, G) >> G.page_bits), wanted, 0)


@triton.jit
def load_part(rows: tl.tensor, SPAN: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    if G.fp8:
        pairs = tl.arange(0, SPAN.block // 2)[None, :]
        return tl.load(rows + pairs, pairs < SPAN.width // 2, 0)
    else:
        channels = tl.arange(0, SPAN.block)[None, :]
        return tl.load(rows + channels, channels < SPAN.width, 0.0)


@triton.jit
def load_kv_tile(
    cache: tl.tensor, pages: tl.tensor, tile: tl.tensor, bounds: tl.tuple, G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load both parts of a tile's tokens. An FP8 cache gives int16 pairs of channels."""
    offsets = _tile_keys(tile, bounds, pages.shape[0], G) & (G.page_size - 1)
    MAIN: tl.constexpr = G.main
    SECOND: tl.constexpr = G.second
    PACK: tl.constexpr = MAIN.planes
    if G.fp8:
        cache = cache.to(tl.pointer_type(tl.int16))
    rows = cache + pages.to(tl.int64) * (G.page_stride // PACK) + offsets * (G.width // PACK)
    first = load_part(rows, MAIN, G)
    second = first
    if G.second.width > 0:
        second = load_part(rows + G.second_offset // PACK, SECOND, G)
    return first, second


@triton.jit
def window_start(position: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """The position of the first key that the query at `position` attends to."""
    return tl.maximum(position + 1 - G.window, 0) if G.window > 0 else position * 0
