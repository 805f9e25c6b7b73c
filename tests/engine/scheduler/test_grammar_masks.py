"""Masks that come late, in whole engines."""

import random
import threading
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.ipc.protocol import Abort, Grammar, Request, Sampling
from nibble.engine.scheduler import grammar_masks
from tests.engine.worker.test_loop import Counting, assert_idle, counting, prompt, run, start
from tests.support import ON_GPU


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return SimpleNamespace(folder=tiny_checkpoint(tmp_path_factory.mktemp("model"), "gpt_oss"))


class Stuck(Counting):
    """Takes until `going` is set to allow token 38."""

    def __init__(self, request, going):
        super().__init__(request)
        self.going = going

    def fill_mask(self, mask):
        if self.next == 38:
            self.going.wait()
        super().fill_mask(mask)


@pytest.mark.parametrize("ahead", [False, True])
def test_a_slow_mask_holds_up_only_its_own_request(model, ahead):
    going = threading.Event()
    engine = start(model, lambda request: Stuck(request, going), ahead=ahead)
    try:
        stuck = run(engine, [counting(0, "36"), counting(1, "37"), counting(2, "39")], until=[2])
        seen = run(engine, [Request(3, prompt(9), Sampling(20)), counting(4, "39")])
        assert (seen[3].end, seen[4].tokens) == ("length", [39, 40])
        engine.handle(Abort([1]))
    finally:
        going.set()
    rest = run(engine, [], until=[0])
    assert stuck[0].tokens + seen[0].tokens + rest[0].tokens == [36, 37, 38, 39, 40]
    assert (rest[0].end, rest[1].tokens) == ("stop", [])
    assert_idle(engine)


class Alternating:
    """Allows even tokens after an odd one, and odd ones after an even one."""

    def __init__(self, request):
        self.bits = 0x55555555

    def fill_mask(self, mask):
        mask.view("uint32")[:] = self.bits

    def accept(self, token):
        self.bits = 0x55555555 if token % 2 else 0xAAAAAAAA
        return False


class DelayedMasks:
    """In place of the threads: a job is done only once a random number of steps have begun."""

    def __init__(self, engine, most):
        self.jobs, self.rng, self.most = [], random.Random(0), most
        self.schedule, engine.scheduler.schedule = engine.scheduler.schedule, self.tick
        engine._masks._quick = engine._masks._slow = self

    def submit(self, function, *args):
        self.jobs.append([self.rng.randint(0, self.most), Future(), function(*args)])
        self.deliver()
        return self.jobs[-1][1]

    def deliver(self):
        for steps, future, result in self.jobs:
            if steps <= 0 and not future.done():
                future.set_result(result)

    def tick(self):
        self.jobs = [[steps - 1, *rest] for steps, *rest in self.jobs if steps > 0]
        self.deliver()
        return self.schedule()


@pytest.mark.skipif(ON_GPU, reason="in 16 bits, the batch changes the logits by a little")
@pytest.mark.parametrize("ahead", [False, True])
def test_late_masks_change_no_token_even_with_penalties_and_preemption(model, ahead, monkeypatch):
    monkeypatch.setattr(grammar_masks, "_WAIT_SECONDS", 0)
    how = Sampling(40, temperature=1.5, frequency_penalty=2, grammar=Grammar(""))
    requests = [Request(i, prompt(14 + i, i), replace(how, seed=i)) for i in range(4)]
    on_time = start(model, Alternating, ahead=False)
    late = start(model, Alternating, ahead=ahead, num_gpu_blocks_override=7, max_model_len=None)
    DelayedMasks(on_time, 0), DelayedMasks(late, 3)
    expected, seen = run(on_time, requests), run(late, requests)
    assert [token % 2 for token in expected[0].tokens] == [0, 1] * 20
    assert [seen[i].tokens for i in range(4)] == [expected[i].tokens for i in range(4)]
    assert late.scheduler.stats.num_preemptions > 0
    assert_idle(late)


@pytest.mark.parametrize("method", ["__init__", "accept"])
def test_a_panic_in_a_matcher_fails_its_request_alone(model, method):
    def panic(*args):
        raise BaseException("panic")  # as Rust's are

    engine = start(model, type("Panicking", (Counting,), {method: panic}))
    seen = run(engine, [counting(0, "30"), Request(1, prompt(9), Sampling(9))])
    assert "grammar failed" in seen[0].error and seen[0].error_kind == "internal"
    assert seen[1].end == "length"
    assert_idle(engine)
