import json
import subprocess
import sys

import numpy as np
import pytest

from nibble.engine.errors import RequestError
from nibble.engine.grammar.matcher import GrammarCompiler, check
from nibble.engine.ipc.protocol import Grammar, GrammarVocabulary, Request, Sampling

pytest.importorskip("llguidance")

# Bytes, longer tokens, special ones, and ids that the tokenizer lacks, up to a whole mask word.
AB, ABC, END, CALL, THOUGHT = range(256, 261)
TOKENS = [bytes([byte]) for byte in range(256)] + [b"ab", b"abc", b"<end>", b"<call>", b"</think>"]
SIZE = 288
A, B, C = b"abc"


def matcher(source, after=(), stops=(END,), size=SIZE):
    grammars = GrammarCompiler()
    grammars.vocabulary = GrammarVocabulary(
        TOKENS + [b""] * (size - len(TOKENS)), [END, CALL, THOUGHT]
    )
    grammar = Grammar(source, list(after))
    return grammars(Request(0, [1], Sampling(9, stop_token_ids=list(stops), grammar=grammar)))


def allowed(matcher, *tokens):
    for token in tokens:
        assert not matcher.accept(token)
    mask = np.empty(SIZE // 32, np.int32)
    matcher.fill_mask(mask)
    return set(np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist())


@pytest.mark.parametrize("size", [SIZE, SIZE - 1, len(TOKENS)])
def test_every_spelling_is_allowed_and_stop_tokens_only_at_an_end(size):
    one = matcher('start: "ab" "c"?', stops=[END, 10], size=size)
    assert allowed(one) == {A, AB, ABC}
    assert allowed(one, A) == {B}
    assert allowed(one, B) == {C, END, 10}
    assert one.accept(C)


def test_text_matches_no_special_or_unknown_token():
    assert allowed(matcher(r"start: /(?s:.+)/")) & set(range(256, SIZE)) == {AB, ABC}
    assert allowed(matcher('start: "<call>"')) == {ord("<")}


def test_a_grammar_may_name_special_tokens_even_those_that_stop():
    one = matcher(f'start: <[{CALL}]> "c" <[{END}]> "c"')
    assert allowed(one) == {CALL}
    assert allowed(one, CALL, C) == {END}


def test_a_stop_token_that_is_text_cannot_cut_the_output_short():
    assert allowed(matcher('start: "abc"', stops=[AB])) == {A, ABC}
    with pytest.raises(RequestError, match="grammar cannot go on"):
        allowed(matcher('start: "cc"', stops=[C]))


def test_the_grammar_starts_after_the_tokens_that_end_the_reasoning():
    one = matcher('start: "c"+', after=[THOUGHT, THOUGHT, A])
    assert len(allowed(one, THOUGHT, A, THOUGHT, THOUGHT, THOUGHT)) == SIZE
    assert allowed(one, A) == {C}
    assert allowed(one, C) == {C, END}


@pytest.mark.parametrize("source", ["start: /(/", "start: missing", 'start: %json {"type": 1}', ""])
def test_an_invalid_grammar_is_refused_in_one_line(source):
    with pytest.raises(RequestError, match=r"^tools cannot be enforced: .+\Z") as refusal:
        check(Grammar(source), "tools")
    assert refusal.value.param == "tools"


def test_a_token_beyond_the_vocabulary_fails_the_request():
    with pytest.raises(RequestError, match="grammar cannot be enforced"):
        matcher("start: <[9999]>")


def test_a_chain_of_references_too_long_for_an_ordinary_stack_is_checked():
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(20_000)}
    schema = {"$ref": "#/$defs/d0", "$defs": links | {"d20000": {"type": "no such type"}}}
    with pytest.raises(RequestError, match="no such type"):
        check(Grammar(f"start: %json {json.dumps(schema)}"))


def test_checking_needs_no_torch_and_importing_no_llguidance():
    script = (
        "import sys; from nibble.engine.grammar.matcher import Grammar, check;"
        "print('llguidance' in sys.modules); check(Grammar('start: /a/'));"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False"] * 2
