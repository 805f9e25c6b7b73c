"""The tiles that the tuner times for a problem. One that does not fit a GPU fails to load."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from nibble.kernels.gemm.dequant import sm90_build
from nibble.kernels.gemm.dequant.cuda_build import BLOCK_K
from nibble.kernels.gemm.dequant.heuristics import Problem, register_gemv_splits
from nibble.kernels.gemm.dequant.tiles import (
    AnyTile,
    GemvTile,
    GroupedTile,
    PersistentTile,
    RegisterGemvTile,
)
from nibble.kernels.runtime.launch import cdiv

SHORT_K = 1024
# (block_n, block_k, num_warps, num_stages, max_registers), for each (block_m, extra_m)
_SMALL = [(64, 128, 4, 4, 0), (64, 256, 4, 3, 0), (128, 128, 4, 3, 0), (128, 64, 4, 5, 0)]
_MEDIUM = [(128, 64, 4, 4, 168), (128, 64, 4, 4, 0), (64, 128, 4, 3, 0)]
_LARGE = [(128, 64, 4, 4, 0)]  # One program of eight warps lost to two of four at every size.
_SHAPES = {
    (16, 0): [*_SMALL, (256, 64, 4, 3, 0)],
    (32, 0): _SMALL,
    (32, 16): _SMALL[2:],
    (64, 0): _MEDIUM,
    (64, 16): _MEDIUM[:2],
    (64, 32): _MEDIUM[1:2],
    (128, 0): [*_LARGE, (128, 64, 8, 4, 128)],
    (128, 16): _LARGE,
    (128, 32): _LARGE,
}


def candidates(problem: Problem, tokens: int) -> list[AnyTile]:
    """The tiles that are worth timing for a bucket of tokens, on the kernels that may run."""
    use_gemv = tokens <= 4 or (tokens <= 16 and problem.routes_per_expert(tokens) <= 0.5)
    tiles: list[AnyTile] = list(_gemv_tiles(problem)) if use_gemv else []
    if tokens <= 4 and RegisterGemvTile.kernel not in problem.disabled:
        tiles += _register_gemv_tiles(problem, tokens)
    persistent = PersistentTile.kernel not in problem.disabled
    # With so many routes, `grouped_gemm` lost to `sm90_persistent_gemm` wherever both were timed.
    if tokens > 1 and not (persistent and problem.max_routes(tokens) > 1024):
        tiles += _grouped_tiles(problem, tokens)
    if tokens > 1 and persistent:
        tiles.append(PersistentTile(sm90_build.SMALL_M))
        if problem.can_fuse and problem.max_routes(tokens) <= 48:
            tiles += (PersistentTile(sm90_build.SMALL_M, split_k=n) for n in (2, 4, 8))
        if problem.max_routes(tokens) > 48:
            tiles += (PersistentTile(sm90_build.LARGE_M, group_m=m) for m in (4, 16))
    return [tile for tile in tiles if problem.allows(tile)]


def _register_gemv_tiles(problem: Problem, tokens: int) -> Iterator[RegisterGemvTile]:
    block_m, k_tiles = tokens if problem.num_experts == 1 else 1, problem.layout.k // BLOCK_K
    splits = register_gemv_splits(problem, block_m)
    for split_k in ([n for n in splits if k_tiles % n == 0] or splits)[-3:]:
        depths = (2, 4) if problem.layout.format == "plain" else (4, 8)
        for num_stages in sorted({min(depth, cdiv(k_tiles, split_k)) for depth in depths}):
            yield RegisterGemvTile(block_m, split_k, num_stages)


def _gemv_tiles(problem: Problem) -> Iterator[GemvTile]:
    routes_ready = problem.down or problem.num_experts == 1
    scale = 2 if problem.layout.format == "plain" else 1
    # (strips, lanes of one program, block_k, num_warps, num_stages)
    shapes = [(1, 4, 128, 4, 3), (1, 4, 128, 4, 5), (1, 4, 256, 4, 3), (1, 8, 128, 8, 3)]
    shapes += [(1, 8, 256, 8, 3), (2, 4, 128, 4, 3), (2, 2, 256, 4, 3), (4, 2, 128, 4, 4)]
    for (strips, lanes, block_k, num_warps, num_stages), late_pdl in product(shapes, (False, True)):
        split_k = max(1, lanes // problem.routes_per_output)
        if strips * split_k * problem.routes_per_output <= 4 * num_warps:
            tile = GemvTile(
                16 * strips, block_k // scale, split_k, num_warps, num_stages, late_pdl=late_pdl
            )
            yield tile
            if (
                routes_ready
                and strips == 1
                and (problem.num_experts == 1 or problem.layout.k <= SHORT_K)
            ):
                yield replace(tile, prefetch=True)


def _grouped_tiles(problem: Problem, tokens: int) -> Iterator[GroupedTile]:
    dense, max_routes, k = problem.num_experts == 1, problem.max_routes(tokens), problem.layout.k
    for (block_m, extra_m), shapes in _SHAPES.items():
        tile_m = block_m + extra_m
        if not min(max_routes / (4 if dense else 1.6), 128) <= tile_m <= max(max_routes * 1.7, 16):
            continue
        if (dense and extra_m) or (extra_m and max_routes > 700):
            continue
        for block_n, block_k, num_warps, num_stages, max_registers in shapes:
            # Real routing is skewed, so a large tile always has a tail for experts with few routes.
            tail_m = 0 if dense or tile_m < 64 else block_m // 4
            tile = GroupedTile(
                *(block_m, block_n, block_k, num_warps, num_stages, extra_m, tail_m),
                group_m=8 if tile_m >= 128 else 1,
                prefetch=dense and tokens <= 256 and problem.layout.format != "plain",
                max_registers=max_registers,
            )
            yield tile
            if extra_m:
                continue
            experts = min(problem.num_experts, tokens * problem.top_k)
            programs = experts * math.ceil(max_routes / tile_m) * problem.rows / block_n
            for split_k in (2, 4, 8):
                if programs * split_k <= 1100 and k >= 512 * split_k and tile_m <= 64:
                    yield replace(tile, split_k=split_k)
            if k <= SHORT_K and block_n * tile_m <= 8192 * num_warps // 4:
                blocks = cdiv(problem.rows, block_n)
                yield from (
                    replace(tile, n_tiles=r, num_stages=3) for r in (4, 8) if blocks % r == 0
                )
    if k <= SHORT_K // 2 and max_routes > 64:
        # With a short K the epilogue takes as long as the main loop. Smaller programs overlap them.
        for n_tiles in (4, 8):
            yield GroupedTile(64, 128, 64, 4, 3, tail_m=16, n_tiles=n_tiles)
            yield GroupedTile(64, 128, 64, 4, 3, 32, n_tiles=n_tiles)
            yield GroupedTile(128, 64, 64, 4, 3, tail_m=32, n_tiles=n_tiles)
