from types import SimpleNamespace

import pytest
import torch

from nibble.configs import gpus
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.errors import ConfigError
from nibble.engine.scheduler.step import CacheGroup, Limits, Step
from nibble.engine.worker.runner.buckets import Buckets
from nibble.engine.worker.startup import memory
from nibble.engine.worker.startup.memory import GIB
from nibble.kernels.specs import CacheSpec, StateSpec

FULL, WINDOWED = CacheSpec(8, 64), CacheSpec(8, 64, window=128)
PAGE_BYTES = 2 * 8 * 64 * 2 * 16


def plan(budget, specs=(FULL,), control=None, **options):
    config = EngineConfig("model", **options)
    specs = {f"layer.{index}": spec for index, spec in enumerate(specs)}
    limits = memory.choose_limits(config, 4096, on_gpu=True, specs=specs)
    sizes = memory.page_bytes(specs, torch.bfloat16, limits.page_size)
    limits, pages = memory.plan_cache(config, limits, sizes, budget, control or Control())
    return limits, {group.name: count for group, count in pages.items()}


def test_the_cache_fills_its_budget_but_takes_no_more_than_it_can_use():
    assert plan(1000 * PAGE_BYTES + 5)[1] == {"full": 1000}
    assert plan(1000 * PAGE_BYTES, max_num_seqs=2)[1] == {"full": 1000}
    assert plan(1000 * PAGE_BYTES, max_num_seqs=2, enable_prefix_caching=False)[1] == {"full": 512}
    assert plan(0, num_gpu_blocks_override=300)[1] == {"full": 300}


def test_windowed_layers_leave_most_of_the_budget_to_the_others():
    pages = plan(100_000 * PAGE_BYTES, [WINDOWED, FULL])[1]
    assert 99_998 <= sum(pages.values()) <= 100_000
    assert pages["full"] > 75_000 and pages["sliding_128"] > 256 * 9


def test_windowed_layers_give_up_pages_for_a_context_that_would_not_fit():
    def planned(num_pages, **options):
        specs = [*[WINDOWED] * 9, FULL]
        limits, pages = plan(num_pages * PAGE_BYTES, specs, max_num_batched_tokens=256, **options)
        return limits.max_model_len, pages["full"], pages["sliding_128"]

    assert planned(3000) == (4096, 1416, 176)
    assert planned(535) == (4096, 256, 31)
    assert planned(400, max_model_len=2048) == (2048, 130, 30)
    assert planned(400) == (175 * 16, 175, 25)
    with pytest.raises(ConfigError, match=f"Lower --max-model-len to {175 * 16}"):
        planned(400, max_model_len=4096)


def test_many_windowed_layers_leave_half_of_the_budget_to_long_contexts():
    def planned(context):
        specs = [*[CacheSpec(8, 64, window=1024)] * 10, FULL]
        pages = plan(110_000 * PAGE_BYTES, specs, max_model_len=context)[1]
        return pages["full"], pages["sliding_1024"]

    assert planned(4096) == (10_000, 10_000)
    assert planned(65_536) == (55_000, 5500)


def test_a_compressed_cache_takes_its_fraction_of_a_page():
    compressed = CacheSpec(8, 64, tokens_per_entry=4)
    pages = plan(1000 * PAGE_BYTES, [FULL, compressed])[1]
    assert pages == {"full": 800, "full_compressed_4": 800}


def test_a_page_grows_to_hold_one_entry_of_the_most_compressed_cache():
    limits, pages = plan(1000 * PAGE_BYTES, [CacheSpec(8, 64, tokens_per_entry=128)])
    assert (limits.page_size, pages) == (128, {"full_compressed_128": 16_000})


def test_a_named_group_has_pages_of_its_own_and_one_geometry():
    draft = CacheSpec(8, 64, group_name="draft")
    assert list(plan(1000 * PAGE_BYTES, [FULL, draft])[1].items()) == [
        ("draft", 500),
        ("full", 500),
    ]
    with pytest.raises(ValueError, match="differ in window"):
        plan(GIB, [draft, CacheSpec(8, 64, window=128, group_name="draft")])


def test_a_model_with_only_windows_keeps_a_context_longer_than_its_cache():
    limits, pages = plan(100 * PAGE_BYTES, [WINDOWED], max_num_batched_tokens=256)
    assert (limits.max_model_len, pages) == (4096, {"sliding_128": 100})


def test_a_default_context_that_does_not_fit_is_shortened_with_a_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr(memory.logger, "warning", lambda text, *args: warnings.append(text % args))
    assert plan(100 * PAGE_BYTES)[0].max_model_len == 1600
    assert "shortened to 1600" in warnings[0]


def test_a_chosen_context_that_does_not_fit_is_an_error_whose_fix_works():
    with pytest.raises(ConfigError, match="Lower --max-model-len to 1600"):
        plan(100 * PAGE_BYTES, max_model_len=1601)
    assert plan(100 * PAGE_BYTES, max_model_len=1600)[0].max_model_len == 1600


def test_no_room_at_all_is_an_error():
    with pytest.raises(ConfigError, match="holds 0 tokens"):
        plan(-GIB)


def test_a_rank_without_heads_takes_the_page_count_of_the_others():
    control = SimpleNamespace(rank=1, all_min=lambda n: min(n, 700))
    assert plan(GIB, [CacheSpec(0, 64)], control)[1] == {"full": 700}


STATE = StateSpec(0, 4, 64, 64, 128)  # as large as 64 pages


def plan_hybrid(num_states, specs=(FULL, STATE), control=None, **options):
    """The limits and the number of pages, with a budget that `num_states` would fill."""
    config, control = EngineConfig("model", **options), control or Control()
    specs = {f"layer.{index}": spec for index, spec in enumerate(specs)}
    limits = memory.choose_limits(config, 4096, on_gpu=True, specs=specs)
    sizes, slot_bytes = memory.page_bytes(specs, torch.bfloat16, 16), memory.state_slot_bytes(specs)
    budget = int(num_states * STATE.slot_bytes)
    limits = memory.plan_states(config, limits, sizes, slot_bytes, budget, control)
    left = budget - limits.num_state_slots * slot_bytes
    limits, pages = memory.plan_cache(config, limits, sizes, left, control)
    assert pages[CacheGroup()] * sizes[CacheGroup()] <= left
    return limits, pages[CacheGroup()]


def test_states_take_half_the_budget_and_fewer_sequences_run_if_that_is_too_little():
    limits, pages = plan_hybrid(200)
    assert (limits.num_state_slots, limits.max_running, pages) == (100, 75, 6400)
    assert plan_hybrid(200, enable_prefix_caching=False)[0].max_running == 100
    assert plan_hybrid(800)[0].max_running == 256


def test_states_take_no_more_than_they_can_use_but_all_that_pages_cannot():
    assert plan_hybrid(4000)[0].num_state_slots == 1024
    assert plan_hybrid(200, [STATE])[0].num_state_slots == 200
    limits, pages = plan_hybrid(200, num_gpu_blocks_override=640)
    assert (limits.num_state_slots, pages) == (190, 640)


def test_a_chosen_number_of_sequences_gets_its_states_or_a_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr(memory.logger, "warning", lambda text, *args: warnings.append(text % args))
    assert (plan_hybrid(200, max_num_seqs=130)[0].max_running, warnings) == (130, [])
    limits, _ = plan_hybrid(200, max_num_seqs=190)
    assert limits.max_model_len == 4096 and "only 147 sequences" in warnings[0]


def test_a_chosen_context_comes_before_all_states_but_one():
    limits, _ = plan_hybrid(5)
    assert (limits.num_state_slots, limits.max_model_len) == (2, 3072)
    assert plan_hybrid(5, max_model_len=4096)[0].num_state_slots == 1
    with pytest.raises(ConfigError, match="Lower --max-model-len to 4096"):
        plan_hybrid(5, max_model_len=4097)


def test_no_room_for_one_state_is_an_error():
    with pytest.raises(ConfigError, match=r"recurrent state needs 0\.00195 GiB"):
        plan_hybrid(0.9)


def test_a_rank_without_recurrent_heads_takes_the_slot_count_of_the_others():
    control = SimpleNamespace(rank=1, all_min=lambda n: min(n, 700))
    assert plan_hybrid(20, [FULL, StateSpec(0, 4, 0, 64, 128)], control)[0].num_state_slots == 700


def test_cpu_ranks_share_two_gibibytes():
    assert 0 < 4 * memory.cpu_budget(Control(size=4)) <= 2 * GIB


@pytest.mark.parametrize(
    ("free", "cards", "expected"),
    [(70, "a", 72 - 10 - 3), (70, "ab", 72 - 10 - 3), (20, "a", 20 - 3), (40, "aab", 20 - 3)],
)
def test_a_gpu_budget_keeps_to_its_share_and_to_what_is_free(monkeypatch, free, cards, expected):
    card = SimpleNamespace(uuid="a", is_integrated=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 10 * GIB)
    # All have one UUID, as the partitions of an MI300 can.
    control = SimpleNamespace(all_gather=lambda _: [f"a {'ab'.index(card)}" for card in cards])
    assert memory.gpu_budget(torch.device("cuda", 0), 0.9, 2 * GIB, control) == expected * GIB


@pytest.mark.parametrize(
    ("card", "available", "warns"), [("thor", 58, True), ("thor", 116, False), ("h100", 8, False)]
)
def test_unified_memory_that_is_still_taken_gets_advice(monkeypatch, card, available, warns):
    host, warnings = SimpleNamespace(available=available * GIB), []
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(memory.logger, "warning", lambda text, *args: warnings.append(text % args))
    memory.warn_of_taken_memory(gpus.card(card))
    assert ["65 of the 123 GiB" in text and "drop_caches" in text for text in warnings] == [
        True
    ] * warns


@pytest.mark.parametrize(("rows", "budget"), [(1, 1), (6, 50), (256, 8192), (700, 700)])
def test_every_small_step_has_a_graph_that_holds_it(rows, budget):
    buckets = Buckets(Limits(4096, rows, budget, 16), padded=True)
    small, largest = set(buckets.small()), buckets.large()[-1]
    for num_tokens in range(1, min(budget, 2100) + 1):
        for num_seqs in {1, min(rows, num_tokens)}:
            bucket = buckets.of(Step(rows=[0] * num_seqs, tokens=[0] * num_tokens))
            assert num_tokens <= bucket.num_tokens <= largest.num_tokens
            assert num_seqs <= bucket.num_seqs <= rows
            assert bucket in small or num_tokens > max(2048, num_seqs)


@pytest.mark.parametrize("rows", [None, 8, 1100])
def test_the_budget_while_decoding_fills_a_graph_exactly(rows):
    limits = memory.choose_limits(EngineConfig("model", max_num_seqs=rows), 4096, on_gpu=True)
    buckets, budget = Buckets(limits, padded=True), limits.max_tokens_while_decoding
    bucket = buckets.of(Step(rows=[0], tokens=[0] * budget))
    assert bucket in buckets.small() and bucket.num_tokens - budget < 16


@pytest.mark.parametrize(("available", "expected"), [(100, 100 - 8 - 3), (118, 108 - 10 - 3)])
def test_on_unified_memory_the_file_cache_counts_as_free(monkeypatch, available, expected):
    card = SimpleNamespace(uuid="a", is_integrated=True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (GIB, 120 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 10 * GIB)
    host = SimpleNamespace(available=available * GIB)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: host)
    assert memory.gpu_budget(torch.device("cuda"), 0.9, 2 * GIB, Control()) == expected * GIB


@pytest.mark.parametrize(
    ("pages", "room", "options", "spared"),
    [
        (100, 1000, {}, True),
        (101, 1000, {}, False),  # more than a tenth
        (10, 266, {}, True),
        (11, 266, {}, False),  # The context takes 256 pages.
        (500, 1000, {"kv_cache_memory_bytes": 500 * PAGE_BYTES}, True),
        (501, 1000, {"kv_cache_memory_bytes": 500 * PAGE_BYTES}, False),
        (500, 1000, {"num_gpu_blocks_override": 500}, True),
        (501, 1000, {"num_gpu_blocks_override": 500}, False),
    ],
)
def test_memory_is_spared_for_speed_only_if_the_cache_still_serves(pages, room, options, spared):
    config = EngineConfig("model", **options)
    caches = config, memory.choose_limits(config, 4096, on_gpu=True), {"a": FULL}, torch.bfloat16
    assert memory.can_spare(pages * PAGE_BYTES, room * PAGE_BYTES, *caches) == spared


@pytest.mark.parametrize(("num_slots", "spared"), [(100, False), (2000, True)])
def test_memory_is_not_spared_for_speed_if_fewer_sequences_would_run(num_slots, spared):
    config, state = EngineConfig("model"), StateSpec(0, 1, 32, 128, 128)
    limits, specs = memory.choose_limits(config, 4096, on_gpu=True), {"a": FULL, "b": state}
    sizes = 8 * state.slot_bytes, num_slots * state.slot_bytes
    assert memory.can_spare(*sizes, config, limits, specs, torch.bfloat16) == spared
