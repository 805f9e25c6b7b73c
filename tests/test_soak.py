import pytest

from benchmarks.serving.soak import ALLOWED_GROWTH, Outcome, soak
from benchmarks.serving.traffic import BAD, GOOD, HEAVY


@pytest.mark.slow
def test_a_short_soak_answers_every_good_request_and_frees_every_page():
    outcome = soak(requests=600, connections=100)
    assert outcome.problems() == []
    assert outcome.passed.total() == 600
    assert outcome.passed.keys() == {kind.__name__ for kind in GOOD + BAD + HEAVY}


def test_a_soak_fails_on_a_lost_request_a_held_page_a_leak_or_a_cache_that_never_ran_short():
    idle = {"num_requests_running": 0, "num_requests_waiting": 0, "num_preemptions_total": 0}
    idle |= {"kv_offload_cpu_cache_usage_perc": 0.5, "kv_offload_load_bytes_total": 0}
    outcome = Outcome(
        memory=[step * ALLOWED_GROWTH for step in range(4)],
        metrics=idle | {"kv_cache_usage_perc": 0.01},
    )
    outcome.failed["chat: TimeoutError()"] += 1
    for problem, words in zip(
        outcome.problems(),
        ["chat", "kv_cache", "kv_offload", "preempted", "host tier", "grew by 16.0"],
        strict=True,
    ):
        assert words in problem
