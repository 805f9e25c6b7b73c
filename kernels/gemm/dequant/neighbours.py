"""The few tiles that a first start times against the rule's: those one step away from it."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from nibble.kernels.gemm.dequant import fitting, heuristics
from nibble.kernels.gemm.dequant.heuristics import Problem
from nibble.kernels.gemm.dequant.tiles import AnyTile, GemvTile, GroupedTile
from nibble.kernels.runtime.target import Target, target


def neighbours(
    problem: Problem, tokens: int, device: torch.device, dtype: torch.dtype
) -> list[AnyTile]:
    """The rivals of the rule's tile. A tile from `nibble tune` has beaten more, and has none."""
    if heuristics.tuned_tile(problem, tokens, device, dtype):
        return []
    card, by_rule = target(device), heuristics.heuristic_tile(problem, tokens, device, dtype)
    tiles: list[GemvTile | GroupedTile] = []
    if isinstance(by_rule, GemvTile):
        tiles += *_near_gemv(by_rule), heuristics.grouped_tile(problem, tokens, card)
    elif isinstance(by_rule, GroupedTile):
        tiles += _near_grouped(by_rule, problem, tokens, card)
        few_routes = tokens <= 16 and problem.routes_per_expert(tokens) <= 2
        if few_routes and problem.takes_gemv and not problem.layout.act_order:
            tiles.append(heuristics.gemv_tile(problem, tokens, card))
    layout, routes = problem.layout, problem.routes_per_output
    return [tile for tile in tiles if fitting.fits(tile, layout, routes, card)]


def _near_gemv(tile: GemvTile) -> Iterator[GemvTile]:
    yield replace(tile, block_k=128 if tile.block_k != 128 else 256)
    yield replace(tile, num_stages=2 * tile.num_stages - 1)
    if tile.num_warps <= 4:
        yield replace(tile, split_k=2 * tile.split_k, num_warps=2 * tile.num_warps)
    elif tile.split_k > 1:
        yield replace(tile, split_k=tile.split_k // 2, num_warps=tile.num_warps // 2)


def _near_grouped(
    tile: GroupedTile, problem: Problem, tokens: int, card: Target
) -> Iterator[GroupedTile]:
    tile_m, k = tile.block_m + tile.extra_m, problem.layout.k
    yield replace(tile, num_stages=4 if tile.num_stages == 3 else 3)
    if tile_m <= 64:  # Reading the weights takes the time: vary the bytes in flight.
        yield replace(tile, block_k=2 * tile.block_k)
        yield replace(tile, block_n=192 - tile.block_n, block_k=tile.block_n, n_tiles=1)
    else:  # The MMAs take the time: vary the program's size.
        square = replace(tile, block_m=128, extra_m=0, block_n=128, n_tiles=1)
        yield replace(square, num_warps=4 if tile != square else 8)
        yield replace(square, block_n=256, num_warps=8)
        if card.arch.tensor_memory and problem.max_routes(tokens) >= 256:
            yield replace(square, block_m=256, num_warps=8, num_stages=3)
    if tile_m > 16 and problem.max_routes(tokens) <= 256:
        smaller = tile.block_m if tile.extra_m else tile.block_m // 2
        yield replace(tile, block_m=smaller, extra_m=0, tail_m=0)
    if tile.split_k > 1:
        yield replace(tile, split_k=tile.split_k // 2)
    may_split = not tile.extra_m and tile.n_tiles == 1 and tile.split_k < 16
    if may_split and tokens * problem.top_k <= 256 and k >= 4 * tile.split_k * tile.block_k:
        yield replace(tile, split_k=2 * tile.split_k)
