"""Fits a Triton kernel's tile to a card: to its kind of MMA, its wave size and its shared memory.

The rules of heuristics.py come from timings on an H100, for which this changes nothing. What it
does for other cards rests on their compiled code.
"""

from dataclasses import replace
from typing import TypeVar

from nibble.configs.gpus import Vendor
from nibble.kernels.gemm.dequant.layout import WeightLayout
from nibble.kernels.gemm.dequant.tiles import GemvTile, GroupedTile
from nibble.kernels.gemm.packing import STRIP
from nibble.kernels.runtime.target import Target
from nibble.kernels.weight import Format

TritonTile = TypeVar("TritonTile", GemvTile, GroupedTile)

MIN_BLOCK_K = 64  # A word of MXFP4's scales covers this many columns.
CONVERTED_BLOCK_K = 256  # With fewer, gfx950 converts each weight of a small tile twice.


def default_stages(card: Target) -> int:
    """The depth of a pipeline. AMD's passes through registers, so it has only two stages."""
    return 4 if card.arch.vendor is Vendor.NVIDIA else 2


def fit_gemv(tile: GemvTile, layout: WeightLayout, routes: int, card: Target) -> GemvTile:
    """Fit a tile of `moe_gemv` whose programs each sum this many routes."""
    if card.arch.wave_size == 64:  # With two strips, a wave passes them on 16 bits at a time.
        split_k = max(1, 4 // routes)
        tile = GemvTile(STRIP, min(tile.block_k, 128), split_k, split_k * routes)
        if not layout.k_run and layout.k >= 512 * split_k:
            tile = replace(tile, block_k=CONVERTED_BLOCK_K)
    return _fit_shared_memory(tile, layout, routes, card)


def fit_grouped(tile: GroupedTile, layout: WeightLayout, card: Target) -> GroupedTile:
    """Fit a tile of `grouped_gemm`."""
    tile_m = tile.block_m + tile.extra_m
    if card.arch.wave_size == 64 and tile_m <= 32:  # Each wave takes one strip, as in `fit_gemv`.
        tile = replace(
            tile, block_n=64, block_k=128 if layout.k_run else CONVERTED_BLOCK_K, n_tiles=1
        )
    elif card.arch.wave_size == 64 and tile_m >= 128:
        # As one MMA, its epilogue would take 64 KiB, and so all of an MI300X's shared memory.
        tile = replace(tile, block_m=64, extra_m=64, tail_m=min(tile.tail_m, 32))
    elif card.arch.tensor_memory and tile.extra_m:  # tcgen05 has room for one larger accumulator.
        tile = replace(tile, block_m=min(2 * tile.block_m, 128), extra_m=0)
    elif not card.has_async_mma and tile_m > 128:  # mma.sync needs both operands in registers.
        tile = replace(tile, extra_m=0)
    return _fit_shared_memory(tile, layout, 1, card)


def fits(tile: GemvTile | GroupedTile, layout: WeightLayout, routes: int, card: Target) -> bool:
    """Whether a tile leaves a quarter of the shared memory for what the estimate misses."""
    return 4 * _shared_bytes(tile, layout, routes, card) <= 3 * card.shared_bytes


def _fit_shared_memory(
    tile: TritonTile, layout: WeightLayout, routes: int, card: Target
) -> TritonTile:
    tile = replace(tile, num_stages=min(tile.num_stages, default_stages(card)))
    if tile.num_stages > 3 and 2 * _shared_bytes(tile, layout, routes, card) > card.shared_bytes:
        tile = replace(tile, num_stages=3)  # A second program on the SM is worth more than a stage.
    while not fits(tile, layout, routes, card) and tile.block_k > MIN_BLOCK_K:
        tile = replace(tile, block_k=tile.block_k // 2)
    return tile if fits(tile, layout, routes, card) else replace(tile, num_stages=2)


def _shared_bytes(
    tile: GemvTile | GroupedTile, layout: WeightLayout, routes: int, card: Target
) -> int:
    """Estimate the shared memory of a main loop's loads in flight."""
    if isinstance(tile, GemvTile):
        rows, columns = tile.block_n * tile.split_k * routes, max(16, tile.split_k * routes)
    else:
        rows, columns = tile.block_n, tile.block_m + tile.extra_m
    bits, buffers = Format(layout.format).bits, max(tile.num_stages - 1, 1)
    if bits < 16 and card.arch.vendor is not Vendor.NVIDIA:  # The unpacked tile passes through it.
        return 2 * tile.block_k * (rows + buffers * columns)
    row_bits = bits + (bits < 16) / 2  # with the scales
    return int(buffers * tile.block_k * (rows * row_bits / 8 + 2 * columns))
