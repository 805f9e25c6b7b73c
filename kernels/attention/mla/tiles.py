"""Tile sizes and split-KV budgets of the MLA kernels, for each GPU."""

import functools
from dataclasses import dataclass

import torch

from nibble.kernels.attention.mla.geometry import LatentGeometry
from nibble.kernels.attention.tiles import Tiles, fits, warps_for
from nibble.kernels.runtime.target import Target


@dataclass(frozen=True)
class LatentTiles:
    """The tiles of each kernel, and the limits of the plan, which `Policy` describes."""

    absorbed: Tiles
    project: Tiles  # value channels by partials
    expand: Tiles  # keys by rows of kv_up
    expanded: Tiles
    expand_k: int
    min_expanded_len: int = 64
    chunk_tiles: int = 512
    work_tiles_per_sm: int = 4
    min_split_tiles: int = 8


@functools.cache
def choose_tiles(geometry: LatentGeometry, dtype: torch.dtype, card: Target) -> LatentTiles:
    """Choose the tiles for a layer."""
    # The expansion buffer has 65,536 keys for up to 16 heads, and no fewer than 16,384.
    limits = {"chunk_tiles": min(max(8192 // geometry.heads, 128), 512)}
    if dtype == torch.float32:
        small = Tiles(16, 16, 4, 1, 2)
        return LatentTiles(small, small, Tiles(64, 64, 4, 1, 2), Tiles(32, 32, 4, 1), 16, **limits)
    wide = max(geometry.nope.block, geometry.v.block) > 128
    if card.has_async_mma:
        return LatentTiles(
            absorbed=Tiles(16 if geometry.heads <= 16 else 32, 64, 8, 3),
            project=Tiles(32, 32, 8, 3),
            expand=Tiles(128, 128, 8, 3, 2, 128),
            expanded=Tiles(128, 32 if wide else 64, 8, 2 if wide else 3),
            expand_k=64,
            **limits,
        )
    absorbed = Tiles(16, 32, 4, 2, 2)
    spills = card.nvidia_arch and not geometry.fp8
    if spills or not fits(absorbed, 2 * geometry.token_bytes, card):  # Two programs share an SM.
        absorbed = Tiles(16, 16, 4, 2, 2)
    return LatentTiles(
        absorbed=absorbed,
        project=Tiles(16, 16, 4, 2),
        expand=Tiles(128, 128, 4, 3 if card.nvidia_arch else 2, 2),
        expanded=Tiles(64, 16, 4, 2, 2) if wide else Tiles(128, 32, warps_for(128, card), 2, 2),
        expand_k=32,
        **limits,
    )
