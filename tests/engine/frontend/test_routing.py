import itertools
import random

import pytest

from nibble.engine.frontend import routing
from nibble.engine.ipc.protocol import EngineOutputs, Request, Sampling, SchedulerStats


class Traffic:
    """Three replicas. A request's prefill ends at once, unless it is sent as `slow`."""

    def __init__(self, max_num_seqs=64, caching=True):
        self.router = routing.Router(3, max_num_seqs, 16, caching)
        self.ids = itertools.count()

    def send(self, prompt, salt=None, slow=False, ends=False):
        request = Request(next(self.ids), prompt, Sampling(9), salt)
        replica = self.router.route([request]).index([request])
        if not slow:
            finished = {request.id: "stop"} if ends else {}
            self.report(replica, tokens={request.id: [0]}, finished=finished)
        return replica

    def report(self, replica, stats=None, **fields):
        self.router.observe(EngineOutputs(stats or SchedulerStats(), replica=replica, **fields))


def text(length, seed):
    return random.Random(seed).choices(range(1000), k=length)


def test_conversations_spread_out_and_then_stay_where_they_are():
    traffic, preamble = Traffic(), text(40, "template")
    chats = [preamble + text(500, seed) for seed in range(6)]
    homes = [traffic.send(chat, ends=True) for chat in chats]
    assert homes == [0, 1, 2, 0, 1, 2]
    for turn, index in enumerate(random.Random(0).choices(range(6), k=40)):
        chats[index] = chats[index] + text(300, turn + 10)
        assert traffic.send(chats[index], ends=turn % 4 > 0) == homes[index]


def test_a_conversation_stays_where_its_long_reply_is_cached():
    traffic, question, reply = Traffic(), text(40, "question"), text(600, "reply")
    home = traffic.send(question, slow=True)
    traffic.report(home, tokens={0: reply[:300]})
    traffic.report(home, tokens={0: reply[300:]}, finished={0: "stop"})
    assert traffic.send(question + reply + [1, 2, 3]) == home


def test_a_prefix_that_every_request_shares_reaches_every_replica():
    traffic = Traffic()
    chosen = [traffic.send(text(1000, "system") + text(50, seed)) for seed in range(90)]
    assert chosen[:4] == [0] * 4
    assert [chosen.count(replica) for replica in range(3)] == [30, 30, 30]


def test_a_longer_hit_is_worth_a_larger_imbalance():
    def until_it_spills(length):
        traffic, prompt = Traffic(max_num_seqs=256), text(length, 0)
        return next(count for count in itertools.count() if traffic.send(prompt))

    assert until_it_spills(100) < 8 < 30 < until_it_spills(10_000) < 60


@pytest.mark.parametrize("lacks", ["rows", "pages"])
def test_a_full_replica_loses_even_its_own_prefix(lacks):
    traffic, prompt = Traffic(max_num_seqs=1 if lacks == "rows" else 64), text(20_000, 0)
    assert traffic.send(prompt) == 0
    traffic.report(0, SchedulerStats(1, 3, 0.99 if lacks == "pages" else 0.1))
    assert traffic.send(prompt) != 0


def test_a_long_prefill_counts_as_load_until_it_ends_or_is_aborted():
    traffic = Traffic()
    assert traffic.send(text(30_000, 0), slow=True) == 0
    assert 0 not in [traffic.send(text(20, seed)) for seed in range(1, 20)]
    assert traffic.router.abort([0, 1, 999]) == [[0], [1], []]
    assert traffic.send(text(20, 99)) == 0


@pytest.mark.parametrize("cause", ["salt", "reset", "no caching", "forgotten"])
def test_a_prefix_that_cannot_hit_draws_no_request(cause, monkeypatch):
    monkeypatch.setattr(routing, "MAX_PREFIXES", 40)
    traffic, prompt = Traffic(caching=cause != "no caching"), text(500, 0)
    assert traffic.send(prompt, ends=True) == 0
    if cause == "reset":
        traffic.router.forget_prefixes()
    for seed in range(1, 7 if cause == "forgotten" else 1):
        traffic.send(text(500, seed), ends=True)
    assert traffic.send(prompt, "other" if cause == "salt" else None) == 1
