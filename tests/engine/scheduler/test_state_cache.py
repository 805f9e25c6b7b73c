"""Where state checkpoints are saved and found. test_scheduler.py checks them under any traffic."""

import random

import pytest

from tests.engine.scheduler.harness import BAD, MATCHER, VOCAB, Harness

both_loops = pytest.mark.parametrize("overlap", [False, True])


def hybrid(slots=64, rows=8, budget=256, pages=1000, **options):
    return Harness({None: pages}, rows, budget, 16, slots=slots, context=4096, **options)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def ask(harness, prompt, max_tokens=1, overlap=True, **options):
    """The tokens found in the cache."""
    request_id = len(harness.cached)
    harness.add(request_id, prompt, max_tokens, **options)
    harness.drain(overlap)
    return harness.cached[request_id]


@pytest.mark.parametrize(("length", "cached"), [(16, 0), (17, 16), (39, 16), (40, 32), (300, 288)])
def test_the_same_prompt_again_starts_near_its_end(length, cached):
    harness = hybrid()
    assert [ask(harness, text(length), 40) for _ in range(3)] == [0, cached, cached]


@both_loops
@pytest.mark.parametrize("reply", [27, 28, 29, 30, 44])
def test_a_new_turn_starts_at_the_last_page_of_the_reply(overlap, reply):
    harness = hybrid()
    ask(harness, text(100), reply, overlap)
    assert ask(harness, text(100) + harness.tokens[0] + text(9)) == (99 + reply) // 16 * 16


@both_loops
def test_a_stop_token_that_is_not_sent_again_does_not_cost_the_reply(overlap, monkeypatch):
    harness = hybrid()
    sampled = iter([1] * 27 + [2, 2])
    monkeypatch.setattr("tests.engine.scheduler.harness.next_token", lambda _: next(sampled))
    ask(harness, text(100), 50, overlap, stop_token_ids=[2])  # the stop token ends a page
    monkeypatch.undo()
    assert ask(harness, text(100) + [1] * 27 + [3] * 9) == 112


@pytest.mark.parametrize("length", range(96, 112))
def test_a_turn_whose_template_rewrote_the_reply_and_its_opening_still_hits(length):
    harness = hybrid()
    ask(harness, text(length), 70)
    assert ask(harness, text(length)[:-8] + [7] * 50) > length - 24


def test_a_shared_system_prompt_is_checkpointed_where_the_second_request_diverges_from_it():
    harness = hybrid()
    assert [ask(harness, text(200) + [5 + i] * 60) for i in range(4)] == [0, 0, 192, 192]


@pytest.mark.parametrize("system", [100, 700])
def test_a_burst_computes_its_system_prompt_at_most_twice(system):
    harness = hybrid(budget=250)
    for i in range(20):
        harness.add(i, text(system) + [5 + i] * 30, 3)
    harness.drain()
    assert [harness.cached[i] for i in range(2, 20)] == [system // 16 * 16] * 18


def test_samples_share_a_prefill_without_holding_up_other_prompts():
    harness = hybrid(rows=32, budget=1024)
    for i in range(32):
        harness.add(i, text(90, i // 4))
    harness.drain()
    assert [harness.cached[i] for i in range(32)] == [0, 80, 80, 80] * 8
    assert harness.num_steps == 2


def test_a_long_prompt_leaves_a_few_checkpoints_and_takes_one_more_step():
    harness = hybrid(budget=128)
    ask(harness, text(2000))
    assert harness.num_steps == 16 + 1
    assert len(harness.scheduler.cache.states.pool.by_hash) <= 8
    assert ask(harness, text(2000)[:1500] + [7] * 20) >= 1500 * 3 // 4


def test_a_long_reply_takes_no_extra_step_and_leaves_one_checkpoint():
    harness = hybrid()
    ask(harness, text(10), 600)
    assert (harness.num_steps, len(harness.scheduler.cache.states.pool.by_hash)) == (600, 1)


def test_without_prefix_caching_no_prompt_is_split_and_nothing_is_saved():
    harness = hybrid(caching=False)
    assert [ask(harness, text(200)) for _ in range(2)] == [0, 0]
    assert harness.num_steps == 2


def test_the_least_recently_used_checkpoint_is_evicted_first():
    harness = hybrid(slots=4)
    cached = [ask(harness, text(28, seed)) for seed in (1, 2, 3, 1, 4, 1, 3, 2)]
    assert cached == [0, 0, 0, 16, 0, 16, 16, 0]


def test_checkpoints_give_way_to_running_sequences():
    harness = hybrid(slots=8)
    for seed in range(9):
        ask(harness, text(28, seed))
    for i in range(10, 18):
        harness.add(i, text(12, i), 30)
    assert len(harness.step().rows) == 8
    harness.drain()
    assert harness.scheduler.stats.num_preemptions == 0


def test_more_sequences_than_spare_state_slots_do_not_evict_the_checkpoints():
    harness = hybrid(slots=24, rows=16)
    ask(harness, text(60))
    for i in range(1, 17):
        harness.add(i, text(5, i) + [5 + i] * (i // 2), 70)
    harness.drain()
    assert ask(harness, text(60)) == 48


def test_a_checkpoint_is_of_no_use_without_the_pages_before_it():
    harness = hybrid(pages=8)
    assert [ask(harness, text(125, seed)) for seed in (1, 2, 1)] == [0, 0, 0]


def test_salts_and_a_reset_keep_states_apart():
    harness = hybrid()
    assert [ask(harness, text(60), salt=salt) for salt in ("a", "b", "a")] == [0, 0, 48]
    harness.scheduler.cache.reset_prefix_cache()
    assert ask(harness, text(60), salt="a") == 0


def test_states_of_a_request_whose_logits_were_not_finite_are_not_kept():
    harness = hybrid()
    ask(harness, [*text(60), BAD], 5)
    assert harness.ends == {0: "error"}
    assert not harness.scheduler.cache.states.pool.by_hash


def test_sequences_that_wait_for_a_checkpoint_go_on_when_its_producer_is_aborted():
    harness = hybrid()
    for i in range(3):
        harness.add(i, text(600))
    harness.step()
    harness.scheduler.abort(0)
    harness.drain()
    assert harness.cached == {0: 0, 1: 256, 2: 592}


@pytest.mark.parametrize("caching", [False, True])
def test_a_late_mask_costs_one_token_where_a_slot_is_spare(caching):
    harness = hybrid(caching=caching)
    harness.add(0, text(5), 40, matcher=MATCHER)
    harness.step()
    harness.is_late = iter([True, True, False] * 40).__next__
    assert {len(harness.step().tokens) for _ in range(100)} == {1}
    assert harness.scheduler.stats.num_preemptions == 0
