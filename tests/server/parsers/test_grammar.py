import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

from nibble.engine import StructuredOutputsParams
from nibble.engine.errors import RequestError
from tests.server.parsers.replies import (
    ADDED,
    ADDED_IDS,
    CALLS,
    EVERY,
    FIRST,
    HARMONY_THOUGHT,
    REPLIES,
    SECOND,
    TOKEN,
    TOOLS,
    chat_format,
    parse,
)

llguidance = pytest.importorskip("llguidance")

EOS = 256
SPELLING = [*(bytes([byte]) for byte in range(256)), b"<eos>", *map(str.encode, ADDED)]
STRICT = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]
NAMED = {"type": "function", "function": {"name": "weather"}}
YES_NO = StructuredOutputsParams(choice=["yes", "no"])
VOCABULARIES = pytest.mark.parametrize("added", [ADDED_IDS, {}], ids=["tokens", "text"])


class Vocabulary(SimpleNamespace):
    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


TOKENIZER = llguidance.LLTokenizer(
    llguidance.TokenizerWrapper(
        Vocabulary(
            tokens=SPELLING,
            eos_token_id=EOS,
            bos_token_id=None,
            special_token_ids=range(EOS, len(SPELLING)),
        )
    )
)


def matcher_of(turn):
    return llguidance.LLMatcher(TOKENIZER, turn.grammar.source, log_level=0)


def accepts(turn, text, added=ADDED_IDS):
    parts = ([added[part]] if part in added else part.encode() for part in TOKEN.split(text))
    matcher = matcher_of(turn)
    return matcher.consume_tokens([t for part in parts for t in part]) and matcher.is_accepting()


def wander(turn, seed):
    """A random text that the grammar allows, or None if it did not come to an end."""
    matcher, draw, output = matcher_of(turn), random.Random(seed), b""
    for _ in range(600):
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask).tolist()
        closers = [token for token in allowed if token >= EOS or token in b'"}],']
        token = draw.choice(closers if closers and draw.random() < 0.4 else allowed)
        if token == EOS:
            return output.decode()
        free = len(allowed) > 150 and draw.random() < 0.3 and b"<parameter" in output[-40:]
        tokens = list(b"</parameter>") if free else [token]
        if matcher.validate_tokens(tokens) == len(tokens):
            matcher.consume_tokens(tokens)
            output += b"".join(SPELLING[token] for token in tokens)
    return None


@VOCABULARIES
@pytest.mark.parametrize("name", EVERY)
def test_forced_and_strict_calls_keep_the_models_own_format(name, added):
    form, reply = chat_format(name, added_ids=added), EVERY[name]
    required, strict = form.turn("", TOOLS, "required"), form.turn("", STRICT)
    for turn in (required, strict):
        assert accepts(turn, reply, added)
        assert parse(turn, reply)[2] == (CALLS if name in REPLIES else CALLS[:1])
        for wrong in (("weather", "whether"), ("city", "town"), ("2", "x")):
            assert not accepts(turn, reply.replace(*wrong), added)
    answer = "<|channel|>final<|message|>Hello" if name == "openai" else "Hello"
    assert accepts(strict, answer, added) and not accepts(required, answer, added)
    if name in REPLIES:
        assert accepts(required, f"<think>Hm.</think>\n\n{reply}", added)
        assert accepts(strict, f"<think>Hm.</think>\n\nWell.\n{reply}", added)
        assert not accepts(form.turn("", TOOLS, "required", False), reply, added)
        assert not accepts(form.turn("", TOOLS, NAMED), reply, added)


@pytest.mark.parametrize("name", [*EVERY, None])
@pytest.mark.parametrize("city", [{"type": "string"}, {"type": "string", "pattern": "^[a-z]$"}])
def test_whatever_a_forced_grammar_allows_is_read_as_one_valid_call(name, city):
    properties = {"city": city, "unit": {"enum": ["c", "f"]}, "days": {"$ref": "#/$defs/days"}}
    days = {"type": "array", "items": {"type": "boolean"}}
    schema = {"properties": properties, "required": ["city", "days"], "$defs": {"days": days}}
    tools = [{"function": {"name": "weather", "parameters": schema}}, TOOLS[1]]
    turn = chat_format(name).turn("", tools, NAMED)
    texts = list(filter(None, (wander(turn, seed) for seed in range(8))))
    assert len(texts) >= 4
    for text in texts:
        _, content, ((called, arguments),) = parse(turn, text)
        arguments = json.loads(arguments)
        assert (content, called) == ("", "weather")
        assert isinstance(arguments.pop("city"), str)
        assert all(isinstance(day, bool) for day in arguments.pop("days"))
        assert arguments in ({}, {"unit": "c"}, {"unit": "f"})


@VOCABULARIES
def test_a_strict_call_is_held_after_an_alias_of_the_marker_too(added):
    turn = chat_format("granite", added_ids=added).turn("", STRICT)
    reply = f"<tool_call>[{FIRST}]"
    assert accepts(turn, reply, added) and not accepts(turn, reply.replace("city", "town"), added)
    assert parse(turn, reply)[2] == CALLS[:1]


def test_a_model_with_no_tool_format_is_made_to_write_a_list():
    turn = chat_format(None, None, {}).turn("", TOOLS, "required")
    assert accepts(turn, f"[{FIRST}, {SECOND}]", {})
    assert parse(turn, f"[{FIRST}, {SECOND}]") == ("", "", CALLS)


def test_structured_output_starts_after_the_reasoning():
    form = chat_format("hermes")
    inside = form.turn("<think>\n", structured=YES_NO)
    assert inside.grammar.after_token_ids == [ADDED_IDS["</think>"]]
    assert accepts(inside, "\n\nyes")
    before, after = form.turn("", structured=YES_NO), form.turn("</think>", structured=YES_NO)
    assert accepts(before, "<think>Hm.</think>\n\nno") and accepts(before, "no")
    assert accepts(after, "no") and not accepts(after, "<think>Hm.</think>no")
    in_text = chat_format("hermes", added_ids={}).turn("<think>", structured=YES_NO)
    assert accepts(in_text, "Hm.</think>\nno", {}) and not accepts(in_text, "Hm.</think>?", {})
    harmony = chat_format("openai").turn("", structured=YES_NO)
    assert accepts(harmony, HARMONY_THOUGHT + "<|channel|>final<|message|>no")


def test_with_tools_and_a_schema_the_reply_is_calls_or_the_document():
    turn = chat_format("nemotron_json").turn("", TOOLS, structured=StructuredOutputsParams(json={}))
    document = json.dumps({"quote": REPLIES["nemotron_json"]}, ensure_ascii=False)
    assert accepts(turn, document) and not accepts(turn, "Hello")
    assert parse(turn, document) == ("", document, [])
    assert accepts(turn, REPLIES["nemotron_json"])
    assert parse(turn, REPLIES["nemotron_json"])[2] == CALLS


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(name):
    def turn(schema, strict):
        function = {"name": "f", "parameters": {"properties": {"x": schema}}, "strict": strict}
        return chat_format(name).turn("", [{"function": function}], "required")

    unique = {"type": "array", "uniqueItems": True}
    assert turn(unique, strict=False).grammar
    with pytest.raises(RequestError, match="uniqueItems"):
        turn(unique, strict=True)
    with pytest.raises(RequestError, match="nonsense"):
        turn({"type": "nonsense"}, strict=False)
