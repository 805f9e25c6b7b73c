"""The autotuner. It times candidate tiles in the layer that they serve, with a cold L2 cache."""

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
from nibble.kernels.gemm.common import MAX_BUCKET
from nibble.kernels.gemm.dequant.candidates import candidates
from nibble.kernels.gemm.dequant.heuristics import heuristic_tile, shipped_tile
from nibble.kernels.gemm.dequant.layers import Experts, Gemm
from nibble.kernels.gemm.dequant.tiles import AnyTile, PersistentTile, to_text
from nibble.kernels.moe.permute import Routes
from nibble.kernels.runtime.launch import Grid, dry_run
from nibble.kernels.runtime.nvrtc import CudaKernel
from nibble.kernels.runtime.target import stand_in_for, stands_in_for
from nibble.kernels.runtime.timing import time_graph
from nibble.kernels.runtime.workspace import Workspace

logger = logging.getLogger(__name__)

BUCKETS = tuple(1 << power for power in range(MAX_BUCKET.bit_length()))
COLD_BYTES = 200 << 20  # several times any L2 cache
# A tile that a smaller batch uses is kept if it is this close, which saves compiling a kernel.
KEEP_WITHIN = 1.015
MAX_ERROR = 0.01  # relative L2 distance from the first tile's output

T = TypeVar("T")
Tiles = tuple[AnyTile, ...]  # one for each GEMM
Measure = Callable[[Sequence[AnyTile]], float]


@dataclass(frozen=True)
class Job:
    """What to tune: a dense GEMM, or a layer's experts with their top-k."""

    layer: Gemm | Experts
    dtype: torch.dtype
    top_k: int = 1
    buckets: Sequence[int] = BUCKETS

    @property
    def key(self) -> str:
        return "; ".join(gemm.problem(self.top_k).key for gemm in self.layer.gemms)


@dataclass(frozen=True)
class Timing:
    """The result for one bucket of tokens, in microseconds for the whole layer."""

    tokens: int
    untuned: float
    tuned: float
    trials: list[dict[AnyTile, float]]  # for each GEMM alone, and then for fused launches


class Tuner:
    """Tunes jobs, and collects the fastest tiles in `results`. `pool` compiles the kernels."""

    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self.results = TileFile()
        self._pool = pool
        self._compiled: dict[tuple[object, ...], Future[bool]] = {}

    def prepare(self, job: Job) -> None:
        """Start compiling a job's candidates, which takes longer than timing them."""
        for tokens in job.buckets:
            for gemm in job.layer.gemms:
                for tile in _tiles(job, gemm, tokens):
                    self._compile(job, gemm, tile)

    def tune(self, job: Job) -> Iterator[Timing]:
        """Tune each bucket of a job, on enough copies of its weights that L2 cannot serve them."""
        active_bytes = job.layer.nbytes * job.top_k / job.layer.gemms[0].num_experts
        count = max(
            2, min(int(COLD_BYTES / active_bytes), int(6 * COLD_BYTES / job.layer.nbytes), 24)
        )
        workspace = job.layer.gemms[0].workspace  # The copies share it.
        copies = [copy.deepcopy(job.layer, {id(workspace): workspace}) for _ in range(count)]
        used: list[AnyTile] = []
        for tokens in job.buckets:
            measure = _measurer(job, copies, tokens)
            options = [_tiles(job, gemm, tokens) for gemm in job.layer.gemms]
            default = tuple(tiles[0] for tiles in options)
            untuned = measure(default)
            fused = self._fused_tiles(job, options)
            if fused:  # Up and down gain from fusion only together, so they are timed as one entry.
                options = [[t for t in ts if not isinstance(t, PersistentTile)] for ts in options]
            entries: list[Tiles] = [(tile, tile) for tile in fused]
            trials: list[dict[AnyTile, float]] = []
            if all(options):
                found, trials = self._one_at_a_time(job, options, measure, used)
                entries.append(found)
            if default not in entries:  # Tuning must never make a layer slower than it was.
                entries.append(default)
            times = _time_finalists(entries, measure)
            if fused:
                trials.append({tile: times[tile, tile] for tile in fused if (tile, tile) in times})
            best = min(times, key=times.__getitem__)
            used += best
            for gemm, tile in zip(job.layer.gemms, best, strict=True):
                self._record(job, gemm, tokens, tile)
            yield Timing(tokens, untuned, times[best], trials)

    def _record(self, job: Job, gemm: Gemm, tokens: int, tile: AnyTile) -> None:
        problem = gemm.problem(job.top_k)
        self.results.tiles.setdefault(problem.key, {})[str(tokens)] = to_text(tile)
        if shipped := shipped_tile(problem, tokens, gemm.device, job.dtype):
            self.results.timed_against.setdefault(problem.key, {})[str(tokens)] = to_text(shipped)

    def _fused_tiles(self, job: Job, options: list[list[AnyTile]]) -> list[AnyTile]:
        """The tiles with which the experts' up and down would be fused into one launch."""
        if not job.layer.gemms[0].can_fuse:
            return []
        both = (t for t in options[0] if isinstance(t, PersistentTile) and t in options[1])
        return [tile for tile in both if self._compile(job, job.layer.gemms[0], tile).result()]

    def _one_at_a_time(
        self, job: Job, options: list[list[AnyTile]], measure: Measure, used: list[AnyTile]
    ) -> tuple[Tiles, list[dict[AnyTile, float]]]:
        """Find each GEMM's best tile, while the others keep their best so far."""
        best, trials = [tiles[0] for tiles in options], []
        for index, gemm in enumerate(job.layer.gemms):
            tiles = [t for t in options[index] if self._compile(job, gemm, t).result()]
            times = _time_finalists(tiles, partial(_with_others, measure, best, index))
            close = [t for t in times if times[t] <= KEEP_WITHIN * min(times.values())]
            best[index] = min(close, key=lambda tile: (tile not in used, times[tile]))
            trials.append(times)
        return tuple(best), trials

    def _compile(self, job: Job, gemm: Gemm, tile: AnyTile) -> Future[bool]:
        key = gemm.problem(job.top_k), gemm.activation, tile
        if key not in self._compiled:
            shapes_only = copy.copy(gemm)
            shapes_only.weight = gemm.weight.to("meta")
            shapes_only.workspace = Workspace(torch.device("meta"))
            mapped = isinstance(job.layer, Experts) and job.layer.local.expert_map is not None
            arguments = shapes_only, tile, job.top_k, mapped
            self._compiled[key] = self._pool.submit(_compile, *arguments)
        return self._compiled[key]


def _time_finalists(tiles: Sequence[T], measure: Callable[[T], float]) -> dict[T, float]:
    """Time the four fastest again, in both orders, since the GPU slows as it heats."""
    finalists = sorted(tiles, key=measure)[:4] if len(tiles) > 4 else list(tiles)
    forward = {tile: measure(tile) for tile in finalists}
    return {tile: (forward[tile] + measure(tile)) / 2 for tile in reversed(finalists)}


def _with_others(measure: Measure, tiles: Sequence[AnyTile], index: int, tile: AnyTile) -> float:
    return measure([*tiles[:index], tile, *tiles[index + 1 :]])


@contextmanager
def tuner() -> Iterator[Tuner]:
    """Make a tuner whose processes compile into Triton's cache. They import the main module."""
    workers = min(16, max(1, len(os.sched_getaffinity(0)) - 1))
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, stand_in_for, (stands_in_for(),))
    try:
        yield Tuner(pool)
    finally:
        pool.shutdown(cancel_futures=True)


def _tiles(job: Job, gemm: Gemm, tokens: int) -> list[AnyTile]:
    """The tiles to time. The first is the one that would serve without the user's tuning."""
    problem = gemm.problem(job.top_k)
    arguments = problem, tokens, gemm.device, job.dtype
    tiles = shipped_tile(*arguments), heuristic_tile(*arguments), *candidates(problem, tokens)
    return list(dict.fromkeys(tile for tile in tiles if tile))


def _compile(gemm: Gemm, tile: AnyTile, top_k: int, has_expert_map: bool) -> bool:
    """Compile a tile's kernel in a process of the pool, and say whether that worked."""
    gemm.forced_tile, gemm.workspace = tile, Workspace(gemm.device)
    x = torch.empty(1, gemm.weight.layout.k, dtype=gemm.dtype, device=gemm.device)
    routes = None
    if gemm.num_experts > 1:
        ids = x.new_empty(1, top_k, dtype=torch.int32)
        routes = Routes(ids, ids.view(torch.float32), ids if has_expert_map else None, ids, ids)
    try:
        with dry_run(_compile_launch):
            gemm(x, routes)
    except Exception as error:
        logger.debug("%s does not compile: %r", to_text(tile), error)
        return False
    return True


def _compile_launch(kernel: Any, grid: Grid, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if isinstance(kernel, CudaKernel):
        kernel.compile()
    else:
        kernel.warmup(*args, grid=grid, **kwargs)


def _measurer(job: Job, copies: Sequence[Gemm | Experts], tokens: int) -> Measure:
    """Make a function that times a tile for each GEMM. A failing or wrong tile takes infinity."""
    count = max(len(copies), 12) if tokens <= 64 else 4 if tokens <= 512 else 2
    calls = [partial(copies[i % len(copies)], *_inputs(job, tokens)) for i in range(count)]
    expected: list[Tensor] = []

    def measure(tiles: Sequence[AnyTile]) -> float:
        for layer in copies:
            for gemm, tile in zip(layer.gemms, tiles, strict=True):
                gemm.forced_tile = tile
        try:
            out = calls[0]().float()
        except OutOfResources:
            return float("inf")
        if not expected:
            expected.append(out)
        if not (out - expected[0]).norm() / expected[0].norm() < MAX_ERROR:
            logger.warning(
                "%s is wrong for %d tokens with %s", job.key, tokens, [*map(to_text, tiles)]
            )
            return float("inf")
        return time_graph(calls, seconds=0.002)

    return measure


def _inputs(job: Job, tokens: int) -> tuple[Any, ...]:
    first = job.layer.gemms[0]
    x = torch.randn(tokens, first.weight.layout.k, dtype=job.dtype, device=first.device)
    if isinstance(job.layer, Gemm):
        return (x,)
    weights, ids = torch.rand(tokens, first.num_experts, device=first.device).topk(job.top_k)
    return x, ids.int(), weights
