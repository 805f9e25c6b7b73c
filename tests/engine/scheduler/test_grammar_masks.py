"""Masks that come late, in whole engines."""

import random
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.errors import RequestError
from nibble.engine.grammar.matcher import Matcher
from nibble.engine.ipc.protocol import Abort, Grammar, Request, Sampling
from tests.engine.worker.test_loop import Counting, assert_idle, counting, prompt, run, start
from tests.support import ON_GPU


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return SimpleNamespace(folder=tiny_checkpoint(tmp_path_factory.mktemp("model"), "gpt_oss"))


class Stuck(Counting):
    """Has no mask for token 38 until `going` is set."""

    def __init__(self, request, going):
        super().__init__(request)
        self.going = going

    @property
    def ready(self):
        return self.next != 38 or self.going.is_set()


@pytest.mark.parametrize("overlap", [False, True])
def test_a_slow_mask_holds_up_only_its_own_request(model, overlap):
    going = threading.Event()
    engine = start(model, lambda request: Stuck(request, going), overlap=overlap)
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


class Alternating(Matcher):
    """Allows even tokens after an odd one, and odd ones after an even one."""

    def __init__(self, request):
        self.bits = 0x55555555

    def fill_mask(self, mask):
        mask.view("uint32")[:] = self.bits

    def accept(self, token):
        self.bits = 0x55555555 if token % 2 else 0xAAAAAAAA


class LateAlternating(Alternating):
    """Each mask is ready only once it has been asked for a random number of times."""

    slow = True  # so that no step waits for it

    def __init__(self, request):
        super().__init__(request)
        self.rng, self.delay = random.Random(request.id), 0

    @property
    def ready(self):
        self.delay -= 1
        return self.delay < 0

    def accept(self, token):
        super().accept(token)
        self.delay = self.rng.randint(0, 3)


@pytest.mark.skipif(ON_GPU, reason="in 16 bits, the batch changes the logits by a little")
@pytest.mark.parametrize("overlap", [False, True])
def test_late_masks_change_no_token_even_with_penalties_and_preemption(model, overlap):
    how = Sampling(40, temperature=1.5, frequency_penalty=2, grammar=Grammar(""))
    requests = [Request(i, prompt(14 + i, i), replace(how, seed=i)) for i in range(4)]
    on_time = start(model, Alternating, overlap=False)
    late = start(
        model, LateAlternating, overlap=overlap, num_gpu_blocks_override=7, max_model_len=None
    )
    expected, seen = run(on_time, requests), run(late, requests)
    assert [token % 2 for token in expected[0].tokens] == [0, 1] * 20
    assert [seen[i].tokens for i in range(4)] == [expected[i].tokens for i in range(4)]
    assert late.scheduler.stats.num_preemptions > 0
    assert_idle(late)


@pytest.mark.parametrize("method", ["__init__", "check", "accept", "fill_mask"])
def test_a_bug_in_a_matcher_fails_its_request_alone(model, method):
    def bug(*args):
        raise KeyError

    engine = start(model, type("Buggy", (Counting,), {method: bug}))
    seen = run(engine, [counting(0, "30"), Request(1, prompt(9), Sampling(9))])
    assert "grammar failed" in seen[0].error and seen[0].error_kind == "internal"
    assert seen[1].end == "length"
    assert_idle(engine)


def test_a_grammar_that_does_not_compile_gives_way_to_its_fallback(model):
    class Refusing(Counting):
        def check(self):
            if self.next == 0:
                raise RequestError("too complex")

    engine = start(model, Refusing)
    grammars = [Grammar("0", fallback=Grammar("39")), Grammar("0", fallback=Grammar("0"))]
    seen = run(engine, [Request(i, [1], Sampling(9, grammar=g)) for i, g in enumerate(grammars)])
    assert (seen[0].tokens, seen[1].error) == ([39, 40], "too complex")
