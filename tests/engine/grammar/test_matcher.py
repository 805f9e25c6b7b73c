"""Grammars in their own processes, with llguidance itself."""

import json
import os
import random
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from benchmarks.lib.live_server import until
from nibble.engine import StructuredOutputsParams
from nibble.engine.errors import NibbleError, RequestError
from nibble.engine.grammar import pool
from nibble.engine.grammar.compile import structured_grammar
from nibble.engine.ipc.protocol import Grammar, GrammarVocabulary, Request, Sampling

pytest.importorskip("llguidance")

# Bytes, longer tokens, special ones, and ids that the tokenizer lacks, up to a whole mask word.
AB, ABC, END, CALL, THOUGHT = range(256, 261)
TOKENS = [bytes([byte]) for byte in range(256)] + [b"ab", b"abc", b"<end>", b"<call>", b"</think>"]
SIZE = 288
A, B, C = b"abc"
# Matching this takes time that grows with the cube of the output, and it compiles at once.
AMBIGUOUS = 'start: s\ns: s s | "a" | "b"'


class Grammars(pool.GrammarPool):
    def __init__(self, size=SIZE, max_running=64):
        super().__init__(max_running)
        tokens = TOKENS + [b""] * (size - len(TOKENS))
        self.set_vocabulary(GrammarVocabulary(tokens, [END, CALL, THOUGHT]))
        self.opened = []

    def open(self, source, after=(), stops=(END,)):
        grammar = Grammar(source, list(after)) if isinstance(source, str) else source
        sampling = Sampling(9, stop_token_ids=list(stops), grammar=grammar)
        self.opened.append(self.matcher(Request(len(self.opened), [1], sampling)))
        return self.opened[-1]

    def advance(self, matcher, *tokens):
        until(lambda: self.poll(0.01) or matcher.ready)
        for token in tokens:
            matcher.accept(token)
        until(lambda: self.poll(0.01) or matcher.ready)
        matcher.check()
        return matcher

    def allowed(self, matcher, *tokens):
        mask = np.empty(SIZE // 32, np.int32)
        self.advance(matcher, *tokens).fill_mask(mask)
        return set(np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist())

    def processes(self):
        return psutil.Process(self._server.process.pid).children()


@pytest.fixture(scope="module")
def shared():
    return Grammars()


@pytest.fixture
def grammars(shared):
    """A pool with no grammar in it, whose fork server may already run."""
    yield shared
    for matcher in shared.opened:
        matcher.close()
    for entry in list(shared._cached):
        shared._remove(entry)
    shared._refused.clear()
    until(lambda: not shared.processes())


def wanted(**constraint):
    return structured_grammar(StructuredOutputsParams(**constraint))


def endless(number=0):
    """A grammar that takes minutes to compile."""
    factors = [{"multipleOf": prime} for prime in (9973, 9967)]
    return wanted(json={"type": "integer", "title": str(number), "allOf": factors})


@pytest.mark.parametrize("size", [SIZE, SIZE - 1, len(TOKENS)])
def test_every_spelling_is_allowed_and_stop_tokens_only_at_an_end(size):
    grammars = Grammars(size)
    one = grammars.open('start: "ab" "c"?', stops=[END, 10])
    assert grammars.allowed(one) == {A, AB, ABC}
    assert grammars.allowed(one, A) == {B}
    assert grammars.allowed(one, B) == {C, END, 10} and not one.finished
    assert grammars.advance(one, C).finished


def test_text_matches_no_special_or_unknown_token(grammars):
    assert grammars.allowed(grammars.open(r"start: /(?s:.+)/")) - set(range(256)) == {AB, ABC}
    assert grammars.allowed(grammars.open('start: "<call>"')) == {ord("<")}


def test_a_grammar_may_name_special_tokens_even_those_that_stop(grammars):
    one = grammars.open(f'start: <[{CALL}]> "c" <[{END}]> "c"')
    assert grammars.allowed(one) == {CALL}
    assert grammars.allowed(one, CALL, C) == {END}


def test_a_stop_token_that_is_text_cannot_cut_the_output_short(grammars):
    assert grammars.allowed(grammars.open('start: "abc"', stops=[AB])) == {A, ABC}
    with pytest.raises(RequestError, match="needs a stop token"):
        grammars.allowed(grammars.open('start: "cc"', stops=[C]))


def test_the_grammar_starts_after_the_tokens_that_end_the_reasoning(grammars):
    one = grammars.open('start: "c"+', after=[THOUGHT, THOUGHT, A])
    assert len(grammars.allowed(one, THOUGHT, A, THOUGHT, THOUGHT, THOUGHT)) == SIZE
    assert grammars.allowed(one, A) == {C}
    assert grammars.allowed(one, C) == {C, END}


@pytest.mark.parametrize(
    "source",
    [
        *("start: /(/", "start: missing", 'start: %json {"type": 1}', "", "start: <[9999]>"),
        wanted(grammar="root ::= (").source,
    ],
)
def test_an_invalid_grammar_is_refused_in_one_line(grammars, source):
    with pytest.raises(RequestError, match=r"^tools cannot be enforced: .+\Z"):
        grammars.advance(grammars.open(Grammar(source, param="tools")))


def test_a_grammar_is_compiled_once_for_all_its_sequences_and_for_later_requests(grammars):
    first, *others = [grammars.open('start: "a" "b" | "c" "a"') for _ in range(128)]
    assert grammars.allowed(first, A) == {B} and grammars.allowed(others[0], C) == {A}
    (process,) = grammars.processes()
    for matcher in [first, *others]:
        matcher.close()
    later = grammars.open('start: "a" "b" | "c" "a"')
    assert later.ready and grammars.allowed(later, C) == {A}
    assert grammars.processes() == [process]


def test_a_compilation_is_stopped_when_its_last_request_leaves(grammars):
    one, other = grammars.open(endless()), grammars.open(endless())
    (process,) = until(lambda: grammars.poll() or grammars.processes())
    one.close()
    assert grammars.allowed(grammars.open('start: "c"')) == {C}
    assert process.is_running() and not other.ready
    other.close()
    until(lambda: not process.is_running(), seconds=pool.DEADLINE_SECONDS / 2)


def test_a_compilation_past_the_deadline_is_refused(grammars, monkeypatch):
    monkeypatch.setattr(pool, "DEADLINE_SECONDS", 0.1)
    for matcher in [grammars.open(endless()) for _ in range(4)]:
        with pytest.raises(RequestError, match=r"too complex, and took over 0\.1 s"):
            grammars.advance(matcher)
    assert grammars.open(endless()).ready  # the refusal is remembered


def test_slow_compilations_neither_block_a_quick_one_nor_all_run_at_once(grammars, monkeypatch):
    monkeypatch.setattr(pool, "_LEVELS", ((0.3, 2), (pool.inf, 1)))
    slow = [grammars.open(endless(number)) for number in range(4)]
    assert grammars.allowed(grammars.open('start: "c"')) == {C}
    until(lambda: grammars.poll() or len(grammars.processes()) == 2)
    assert not any(matcher.ready for matcher in slow)


def test_slow_masks_block_no_other_grammar_and_stop_with_their_request(grammars):
    slow = [grammars.advance(grammars.open(f"{AMBIGUOUS} // {n}")) for n in range(8)]
    for matcher in slow:
        for _ in range(20_000):
            matcher.accept(A)
    assert grammars.allowed(grammars.open('start: "a" "c"'), A) == {C}
    assert not any(matcher.ready for matcher in slow)
    for matcher in slow:
        matcher.close()
    until(lambda: len(grammars.processes()) == 1, seconds=pool.DEADLINE_SECONDS / 2)


def test_a_mask_past_the_deadline_fails_its_sequence_and_no_other(grammars, monkeypatch):
    monkeypatch.setattr(pool, "DEADLINE_SECONDS", 0.1)
    source = AMBIGUOUS.replace("start: s", 'start: s | "c" "c" "b" "a"')
    slow, behind, idle = [grammars.advance(grammars.open(source)) for _ in range(3)]
    grammars.advance(behind, C), grammars.advance(idle, C, C)
    for _ in range(20_000):
        slow.accept(A)
    assert grammars.allowed(behind, C) == {B}
    with pytest.raises(RequestError, match="too complex"):
        grammars.advance(slow)
    assert grammars.allowed(idle, B) == {A}


def test_a_killed_process_is_replaced_and_a_killed_compilation_is_not_the_callers_fault(grammars):
    one = grammars.advance(grammars.open('start: "c" "b" "a"'), C)
    compiling = grammars.open(endless())
    until(lambda: grammars.poll() or len(grammars.processes()) == 2)
    for process in grammars.processes():
        process.kill()
    with pytest.raises(NibbleError, match="grammar failed") as failure:
        grammars.advance(compiling)
    assert not isinstance(failure.value, RequestError)
    assert grammars.allowed(one, B) == {A}
    os.kill(grammars._server.process.pid, signal.SIGKILL)
    grammars._server.process.wait()
    assert grammars.allowed(grammars.open('start: "c"')) == {C}


def test_a_chain_of_references_too_long_for_an_ordinary_stack_is_followed(grammars):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(20_000)}
    schema = {"$ref": "#/$defs/d0", "$defs": links | {"d20000": {"type": "no such type"}}}
    with pytest.raises(RequestError, match="no such type"):
        grammars.advance(grammars.open(wanted(json=schema)))


@pytest.mark.slow
def test_a_stack_overflow_fails_its_request_alone(grammars):
    other = grammars.open('start: "a" "c"')
    with pytest.raises(RequestError, match="too deep"):
        grammars.advance(grammars.open(f'start: {"(" * 10**6}"a"{")" * 10**6}'))
    assert grammars.allowed(other, A) == {C}


def test_processes_are_limited_in_number_and_in_memory(monkeypatch):
    monkeypatch.setattr(pool, "MAX_CACHED", 1)
    grammars = Grammars(max_running=1)
    first, second, third = [grammars.open(f'start: "a" "{letter}"') for letter in "abc"]
    grammars.advance(first), grammars.advance(second)
    assert len(grammars.processes()) == 2 and not third.ready
    first.close()
    assert grammars.allowed(third, A) == {C}
    second.close()
    monkeypatch.setattr(pool, "MAX_MEMORY_BYTES", 2 * grammars._memory_bytes)
    with pytest.raises(RequestError, match="most memory"):
        grammars.advance(grammars.open(wanted(choice=[f"{n}{n}" for n in range(30_000)])))
    third.check()


def names(count):
    rng = random.Random(0)
    return [f"{rng.getrandbits(40):x}_{number}" for number in range(count)]


@pytest.mark.parametrize("field", ["choice", "json"])
def test_ten_thousand_choices_work(grammars, field):
    choices = names(10_000)
    one = grammars.open(wanted(**{field: choices if field == "choice" else {"enum": choices}}))
    text = choices[-1] if field == "choice" else json.dumps(choices[-1])
    for token in text.encode():
        assert token in grammars.allowed(one)
        one.accept(token)
    assert grammars.advance(one).finished


@pytest.mark.parametrize("required", [False, True])
def test_two_thousand_properties_work(grammars, required):
    keys = names(2000)
    schema = {"type": "object", "properties": {key: {"type": "integer"} for key in keys}}
    one = grammars.open(wanted(json=schema | {"required": keys if required else []}))
    text = json.dumps(dict.fromkeys(keys if required else keys[::999], 1)).encode()
    for token in text[:60]:
        assert token in grammars.allowed(one)
        one.accept(token)
    assert grammars.advance(one, *text[60:]).finished


def test_the_engines_process_imports_no_llguidance_and_a_grammars_no_numpy():
    for module, absent in [("pool", "llguidance"), ("fork_server", "numpy")]:
        script = f"import sys, nibble.engine.grammar.{module}; print({absent!r} in sys.modules)"
        assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False"]
