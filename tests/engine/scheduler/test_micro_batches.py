"""A pipeline's scheduler keeps every stage busy, and never needs a token that is in flight."""

import itertools
import random
from collections import deque

import pytest

from nibble.engine.ipc.protocol import Request, Sampling
from nibble.engine.scheduler.pipeline import PipelineScheduler
from nibble.engine.scheduler.step import CacheGroup, Limits, Result
from nibble.engine.worker.startup.stages import balance


def steps_in_flight(stages, prompts, max_tokens, num_pages=256):
    """Run requests through a pipeline, and yield what is in flight before each result."""
    scheduler = PipelineScheduler(Limits(256, 12, 32, 4), {CacheGroup(): num_pages}, False)
    scheduler.set_stages(stages)
    for index, length in enumerate(prompts):
        scheduler.add(Request(index, [1] * length, Sampling(max_tokens)))
    plans = deque()
    while scheduler.sequences:
        while len(plans) < stages and (plan := scheduler.schedule()):
            assert min(plan.step.tokens) >= 0
            plans.append(plan)
        yield [plan.step for plan in plans]
        plan = plans.popleft()
        scheduler.update(plan, Result([[2]] * len(plan.sampling_seqs)))
    assert scheduler.cache.usage == 0
    outputs = scheduler.take_outputs()
    assert [len(tokens) for tokens in outputs.tokens.values()] == [max_tokens] * len(prompts)
    assert bool(outputs.stats.num_preemptions) == (num_pages < 256)


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_sequences_that_arrive_together_spread_evenly_over_the_stages(stages):
    states = list(steps_in_flight(stages, [2] * 12, 20))
    for steps in states[stages : -2 * stages]:
        assert [len(step.rows) for step in steps] == [12 // stages] * stages


def test_the_chunks_of_one_prompt_fill_the_stages():
    first, *_ = steps_in_flight(3, [200], 2)
    assert [step.seq_lens for step in first] == [[32], [64], [96]]


def test_a_sequence_that_is_preempted_in_flight_waits_for_its_token():
    assert list(steps_in_flight(3, [5, 9, 3, 14, 7], 20, num_pages=12))


def test_no_other_cut_has_a_smaller_largest_stage():
    def largest(sizes, bounds):
        return max(sum(sizes[start:stop]) for start, stop in itertools.pairwise(bounds))

    rng = random.Random(0)
    for _ in range(200):
        sizes = [rng.choice([1, 2, 10, 50]) for _ in range(rng.randint(1, 8))]
        count = rng.randint(1, len(sizes))
        bounds = balance(sizes, count)
        assert bounds == sorted({0, *bounds, len(sizes)}) and len(bounds) == count + 1
        cuts = itertools.combinations(range(1, len(sizes)), count - 1)
        assert largest(sizes, bounds) == min(largest(sizes, [0, *cut, len(sizes)]) for cut in cuts)
