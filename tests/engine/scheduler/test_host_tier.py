"""The host tier and KV events, against a runner that checks every read and a slow copier."""

import hashlib
import random
from array import array
from collections import deque

import msgpack
import pytest

from nibble.engine.scheduler import host_tier
from nibble.engine.scheduler.pipeline import PipelineScheduler
from tests.engine.scheduler.harness import BAD, Harness
from tests.engine.scheduler.test_scheduler import check_random_traffic
from tests.engine.scheduler.test_state_cache import ask, text


class Router:
    """Rebuilds each tier's hashes from the events' tokens, and checks them after each step."""

    def __init__(self, harness):
        self.log, self.held, self.hashes = harness.scheduler.start_event_log(), {}, {}
        harness.after_schedule = self.read
        self.events = []

    def read(self):
        for event in msgpack.unpackb(msgpack.packb(self.log.take())):
            self.events.append(event)
            if event["type"] == "AllBlocksCleared":
                self.held = {"GPU": set(), "CPU": set()}
            elif event["type"] == "BlockRemoved":
                for short in event["block_hashes"]:
                    self.held[event["medium"]].remove(self.hashes[short])
            else:
                self.store(event)
        for medium, pool in self.log._pools.items():
            assert self.held[medium] == pool.by_hash.keys()
        assert self.log._pages.keys() == self.held["GPU"] | self.held["CPU"]

    def store(self, event):
        size, (salt,) = event["block_size"], event["extra_keys"][0] or [None]
        parent = hashlib.sha256(ascii(salt).encode()).digest()
        if event["parent_block_hash"] is not None:
            parent = self.hashes.get(event["parent_block_hash"])
        assert len(event["token_ids"]) == size * len(event["block_hashes"])
        for index, short in enumerate(event["block_hashes"]):
            tokens = array("i", event["token_ids"][index * size : (index + 1) * size])
            if parent is None:  # Its parent left the cache in a reset or within one step.
                (parent,) = [h for h in self.log._pages if int.from_bytes(h[-8:]) == short]
            else:
                parent = hashlib.sha256(parent + tokens.tobytes()).digest()
            assert int.from_bytes(parent[-8:]) == short
            assert parent not in self.held[event["medium"]]
            self.hashes[short] = parent
            self.held[event["medium"]].add(parent)


class Pipeline(Harness):
    """Three stages, so results are read three steps late."""

    scheduler_class = PipelineScheduler

    def __init__(self, *args, **options):
        super().__init__(*args, **options | {"drafts": 0})
        self.scheduler.set_stages(3)
        self.in_flight = deque()

    def step(self, overlap=True):
        plan = self.schedule()
        if plan:
            self.in_flight.append((plan, self.runner.run(plan.step)))
        if len(self.in_flight) > (2 if plan else 0):
            self.scheduler.update(*self.in_flight.popleft())
        self.read_outputs()


@pytest.mark.parametrize(
    "seeds", [range(15), pytest.param(range(15, 150), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_under_any_traffic_with_copies_in_flight_every_request_ends_right(seeds, monkeypatch):
    loaded = preempted = 0
    for seed in seeds:
        rng = random.Random(f"host {seed}")
        monkeypatch.setattr(host_tier, "MAX_TRANSFER_BYTES", rng.choice([1, 5, 1000]))
        monkeypatch.setattr(host_tier, "MAX_BYTES_IN_FLIGHT", rng.choice([1, 10, 2000]))

        def build(pages, *args, rng=rng, **options):
            pages = {window: min(n, 100 // options["page_size"]) for window, n in pages.items()}
            sizes = [rng.choice([1, 6, 30, 400, 400]) for _ in range(len(pages) + 1)]
            options |= {"caching": True, "host": sizes[: len(pages) + bool(options["slots"])]}
            harness = rng.choice([Harness] * 3 + [Pipeline])(pages, *args, **options)
            harness.copier.speed = rng.choice([2, 8, 1000])
            Router(harness)
            return harness

        try:
            stats = check_random_traffic(seed, monkeypatch, build).scheduler.stats
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        loaded += stats.host_hits > 0
        preempted += stats.host_hits > 0 and stats.num_preemptions > 0
    assert loaded > len(seeds) / 3 and preempted > len(seeds) / 10


def tiered(pages=None, host=(100,), **options):
    return Harness(pages or {None: 12}, host=list(host), context=4096, **options)


def converse(harness, seeds, length=41, **options):
    return [ask(harness, text(length, seed), **options) for seed in seeds]


def test_a_prefix_that_the_device_dropped_comes_back_and_counts_as_the_hosts_hit():
    harness = tiered()
    assert converse(harness, [1, 2, 3, 1, 1]) == [0, 0, 0, 40, 40]
    stats = harness.scheduler.stats
    assert (stats.prefix_cache_queries, stats.prefix_cache_hits) == (5 * 41, 40)
    assert (stats.host_queries, stats.host_hits) == (4 * 41 + 1, 40)


def test_nothing_is_copied_until_the_devices_cache_is_filling_up():
    harness = tiered({None: 100})
    converse(harness, range(7))
    assert harness.scheduler.stats.host_stored_bytes == 0


def test_a_host_tier_smaller_than_the_devices_cache_still_adds_to_it():
    rounds = [*range(12), *range(12)]  # 120 pages
    assert converse(tiered({None: 100}, [40]), rounds)[12:] == [40] * 12
    assert converse(Harness({None: 100}), rounds)[12:] == [0] * 12


def test_salts_and_a_reset_hold_on_the_host_too():
    harness = tiered()
    assert [ask(harness, text(41), salt=salt) for salt in "abca"] == [0, 0, 0, 40]
    harness.scheduler.reset_prefix_cache()
    assert ask(harness, text(41), salt="b") == 0


def evicted_prompt(**options):
    """Return a harness whose copier stands still, and a prompt that only the host has."""
    harness = tiered({None: 30}, **options)
    converse(harness, range(6))
    harness.copier.speed = 0
    return harness, text(41, 0)


@pytest.mark.parametrize("drafts", [0, 2])
def test_others_run_and_speculate_while_a_prefix_loads_once_for_all_that_need_it(drafts):
    harness, prompt = evicted_prompt(drafts=drafts)
    for request_id in (10, 11):
        harness.add(request_id, prompt)
    harness.add(12, [1], max_tokens=14)
    steps = [harness.step() for _ in range(4)]
    assert [len(step.rows) for step in steps] == [1] * 4 and steps[-1].num_drafts == drafts
    assert 12 in harness.cached and 10 not in harness.cached
    harness.copier.speed = 1000
    harness.drain()
    assert (harness.cached[10], harness.cached[11]) == (40, 40)
    assert harness.scheduler.stats.host_loaded_bytes == 10


def test_a_load_starts_while_a_long_prompt_takes_the_whole_budget():
    harness, prompt = evicted_prompt(budget=8)
    harness.add(10, [2] * 60)
    harness.add(11, prompt)
    assert harness.step().query_lens == [8]
    assert harness.scheduler.stats.host_loaded_bytes == 10


def test_later_requests_leave_a_loading_one_the_room_for_the_rest_of_its_prompt():
    harness, prompt = evicted_prompt()
    harness.add(10, prompt + [3] * 60)
    harness.add(11, [2] * 30)
    assert harness.step() is None
    harness.copier.speed = 1000
    harness.drain()
    assert list(harness.ends)[-2:] == [10, 11]


def test_a_load_that_a_reset_overtakes_is_not_used_and_an_abort_leaks_nothing():
    harness, prompt = evicted_prompt()
    harness.add(10, prompt)
    harness.add(11, text(41, 1))
    harness.step()
    assert harness.held() == [22, 20]
    harness.scheduler.abort(11)
    harness.scheduler.reset_prefix_cache()
    harness.copier.speed = 1000
    harness.drain()
    assert harness.cached[10] == 0


def test_a_preempted_sequence_is_loaded_instead_of_computed_again():
    def computed_tokens(harness):
        for request_id in range(2):
            harness.add(request_id, text(20, request_id), max_tokens=28)
        total = sum(len(step.tokens) for _ in range(150) if (step := harness.step()))
        assert len(harness.ends) == 2 and harness.scheduler.stats.num_preemptions
        return total

    assert (
        computed_tokens(tiered()) < 2 * 47 + 4 < 2 * 47 + 20 < computed_tokens(Harness({None: 12}))
    )


def test_of_a_sliding_window_the_host_keeps_only_what_a_hit_is_likely_to_need():
    harness = tiered({None: 120, 8: 30}, [1000, 40])
    converse(harness, range(4), length=400, max_tokens=30)
    next_turn, rewritten = text(400, 0) + harness.tokens[0] + [7], text(400, 1)[:-8] + [7] * 9
    assert [ask(harness, next_turn), ask(harness, rewritten)] == [428, 392]


def test_a_state_checkpoint_comes_back_with_its_pages_and_rolling_ones_are_not_copied():
    harness = tiered({None: 40}, [400, 20], slots=4)
    converse(harness, range(4), length=30, max_tokens=100)
    assert len(harness.scheduler.host_tier.pools[1].by_hash) <= 2 * 4
    assert ask(harness, text(30, 0) + harness.tokens[0] + [7]) == 128


def test_a_checkpoint_that_its_reader_must_overwrite_is_stored_first():
    harness = tiered({None: 100}, [100, 20], slots=3)
    ask(harness, text(30))
    harness.copier.speed = 0
    for request_id in (1, 2):
        harness.add(request_id, [request_id], max_tokens=20)
    harness.step()
    harness.add(3, text(30)[:21] + [7] * 2)
    step = harness.step()
    assert step.read_state_slots[-1] == step.write_state_slots[-1]
    harness.copier.speed = 1000
    harness.drain()
    assert harness.cached[3] == ask(harness, text(30)[:21] + [8] * 2) == 20


def test_a_request_whose_logits_were_not_finite_leaves_nothing_on_the_host():
    harness = tiered()
    converse(harness, [1, 2, 3])
    ask(harness, [*text(41, 1), BAD])
    assert converse(harness, [1]) == [0]


def test_events_describe_runs_of_pages_with_their_parent_and_salt():
    harness = tiered({3: 20, None: 12}, [20, 100])
    router = Router(harness)
    ask(harness, text(9), salt=(salt := "dynamo-cache-salt:s"))
    ask(harness, text(13), salt=salt)
    cleared, first, second = router.events
    assert cleared == {"type": "AllBlocksCleared"}
    assert (first["token_ids"], first["extra_keys"]) == (text(8), [[salt], None])
    assert (first["parent_block_hash"], first["kv_cache_spec_kind"]) == (None, "full_attention")
    assert (second["parent_block_hash"], second["cache_salt"]) == (first["block_hashes"][-1], "s")
    converse(harness, [1, 2])
    moves = [
        (e["type"], e["medium"])
        for e in router.events[2:]
        if second["block_hashes"][0] in e["block_hashes"]
    ]
    assert moves == [("BlockStored", "GPU"), ("BlockStored", "CPU"), ("BlockRemoved", "GPU")]
