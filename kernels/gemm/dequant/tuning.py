"""Finds the fastest tiles by timing them, with cold weights, in the block that they serve."""

import copy
import logging
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from nibble.configs.tiles import TileFile
from nibble.kernels.gemm.dequant.candidates import candidates
from nibble.kernels.gemm.dequant.heuristics import MAX_BUCKET, rule_of_thumb, shipped_tile
from nibble.kernels.gemm.dequant.launchers import multiply
from nibble.kernels.gemm.dequant.layers import Experts, Product
from nibble.kernels.gemm.dequant.tiles import AnyTile, PersistentTile, to_text
from nibble.kernels.moe.permute import Routes
from nibble.kernels.runtime.launch import Grid, dry_run
from nibble.kernels.runtime.nvrtc import CudaKernel
from nibble.kernels.runtime.timing import time_graph
from nibble.kernels.runtime.workspace import Workspace

logger = logging.getLogger(__name__)

BUCKETS = tuple(1 << power for power in range(MAX_BUCKET.bit_length()))
COLD_BYTES = 200 << 20  # several times any L2 cache
KEEP_WITHIN = 1.015  # a tile in use for fewer tokens stays if it is this close: one kernel less
AGREEMENT = 0.01

T = TypeVar("T")
Tiles = tuple[AnyTile, ...]  # one for each product
Measure = Callable[[Sequence[AnyTile]], float]


@dataclass(frozen=True)
class Job:
    """A dense product, or a layer's experts with the number that a token picks."""

    layer: Product | Experts
    dtype: torch.dtype
    top_k: int = 1
    buckets: Sequence[int] = BUCKETS

    @property
    def key(self) -> str:
        return "; ".join(product.problem(self.top_k).key for product in self.layer.products)


@dataclass(frozen=True)
class Timing:
    """Microseconds for the whole layer."""

    tokens: int
    untuned: float
    tuned: float
    trials: list[dict[AnyTile, float]]  # for each product alone, and then for pairs


class Tuner:
    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self.results = TileFile()
        self._pool = pool
        self._compiled: dict[tuple[object, ...], Future[bool]] = {}

    def prepare(self, job: Job) -> None:
        """Start compiling a job's candidates, which takes longer than timing them."""
        for tokens in job.buckets:
            for product in job.layer.products:
                for tile in _tiles(job, product, tokens):
                    self._compile(job, product, tile)

    def tune(self, job: Job) -> Iterator[Timing]:
        touched = job.layer.nbytes * job.top_k / job.layer.products[0].num_experts
        count = max(2, min(int(COLD_BYTES / touched), int(6 * COLD_BYTES / job.layer.nbytes), 24))
        copies = [copy.deepcopy(job.layer) for _ in range(count)]
        used: list[AnyTile] = []
        for tokens in job.buckets:
            measure = _measurer(job, copies, tokens)
            options = [_tiles(job, product, tokens) for product in job.layer.products]
            default = tuple(tiles[0] for tiles in options)
            untuned = measure(default)
            pairs = self._pairs(job, options)
            if pairs:  # these gain only together, so they race as one against the best of the rest
                options = [[t for t in ts if not isinstance(t, PersistentTile)] for ts in options]
            entrants: list[Tiles] = [(tile, tile) for tile in pairs]
            trials: list[dict[AnyTile, float]] = []
            if all(options):
                found, trials = self._one_at_a_time(job, options, measure, used)
                entrants.append(found)
            if default not in entrants:  # It wins unless something beats it.
                entrants.append(default)
            times = _race(entrants, measure)
            if pairs:
                trials.append({tile: times[tile, tile] for tile in pairs if (tile, tile) in times})
            best = min(times, key=times.__getitem__)
            used += best
            for product, tile in zip(job.layer.products, best, strict=True):
                self._record(job, product, tokens, tile)
            yield Timing(tokens, untuned, times[best], trials)

    def _record(self, job: Job, product: Product, tokens: int, tile: AnyTile) -> None:
        problem = product.problem(job.top_k)
        self.results.tiles.setdefault(problem.key, {})[str(tokens)] = to_text(tile)
        if shipped := shipped_tile(problem, tokens, product.device, job.dtype):
            self.results.timed_against.setdefault(problem.key, {})[str(tokens)] = to_text(shipped)

    def _pairs(self, job: Job, options: list[list[AnyTile]]) -> list[AnyTile]:
        """The tiles with which the experts' products would share a launch."""
        if not job.layer.products[0].can_pair:
            return []
        both = (t for t in options[0] if isinstance(t, PersistentTile) and t in options[1])
        return [tile for tile in both if self._compile(job, job.layer.products[0], tile).result()]

    def _one_at_a_time(
        self, job: Job, options: list[list[AnyTile]], measure: Measure, used: list[AnyTile]
    ) -> tuple[Tiles, list[dict[AnyTile, float]]]:
        best, trials = [tiles[0] for tiles in options], []
        for turn, product in enumerate(job.layer.products):
            tiles = [t for t in options[turn] if self._compile(job, product, t).result()]
            times = _race(tiles, partial(_with_others, measure, best, turn))
            close = [t for t in times if times[t] <= KEEP_WITHIN * min(times.values())]
            best[turn] = min(close, key=lambda tile: (tile not in used, times[tile]))
            trials.append(times)
        return tuple(best), trials

    def _compile(self, job: Job, product: Product, tile: AnyTile) -> Future[bool]:
        key = product.problem(job.top_k), product.activation, tile
        if key not in self._compiled:
            outline = copy.copy(product)
            outline.weight = product.weight.to("meta")
            outline.workspace = Workspace(torch.device("meta"))
            partly_held = isinstance(job.layer, Experts) and job.layer.index is not None
            arguments = outline, tile, job.dtype, job.top_k, partly_held
            self._compiled[key] = self._pool.submit(_compile, *arguments)
        return self._compiled[key]


def _race(tiles: Sequence[T], measure: Callable[[T], float]) -> dict[T, float]:
    """The times of the four fastest. The GPU slows as it heats, so they run there and back."""
    finalists = sorted(tiles, key=measure)[:4] if len(tiles) > 4 else list(tiles)
    there = {tile: measure(tile) for tile in finalists}
    return {tile: (there[tile] + measure(tile)) / 2 for tile in reversed(finalists)}


def _with_others(measure: Measure, tiles: Sequence[AnyTile], turn: int, tile: AnyTile) -> float:
    return measure([*tiles[:turn], tile, *tiles[turn + 1 :]])


@contextmanager
def tuner() -> Iterator[Tuner]:
    """Its processes compile into Triton's cache on disk. They import the main module."""
    workers = min(16, max(1, len(os.sched_getaffinity(0)) - 1))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        yield Tuner(pool)
    finally:
        pool.shutdown(cancel_futures=True)


def _tiles(job: Job, product: Product, tokens: int) -> list[AnyTile]:
    """The tiles to time. The first is the one that would serve without the user's tuning."""
    problem = product.problem(job.top_k)
    arguments = problem, tokens, product.device, job.dtype
    tiles = shipped_tile(*arguments), rule_of_thumb(*arguments), *candidates(problem, tokens)
    return list(dict.fromkeys(tile for tile in tiles if tile))


def _compile(product: Product, tile: AnyTile, dtype: torch.dtype, top_k: int, partly: bool) -> bool:
    x = torch.empty(1, product.weight.form.k, dtype=dtype, device="cuda")
    routes = None
    if product.num_experts > 1:
        ids = x.new_empty(1, top_k, dtype=torch.int32)
        routes = Routes(ids, ids.view(torch.float32), ids if partly else None, ids, ids)
    try:
        with dry_run(_compile_launch):
            workspace = Workspace(x.device)
            multiply(x, product.weight, tile, workspace, product.activation, routes, product.down)
    except Exception as error:
        logger.debug("%s does not compile: %r", to_text(tile), error)
        return False
    return True


def _compile_launch(kernel: Any, grid: Grid, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if isinstance(kernel, CudaKernel):
        kernel.compile()
    else:
        kernel.warmup(*args, grid=grid, **kwargs)


def _measurer(job: Job, copies: Sequence[Product | Experts], tokens: int) -> Measure:
    """Times a tile for each product. One that cannot run, or is wrong, takes for ever."""
    count = max(len(copies), 12) if tokens <= 64 else 4 if tokens <= 512 else 2
    calls = [partial(copies[i % len(copies)], *_inputs(job, tokens)) for i in range(count)]
    expected: list[Tensor] = []

    def measure(tiles: Sequence[AnyTile]) -> float:
        for layer in copies:
            for product, tile in zip(layer.products, tiles, strict=True):
                product.forced_tile = tile
        try:
            out = calls[0]().float()
        except OutOfResources:
            return float("inf")
        if not expected:
            expected.append(out)
        if not (out - expected[0]).norm() / expected[0].norm() < AGREEMENT:
            logger.warning(
                "%s is wrong for %d tokens with %s", job.key, tokens, [*map(to_text, tiles)]
            )
            return float("inf")
        return time_graph(calls, seconds=0.002)

    return measure


def _inputs(job: Job, tokens: int) -> tuple[Any, ...]:
    first = job.layer.products[0]
    device = first.weight.codes.device
    x = torch.randn(tokens, first.weight.form.k, dtype=job.dtype, device=device)
    if isinstance(job.layer, Product):
        return (x,)
    weights, ids = torch.rand(tokens, first.num_experts, device=device).topk(job.top_k)
    return x, ids.int(), weights
