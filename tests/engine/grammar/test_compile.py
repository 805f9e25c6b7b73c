import functools

import pytest

from nibble.engine import StructuredOutputsParams
from nibble.engine.errors import RequestError
from nibble.engine.grammar.compile import structured_grammar

llguidance = pytest.importorskip("llguidance")

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
DEEP = functools.reduce(lambda inner, _: {"items": inner}, range(200), {})


def accepts(grammar, text):
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar.source, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("wanted", "good", "bad"),
    [
        ({"json": POINT}, ['{"x":1}', '{"x": 1}', '{\n  "x": 1\n}'], ["{}", '{"x": "1"}']),
        ({"json": '{"type": "integer"}'}, ["12"], ["1.5"]),
        ({"json_object": True}, ["{}"], ["[]", "{" + " " * 99 + "}", "{" + "\n" * 9 + "}"]),
        ({"json": POINT, "disable_any_whitespace": True}, ['{"x": 1}'], ['{\n"x": 1}']),
        ({"regex": r"^a/\d+$"}, ["a/12"], ["a/"]),
        ({"choice": ["a.b", '"é"\n']}, ["a.b", '"é"\n'], ["axb"]),
        ({"grammar": 'root ::= "a" "b"+'}, ["abb"], ["a"]),
        ({"grammar": 'start: "a" "b"+'}, ["abb"], ["a"]),
    ],
)
def test_a_grammar_allows_what_was_asked_and_nothing_else(wanted, good, bad):
    grammar = structured_grammar(StructuredOutputsParams(**wanted))
    assert [text for text in good + bad if accepts(grammar, text)] == good


@pytest.mark.parametrize(
    "wanted",
    [
        {"json": {"type": "nonsense"}},
        {"json": "{"},
        {"json": [1]},
        {"json": {"minimum": float("nan")}},
        {"json": {"const": "\ud800"}},
        {"json": DEEP},
        {"regex": "("},
        {"choice": []},
        {"choice": [1]},
        {"grammar": "root ::= ("},
    ],
)
def test_a_bad_constraint_is_refused_before_it_runs(wanted):
    with pytest.raises(RequestError, match="structured_outputs"):
        structured_grammar(StructuredOutputsParams(**wanted))
