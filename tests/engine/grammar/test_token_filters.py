"""bad_words and the thinking budget, on an engine that launches a step before it reads the last."""

import pytest

from nibble.engine.ipc.protocol import (
    Grammar,
    GrammarVocabulary,
    Request,
    Sampling,
    ThinkingBudget,
)
from tests.engine.worker.test_loop import exact_logprobs, prompt, run, start, tiny_model
from tests.support import ON_GPU

CLOSE = list(b"</t>")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory, "llama", num_hidden_layers=1)


@pytest.fixture(scope="module")
def engine(model):
    return with_vocabulary(start(model))


def with_vocabulary(engine):
    tokens = [bytes([byte]) for byte in range(256)] + [b"<a>", b"<b>", b"<c>"]
    engine.handle(GrammarVocabulary(tokens, [256, 257, 258]))
    return engine


def generate(engine, count, **sampling):
    return run(engine, [Request(0, prompt(5), Sampling(count, **sampling))])[0]


def test_a_bad_word_gives_way_to_the_next_likeliest_token_only_where_it_would_end(engine, model):
    free = generate(engine, 12).tokens
    after_prompt = [prompt(5)[-1], free[0]]  # only the output counts
    words = [free[1:4], free[:1] * 2, [free[8]], after_prompt]
    tokens = generate(engine, 40, bad_words_token_ids=words).tokens
    assert tokens[0] == free[0] and tokens[:4] != free[:4]
    logprobs = exact_logprobs(model, prompt(5) + tokens[:-1])[-40:].clone()
    for at, row in enumerate(logprobs):
        ending_here = [word for word in words if tokens[:at][at + 1 - len(word) :] == word[:-1]]
        row[[word[-1] for word in ending_here]] = -1e9
    assert (logprobs.max(1).values - logprobs[range(40), tokens]).max() < 0.1


def test_bad_words_narrow_a_grammar(engine):
    pytest.importorskip("llguidance")
    grammar = Grammar("start: /[ab]{9}/")
    words = [list(b"aa"), list(b"bb")]
    text = bytes(generate(engine, 20, grammar=grammar, bad_words_token_ids=words).tokens)
    assert text in (b"ababababa", b"babababab")
    stuck = generate(engine, 20, grammar=grammar, bad_words_token_ids=[[97], [98]])
    assert "bad_words" in stuck.error


LETTERS = dict.fromkeys(range(97, 123), 100.0)


@pytest.mark.parametrize("num_tokens", [0, 3, 30])
def test_the_reasoning_is_closed_when_its_budget_is_spent(engine, num_tokens):
    free = generate(engine, 40, logit_bias=LETTERS).tokens
    budget = ThinkingBudget(num_tokens, "", "</t>", CLOSE, reopening_ids=list(range(97, 122)))
    tokens = generate(engine, 40, logit_bias=LETTERS, thinking_budget=budget).tokens
    assert tokens[: num_tokens + 5] == [*free[:num_tokens], *CLOSE, 122]
    assert set(tokens[num_tokens + 5 :]) <= LETTERS.keys()


def test_only_reasoning_that_is_open_counts(engine):
    free = generate(engine, 20, logit_bias=LETTERS).tokens
    text = bytes(free).decode()

    def budgeted(start, end):
        budget = ThinkingBudget(6, start, end, CLOSE)
        return generate(engine, 20, logit_bias=LETTERS, thinking_budget=budget).tokens

    assert budgeted(text[:2], "</t>")[:12] == free[:8] + CLOSE
    assert budgeted("<t>", "</t>") == free  # it never starts
    assert budgeted("", text[2:5]) == free  # the model ends it in time


def test_the_budget_waits_for_the_end_of_a_character_under_a_grammar(engine):
    pytest.importorskip("llguidance")
    grammar = Grammar('start: /é+/ "</t>" "ok"')
    budget = ThinkingBudget(3, "", "</t>", CLOSE)
    seen = generate(engine, 20, grammar=grammar, logit_bias={195: 100.0}, thinking_budget=budget)
    assert (bytes(seen.tokens).decode(), seen.end) == ("éé</t>ok", "stop")


def test_steps_far_from_the_budget_need_no_masks(engine, monkeypatch):
    masks, sample = [], engine.runner.sample
    monkeypatch.setattr(engine.runner, "sample", lambda s, m: masks.append(m) or sample(s, m))
    generate(engine, 100, logit_bias=LETTERS, thinking_budget=ThinkingBudget(85, "", "</t>", CLOSE))
    assert not any(masks[:15]) and all(masks[25:89]) and not any(masks[95:])


@pytest.mark.skipif(ON_GPU, reason="in 16 bits, the batch changes the logits by a little")
def test_drafts_run_freely_up_to_a_budget_or_a_grammar_and_never_past_them(engine, model):
    pytest.importorskip("llguidance")
    ngram = {"method": "ngram", "num_speculative_tokens": 5, "adaptive": False}
    drafting = with_vocabulary(start(model, speculative_config=ngram))
    budget = ThinkingBudget(85, "", "</t>", CLOSE)
    for options in (
        {"thinking_budget": budget},
        {"grammar": Grammar('start: "ok"', CLOSE), "thinking_budget": budget},
    ):
        before = drafting.scheduler.stats.num_accepted_per_position[-1]
        plain, drafted = (
            generate(each, 99, logit_bias={97: 100.0}, **options) for each in (engine, drafting)
        )
        assert (drafted.tokens, drafted.end) == (plain.tokens, plain.end)
        assert set(plain.tokens) != {97}
        assert drafting.scheduler.stats.num_accepted_per_position[-1] > before
    ends_inside_the_drafts = Grammar('start: "ok"', [97] * 3)
    seen = generate(drafting, 9, logit_bias={97: 100.0}, grammar=ends_inside_the_drafts)
    assert bytes(seen.tokens) == b"aaaok"
