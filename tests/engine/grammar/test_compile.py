import functools

import pytest

from nibble.engine import StructuredOutputsParams
from nibble.engine.errors import RequestError
from nibble.engine.grammar.compile import structured_grammar

llguidance = pytest.importorskip("llguidance")
worker = pytest.importorskip("nibble.engine.grammar.worker")

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
ASCII = "".join(map(chr, range(128)))
DEEP = functools.reduce(lambda inner, _: {"items": inner}, range(200), {})


def accepts(grammar, text):
    matcher = worker.compile_grammar(grammar.source, llguidance.LLTokenizer("byte"))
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
        (
            {"choice": [ASCII, "", "a", "a b", "\u2028/"]},
            [ASCII, "", "a", "a b", "\u2028/"],
            ["a "],
        ),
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
        {"json": "{"},
        {"json": [1]},
        {"json": {"minimum": float("nan")}},
        {"json": {"const": "\ud800"}},
        {"json": DEEP},
        {"choice": []},
        {"choice": [1]},
        {"choice": ["a"] * 65_537},
        {"choice": ["a" * 2**21] * 3},
        {"json": {"items": {"enum": list(range(65_537))}}},
        {"json": {"items": {"properties": {str(key): {} for key in range(4097)}}}},
        {"regex": "a" * (2**22 + 1)},
    ],
)
def test_a_bad_constraint_is_refused_before_it_runs(wanted):
    with pytest.raises(RequestError, match="structured_outputs"):
        structured_grammar(StructuredOutputsParams(**wanted))
