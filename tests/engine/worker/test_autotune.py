"""The first start's timing. Most tests give it a toy layer, and a price list for a clock."""

import json
import logging
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from nibble.configs import timings
from nibble.engine.checkpoint.dummy import random_weight
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.tools.check_cases import Sizes, attention_probe
from nibble.engine.worker.startup import autotune
from nibble.kernels.dispatch.autotune import contests, rivals, workloads
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.machine import profile
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.gemm import Example, GemmProbe
from nibble.kernels.dispatch.problem import Layer
from nibble.kernels.dispatch.self_check import KernelFailure
from nibble.kernels.runtime import timed_tiles
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format, Scheme
from tests.kernels.offline import standing_in
from tests.support import DEVICE, HALF_DTYPES, ON_GPU

CONFIG, CPU, DTYPE = EngineConfig("any"), torch.device("cpu"), HALF_DTYPES[0]
LIMITS = StepLimits(2)
PRICES = {"rule": 10, "slow": 20, "fast": 5, "wrong": 1, "broken": 1}
IS_WANTED = autotune.is_wanted


@pytest.fixture(autouse=True)
def first_start(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(autotune, "is_wanted", lambda config, backend: config.autotune)
    monkeypatch.setattr(logging.getLogger("nibble"), "propagate", True)
    caplog.set_level(logging.INFO, "nibble")
    yield
    timed_tiles.winners.clear()


class Toy:
    """A layer that copies its input, unless its tile is a bad one."""

    def __init__(self, monkeypatch, prices=PRICES):
        self.prices, self.timed = prices, set()
        monkeypatch.setattr(workloads, "time_graph", self.time)

    def tile(self, num_tokens):
        return timed_tiles.timed_tile("rule", f"toy {num_tokens}", lambda: self.prices)

    def kernels_for(self, num_tokens, top_k):
        return {"grouped_gemm"}

    def __call__(self, x):
        assert self.tile(len(x)) != "broken"
        return x * (self.tile(len(x)) != "wrong")

    def time(self, calls, seconds):
        self.timed.add(tile := self.tile(len(calls[0]())))
        return self.prices[tile]

    def start(self, config=CONFIG, control=None, checks=False):
        """Go through a start, and return the tiles for one token and for two."""
        backend, x = Backend(CPU, DTYPE, triton=True), torch.randn(11, 4)
        choice = backend.choose(Layer((Scheme(Format.NVFP4),)))
        backend.self_check.probes["toy"] = GemmProbe(choice, self, Example((x,), x))
        self.timed.clear()
        tuner = autotune.TileTuner(config, backend, LIMITS, control or Control())
        with tuner.suspecting_cached_tiles():
            if checks:
                backend.self_check.verify(LIMITS)
        tuner.run()
        return self.tile(1), self.tile(2)


def beside(rank, *others):
    """The control plane of one of two ranks. The other gives these to each gather in turn."""
    script = iter(others)

    def all_gather(value):
        return [value, next(script)] if rank == 0 else [next(script), value]

    return SimpleNamespace(
        rank=rank, all_gather=all_gather, suspect=lambda *_: None, barrier=lambda: None
    )


def test_the_fastest_right_tile_wins_and_a_second_start_times_nothing(monkeypatch, caplog):
    toy = Toy(monkeypatch)
    assert toy.start() == ("fast", "fast") and toy.timed == {"rule", "slow", "fast"}
    assert "Timed 2 of 2" in caplog.text and "'wrong', as it disagrees" in caplog.text
    assert toy.start() == ("fast", "fast") and not toy.timed
    assert toy.start(replace(CONFIG, enforce_eager=True)) == ("fast", "fast")
    assert toy.start(replace(CONFIG, autotune=False)) == ("rule", "rule") and not toy.timed


def test_a_kernel_that_raises_by_the_rules_is_left_to_the_self_check(monkeypatch):
    toy = Toy(monkeypatch)
    monkeypatch.setattr(Toy, "__call__", lambda self, x: x.no)
    assert toy.start() == ("rule", "rule") and not toy.timed


def test_a_gain_within_the_noise_leaves_the_rule(monkeypatch):
    assert Toy(monkeypatch, {"rule": 100, "fast": 99}).start() == ("rule", "rule")


def test_what_time_does_not_allow_keeps_the_rule_at_later_starts_too(monkeypatch, caplog):
    toy = Toy(monkeypatch)
    clock = SimpleNamespace(monotonic=lambda: autotune.SECONDS * bool(toy.timed))
    monkeypatch.setattr(contests, "time", clock)
    monkeypatch.setattr(contests, "compile_threads", lambda: 1)
    assert toy.start() == ("fast", "rule") and "Timed 1 of 2" in caplog.text
    assert toy.start() == ("fast", "rule") and not toy.timed


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"version": 2}', '{"version": 1, "results": {"toy 1": [], "toy 2": "gone"}}'],
)
def test_a_damaged_or_outdated_cache_is_timed_anew(text, monkeypatch, tmp_path):
    toy = Toy(monkeypatch)
    toy.start()
    (path,) = tmp_path.rglob("*.json")
    path.write_text(text)
    assert toy.start() == ("fast", "fast") and toy.timed
    assert json.loads(path.read_text())["version"] == timings.VERSION


def test_a_cached_tile_that_has_gone_wrong_is_blamed_and_not_its_kernel(monkeypatch, tmp_path):
    toy = Toy(monkeypatch)
    toy.start()
    (path,) = tmp_path.rglob("*.json")
    timings.add(path, {"toy 2": "'wrong'"})
    with pytest.raises(KernelFailure) as failure:
        toy.start(checks=True)
    assert list(failure.value.failures) == [autotune.FAILURE_KEY]
    assert toy.start(checks=True) == ("fast", "fast") and toy.timed


def test_a_cache_that_cannot_be_written_costs_a_warning(monkeypatch, tmp_path, caplog):
    (tmp_path / "nibble").write_text("a file")
    assert Toy(monkeypatch).start() == ("fast", "fast") and "cannot be cached" in caplog.text


def test_a_rank_takes_the_first_ranks_tiles_and_times_only_what_is_its_own(monkeypatch):
    toy = Toy(monkeypatch)
    assert toy.start(control=beside(1, {}, ["toy 1"], {"toy 1": "'slow'"})) == ("slow", "fast")
    # Its own cache now differs from that of a first rank on another host.
    assert toy.start(control=beside(1, {"toy 2": "'rule'"}, [])) == ("slow", "rule")
    assert not toy.timed


def test_a_fault_restarts_without_autotuning_and_caches_nothing(monkeypatch, tmp_path):
    with pytest.raises(KernelFailure, match="--no-autotune avoids it") as failure:
        Toy(monkeypatch).start(control=beside(1, {}, ["toy 1"], {"toy 1": "'wrong'"}))
    assert not list(tmp_path.rglob("*.json"))
    for card, failed, wanted in [
        ("b200", {}, 1),
        ("h100", {}, 0),
        ("b200", failure.value.failures, 0),
    ]:
        backend = Backend(torch.device("cuda"), DTYPE, machine=profile(card), failed=failed)
        assert IS_WANTED(CONFIG, backend) == wanted


def load_experts(timer, format=Format.MXFP4, bits=4, size=64, device=DEVICE, **options):
    backend = Backend(device, DTYPE, triton=True, checking=True, before_experts=timer, **options)
    weight = partial(random_weight, format, (4, size, size), device, dtype=DTYPE)
    spec = FeedForward(*(weight(activation_bits=bits, seed=seed) for seed in range(3)))
    backend.experts(spec, range(4), 4, 2)
    timer.finish(backend)
    return backend


@pytest.mark.parametrize(
    ("ours", "theirs", "line"),
    [
        (
            (13.0, 10.0),
            None,
            "runs on dequant, without rounding activations. Not native: it took 1.30",
        ),
        ((10.4, 10.0), None, "runs on native"),
        ((None, 10.0), None, "runs on native"),  # The self-check will say what is wrong with it.
        ((9.0, 10.0), {"native": 20.0, "dequant": 10.0}, "it took 2.00 times as long as dequant"),
    ],
)
def test_the_experts_get_the_kernel_that_is_fastest_on_the_slowest_rank(
    ours, theirs, line, monkeypatch
):
    times = dict(zip(("native", "dequant"), ours, strict=True))
    monkeypatch.setattr(
        rivals, "time_kernel", lambda backend, kernel, layer: times.pop(kernel.name)
    )
    for _ in range(2):  # The second start would fail if it timed anything.
        times |= {"native": None} if ours[0] is None else {}  # A failure is not cached.
        control = beside(0, ["mxfp4 w4a4 experts", theirs or {}] if theirs else ["", {}])
        timer = autotune.KernelTimer(CONFIG, control)
        (logged,) = load_experts(timer, machine=profile("b200")).choices()
        assert line in logged and ("[timing]" in logged) == ("took" in line)


def test_a_kernel_that_the_user_names_is_not_timed(monkeypatch):
    monkeypatch.delattr(rivals, "time_kernel")
    timer = autotune.KernelTimer(CONFIG, Control())
    backend = load_experts(timer, machine=profile("b200"), moe_backend="native")
    assert backend.choices() == ["Experts: mxfp4 w4a4 runs on native"]


@pytest.mark.slow
def test_real_kernels_are_built_checked_and_timed_against_each_other(monkeypatch, tmp_path):
    """On an H100 these are `fp8` and `dequant`, as a B200 would run them."""
    monkeypatch.setattr(rivals, "SIZES", (128,) if ON_GPU else (9,))
    timer = autotune.KernelTimer(CONFIG, Control())
    if ON_GPU:
        with standing_in("b200"):
            load_experts(timer, Format.FP8, 8, 256)
    else:
        monkeypatch.setattr(
            workloads, "time_graph", lambda calls, seconds: float(calls[0]().numel())
        )
        load_experts(timer, machine=profile("b200"))
    (path,) = tmp_path.rglob("*.json")
    assert [micros > 0 for micros in timings.read(path).values()] == [True, True]


@pytest.mark.slow
def test_real_launches_offer_tiles_that_are_right(monkeypatch, caplog):
    """On an H100 they are timed too, as an MI300X would."""
    if not ON_GPU:
        monkeypatch.setattr(workloads, "time_graph", lambda calls, seconds: 1.0)
    caplog.set_level(logging.DEBUG, "nibble")
    limits, sizes = StepLimits(1, max_context=40), Sizes(num_heads=2, context=40)
    monkeypatch.setattr(GemmProbe, "sizes", lambda probe, limits: [16])
    with standing_in("mi300x" if ON_GPU else None):
        backend = Backend(DEVICE, DTYPE, triton=True, checking=True)
        backend.linear([random_weight(Format.NVFP4, (64, 512), DEVICE, dtype=DTYPE)])
        backend.declare(attention_probe(backend, sizes))
        found = workloads.model_workloads(backend.self_check.probes.values(), limits)
        names = [contest.name.split(",")[0] for contest in contests.find_contests(found)]
        assert names == ["decode", "prefill", "nvfp4/16 64x512"]
        autotune.TileTuner(CONFIG, backend, limits, Control()).run()
    assert "Timed 3 of 3" in caplog.text and "disagrees" not in caplog.text
    assert ON_GPU or "Not timing" not in caplog.text  # A GPU may lack the room for a candidate.
