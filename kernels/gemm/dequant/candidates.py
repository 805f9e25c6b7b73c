"""The tiles that are worth timing for a problem. Those that do not fit a GPU fail to load there."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from nibble.kernels.gemm.dequant import sm90_persistent_gemm
from nibble.kernels.gemm.dequant.heuristics import Problem
from nibble.kernels.gemm.dequant.tiles import AnyTile, GemvTile, GroupedTile, PersistentTile

SHORT_K = 1024
# block_n, block_k, warps, stages and a cap on registers, by the tile's height
_LOW = [(64, 128, 4, 4, 0), (64, 256, 4, 3, 0), (128, 128, 4, 3, 0), (128, 64, 4, 5, 0)]
_MIDDLE = [(128, 64, 4, 4, 168), (128, 64, 4, 4, 0), (64, 128, 4, 3, 0)]
_TALL = [(128, 64, 4, 4, 0)]  # one program of eight warps lost to two of four at every size
_SHAPES = {
    (16, 0): [*_LOW, (256, 64, 4, 3, 0)],
    (32, 0): _LOW,
    (32, 16): _LOW[2:],
    (64, 0): _MIDDLE,
    (64, 16): _MIDDLE[:2],
    (64, 32): _MIDDLE[1:2],
    (128, 0): [*_TALL, (128, 64, 8, 4, 128)],
    (128, 16): _TALL,
    (128, 32): _TALL,
}


def candidates(problem: Problem, tokens: int) -> list[AnyTile]:
    few = tokens <= 4 or (tokens <= 16 and problem.routes_per_expert(tokens) <= 0.5)
    tiles: list[AnyTile] = list(_token_tiles(problem)) if few else []
    turns = PersistentTile.kernel not in problem.disabled
    # With so many routes, `grouped_gemm` lost to `sm90_persistent_gemm` wherever both were timed.
    if tokens > 1 and not (turns and problem.busiest(tokens) > 1024):
        tiles += _tiles(problem, tokens)
    if tokens > 1 and turns:
        tiles.append(PersistentTile(sm90_persistent_gemm.LOW))
        if problem.can_pair and problem.busiest(tokens) <= 48:
            tiles += (
                PersistentTile(sm90_persistent_gemm.LOW, split_k=parts) for parts in (2, 4, 8)
            )
        if problem.busiest(tokens) > 48:
            tiles += (PersistentTile(sm90_persistent_gemm.TALL, group_m=band) for band in (4, 16))
    return [tile for tile in tiles if problem.allows(tile)]


def _token_tiles(problem: Problem) -> Iterator[GemvTile]:
    known_early = problem.down or problem.num_experts == 1
    scale = 2 if problem.form.format == "plain" else 1
    # Strips and lanes that one program has in all, block_k, warps and stages
    shapes = [(1, 4, 128, 4, 3), (1, 4, 128, 4, 5), (1, 4, 256, 4, 3), (1, 8, 128, 8, 3)]
    shapes += [(1, 8, 256, 8, 3), (2, 4, 128, 4, 3), (2, 2, 256, 4, 3), (4, 2, 128, 4, 4)]
    for (strips, lanes, block_k, warps, stages), late in product(shapes, (False, True)):
        split_k = max(1, lanes // problem.picks)
        if strips * split_k * problem.picks <= 4 * warps:
            tile = GemvTile(16 * strips, block_k // scale, split_k, warps, stages, late_pdl=late)
            yield tile
            if (
                known_early
                and strips == 1
                and (problem.num_experts == 1 or problem.form.k <= SHORT_K)
            ):
                yield replace(tile, prefetch=True)


def _tiles(problem: Problem, tokens: int) -> Iterator[GroupedTile]:
    dense, busiest, k = problem.num_experts == 1, problem.busiest(tokens), problem.form.k
    for (block_m, extra_m), shapes in _SHAPES.items():
        height = block_m + extra_m
        if not min(busiest / (4 if dense else 1.6), 128) <= height <= max(busiest * 1.7, 16):
            continue
        if (dense and extra_m) or (extra_m and busiest > 700):
            continue
        for block_n, block_k, warps, stages, registers in shapes:
            tile = GroupedTile(
                block_m, block_n, block_k, warps, stages, extra_m, max_registers=registers
            )
            # Real routing is skewed, so a tall tile always has a short one for the quiet experts.
            short_m = 0 if dense or height < 64 else block_m // 4
            tile = replace(tile, tail_m=short_m, group_m=8 if height >= 128 else 1)
            tile = replace(
                tile, prefetch=dense and tokens <= 256 and problem.form.format != "plain"
            )
            yield tile
            if extra_m:
                continue
            experts = min(problem.num_experts, tokens * problem.top_k)
            programs = experts * -(-busiest // height) * problem.rows / block_n
            for split_k in (2, 4, 8):
                if programs * split_k <= 1100 and k >= 512 * split_k and height <= 64:
                    yield replace(tile, split_k=split_k)
            if k <= SHORT_K and block_n * height <= 8192 * warps // 4:
                blocks = -(-problem.rows // block_n)
                yield from (
                    replace(tile, n_tiles=r, num_stages=3) for r in (4, 8) if blocks % r == 0
                )
    if k <= SHORT_K // 2 and busiest > 64:
        # With little to multiply, writing the output takes as long: more, smaller programs overlap.
        for repeat in (4, 8):
            yield GroupedTile(64, 128, 64, 4, 3, tail_m=16, n_tiles=repeat)
            yield GroupedTile(64, 128, 64, 4, 3, 32, n_tiles=repeat)
            yield GroupedTile(128, 64, 64, 4, 3, tail_m=32, n_tiles=repeat)
