"""The first start's timing: whether it runs, how the ranks agree, its cache and its log.

Ranks that hold the same layer must use the same kernel and tile. Otherwise a layer that every rank
repeats would give them different bits. Every rank therefore makes the same calls to `control` here.
"""

import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from nibble.configs import tiles, timings
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.kernels.dispatch.autotune import contests, rivals
from nibble.kernels.dispatch.autotune.workloads import model_workloads
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.machine import describe_error
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.problem import Layer
from nibble.kernels.dispatch.self_check import KernelFailure
from nibble.kernels.runtime import timed_tiles, timing
from nibble.kernels.runtime.precompile import compiling_only
from nibble.kernels.specs import FeedForward

logger = logging.getLogger(__name__)

SECONDS = 50.0  # for tiles. The contests that are then under way are finished.
FAILURE_KEY = "autotuning"
UNTIMED = "untimed"  # Time ran out before this contest, so the rule's tile stands.
_ADVICE = "(--no-autotune avoids it)"


def is_wanted(config: EngineConfig, backend: Backend) -> bool:
    """Whether this rank uses timed choices: on a GPU without shipped tiles, in 16 bits."""
    return (
        config.autotune
        and backend.device.type == "cuda"
        and backend.dtype.itemsize == 2
        and not tiles.shipped_path(backend.machine.gpu.arch.name).exists()
        and FAILURE_KEY not in backend.options.failed
    )


class KernelTimer:
    """Chooses the experts' kernel by timing. It is a `Backend`'s `before_experts`.

    The ranks compare their times once: at the first experts that have a choice of kernels, or in
    `finish` if a rank has none.
    """

    def __init__(self, config: EngineConfig, control: Control) -> None:
        self._config, self._control, self._agreed = config, control, False

    def __call__(
        self,
        backend: Backend,
        spec: FeedForward,
        local_experts: Sequence[int],
        num_experts: int,
        top_k: int,
    ) -> None:
        if self._agreed or not is_wanted(self._config, backend) or not spec.up.codes.numel():
            return
        layer = Layer.feed_forward(spec, True, backend.dtype)
        if len(rivals.rivals(backend, layer)) > 1:
            routed = rivals.RoutedLayer(spec, local_experts, num_experts, top_k)
            self._agree(backend, layer.kind, self._times(backend, layer, routed))

    def finish(self, backend: Backend) -> None:
        """Call this once the model has loaded."""
        if not self._agreed:
            self._agree(backend, "", {})

    def _times(
        self, backend: Backend, layer: Layer, routed: rivals.RoutedLayer
    ) -> dict[str, float | None]:
        kernels, path = rivals.rivals(backend, layer), _cache_path(backend)
        name = (
            f"{layer.kind}, {len(routed.local_experts)} of {layer.width}x{layer.hidden}, "
            f"{routed.top_k} of {routed.num_experts}, on "
        )
        names = {k: f"{name}{k.name} with {backend.machine.library(k.library)}" for k in kernels}
        known = {key: us for key, us in timings.read(path).items() if _is_time(us)}
        untimed = [kernel for kernel in kernels if names[kernel] not in known]
        if untimed and not self._config.enforce_eager:
            if self._control.rank == 0:
                listed = " against ".join(kernel.name for kernel in kernels)
                logger.info("Timing %s for the experts. --no-autotune skips this", listed)
            with _blamed(self._control):
                new = {names[k]: rivals.time_kernel(backend, k, routed) for k in untimed}
            # A failure may have been a passing lack of memory, so the next start tries again.
            timings.add(path, {name: us for name, us in new.items() if us})
            known |= new
        return {kernel.name: known.get(names[kernel]) for kernel in kernels}

    def _agree(self, backend: Backend, kind: str, times: dict[str, float | None]) -> None:
        """A step waits for its slowest rank, so that rank's time counts."""
        self._agreed = True
        by_kind: dict[str, list[dict[str, float | None]]] = {}
        for its_kind, its_times in self._control.all_gather([kind, times]):
            by_kind.setdefault(its_kind, []).append(its_times)
        slower: dict[str, str] = {}
        for its_kind, reports in by_kind.items():
            slowest = {name: _slowest([r.get(name) for r in reports]) for name in reports[0]}
            losers = rivals.losers(slowest)
            slower |= {f"{name} for {its_kind}": why for name, why in losers.items()}
        backend.options = replace(backend.options, slower=slower)


class TileTuner:
    """Gives a model's launches the tiles that were fastest on this card.

    Making one puts the cached tiles to use. Where ranks' caches differ, the lowest rank's counts.
    """

    def __init__(
        self, config: EngineConfig, backend: Backend, limits: StepLimits, control: Control
    ) -> None:
        self._backend, self._limits, self._control = backend, limits, control
        self._contests: dict[str, contests.Contest] = {}
        timed_tiles.winners.clear()
        cached = {}
        if is_wanted(config, backend):
            workloads = model_workloads(backend.self_check.probes.values(), limits)
            self._contests = {found.name: found for found in contests.find_contests(workloads)}
            cached = {
                name: text
                for name, text in timings.read(_cache_path(backend)).items()
                if name in self._contests and (text == UNTIMED or self._contests[name].find(text))
            }
        known = self._share(cached)
        # Timing replays CUDA graphs. Each contest is held by the first rank that has it.
        missing = [] if config.enforce_eager else [n for n in self._contests if n not in known]
        everyones = control.all_gather(missing)
        earlier = {name for names in everyones[: control.rank] for name in names}
        self._ours = [self._contests[name] for name in missing if name not in earlier]
        self._is_first_start = any(everyones)
        if known and not self._is_first_start and control.rank == 0:
            logger.info("Using the tiles that were timed on this card: %s", _cache_path(backend))

    @contextmanager
    def suspecting_cached_tiles(self) -> Iterator[None]:
        """If the self-check fails within, forget the cached tiles before a kernel is given up.

        They were checked on the model, driver and code of the start that timed them.
        """
        try:
            yield
        except KernelFailure as failure:
            in_use = timed_tiles.winners
            if all(tile == self._contests[name].tiles[0] for name, tile in in_use.items()):
                raise
            timings.add(_cache_path(self._backend), dict.fromkeys(in_use))
            why = "the self-check failed with cached tiles, which the next start times anew"
            raise KernelFailure({FAILURE_KEY: why}) from failure

    def run(self) -> None:
        """Time what is not cached. Call it once the rules' tiles have passed the self-check."""
        if not self._is_first_start:
            return
        started, backend = time.perf_counter(), self._backend
        with _blamed(self._control):
            outcomes = list(self._hold()) if self._ours else []
        ours = dict.fromkeys((contest.name for contest in self._ours), UNTIMED)
        results = self._share(ours | {each.contest.name: repr(each.winner) for each in outcomes})
        with _blamed(self._control):  # The winners have been checked on one rank, one at a time.
            if backend.device.type == "cuda":
                with compiling_only():
                    backend.self_check.compile(self._limits)
            backend.self_check.verify(self._limits)
        self._control.barrier()
        if self._contests:
            timings.add(_cache_path(backend), results)
        if outcomes:
            gains = [outcome.gain for outcome in outcomes]
            logger.info(
                "Timed %d of %d choices of tile in %.0f s. Timing replaced the rule's tile in %d, "
                "for a mean gain of %.0f%% over all. They are cached in %s",
                *(len(outcomes), len(self._ours), time.perf_counter() - started),
                *(sum(gain > 1 for gain in gains), 100 * (statistics.geometric_mean(gains) - 1)),
                _cache_path(backend),
            )

    def _hold(self) -> Iterator[contests.Outcome]:
        logger.info(
            "No tiles are shipped for %s, so this first start times some, for about a minute. "
            "--no-autotune skips this",
            self._backend.machine.gpu,
        )
        outcomes = contests.hold(self._ours, self._backend.workspace, SECONDS)
        hidden = True if self._control.rank else None  # None shows it only on a terminal.
        yield from tqdm(outcomes, "Timing tiles", len(self._ours), unit="choice", disable=hidden)

    def _share(self, results: dict[str, str]) -> dict[str, str]:
        """Merge every rank's results, and put those for this rank's launches to use."""
        merged: dict[str, str] = {}
        for theirs in self._control.all_gather(results):
            merged = theirs | merged
        for name in merged.keys() & self._contests.keys():
            contest = self._contests[name]
            contest.use(contest.find(merged[name]) or contest.tiles[0])
        return merged


@contextmanager
def _blamed(control: Control) -> Iterator[None]:
    """If anything goes wrong within, even the process's death, start again without autotuning."""
    control.suspect(FAILURE_KEY, _ADVICE)
    try:
        yield
    except Exception as error:
        logger.debug("Autotuning failed", exc_info=True)
        raise KernelFailure(
            {FAILURE_KEY: f"it raised {describe_error(error)} {_ADVICE}"}
        ) from error
    control.suspect(None)
    timing.release_memory()
    torch.cuda.empty_cache()


def _cache_path(backend: Backend) -> Path:
    dtype = str(backend.dtype).removeprefix("torch.")
    return timings.cache_path(backend.machine.gpu.name, dtype, backend.machine.triton)


def _is_time(value: Any) -> bool:
    return isinstance(value, float) and value > 0


def _slowest(times: Sequence[float | None]) -> float | None:
    return None if None in times else max(filter(None, times))
