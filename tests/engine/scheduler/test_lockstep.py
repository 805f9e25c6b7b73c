"""Replicas' schedulers, each in a thread, agree on every step and still give the right tokens."""

import itertools
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from nibble.engine.ipc.channel import Channel
from nibble.engine.scheduler.draft_policy import DraftPolicy
from nibble.engine.scheduler.lockstep import Lockstep
from nibble.engine.scheduler.step import Result
from tests.engine.scheduler.harness import Harness, expected_output

COUNTS = {1: [3, 1], 2: [2, 1], 4: [2]}  # A replica may have to verify a count that it never picks.
NUM_ARRIVAL_ROUNDS = 60


def bucket_of(step):
    shape = step.shape
    return shape.decode_only, min(size for size in COUNTS if size >= shape.num_seqs)


def run_replica(peers, seed, rate, speculates):
    """Serve random requests with two steps in flight. Return every step that was launched."""
    rng, harness = random.Random(seed), Harness({None: 14}, drafts=3 * speculates)
    scheduler, steps, requests, tokens = harness.scheduler, [], [], defaultdict(list)
    if speculates:
        scheduler.draft_policy = DraftPolicy(COUNTS, 3, adaptive=True)
    lockstep, in_flight = Lockstep(scheduler, scheduler.draft_policy, peers, bucket_of), []

    def collect():
        if in_flight:
            scheduler.update(*in_flight.pop())

    def read_verify_step():
        if scheduler.is_verifying:
            collect()

    last_busy = 0
    for turn in itertools.count():
        if turn < NUM_ARRIVAL_ROUNDS and rng.random() < rate:
            prompt = rng.choices(range(5), k=rng.choice([2, 9, 35]))
            requests.append(harness.add(turn, prompt, rng.randint(1, 18)))
        plan = lockstep.schedule(read_verify_step)
        result = harness.runner.run(plan.step) if plan and plan.step.rows else Result([])
        collect()
        if plan:
            in_flight.append((plan, result))
            steps.append(plan.step)
            last_busy = turn
        if outputs := scheduler.take_outputs():
            for request_id, new in outputs.tokens.items():
                tokens[request_id] += new
        if turn > max(last_busy, NUM_ARRIVAL_ROUNDS) + 2:  # A preemption can cost a round.
            break
    assert tokens == {request.id: expected_output(request) for request in requests}
    return steps


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_busy_quiet_and_idle_replicas_run_the_same_shapes(seed, speculates):
    rates, peers = [0.15, 0.05, 0], defaultdict(list)
    for pair in itertools.combinations(range(3), 2):
        for replica, channel in zip(pair, Channel.pair(), strict=True):
            peers[replica].append(channel)

    def replica(index):
        try:
            return run_replica(peers[index], 10 * seed + index, rates[index], speculates)
        finally:
            for channel in peers[index]:
                channel.close()

    with ThreadPoolExecutor(3) as pool:
        rounds = list(zip(*pool.map(replica, range(3)), strict=True))
    for steps in rounds:
        assert len({(step.padded_to, step.num_drafts) for step in steps}) == 1
        assert steps[0].padded_to.num_tokens == max(len(step.tokens) for step in steps) > 0
        assert not steps[2].rows
    assert any(steps[0].num_drafts for steps in rounds) == speculates
