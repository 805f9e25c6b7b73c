import contextlib
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

from nibble.engine import StructuredOutputsParams
from nibble.engine.errors import RequestError
from nibble.engine.grammar.compile import MAX_GRAMMAR_CHARACTERS
from tests.server.parsers.replies import (
    ADDED,
    ADDED_IDS,
    CALLS,
    CITY,
    EVERY,
    FIRST,
    FORCED,
    HARMONY_THOUGHT,
    REPLIES,
    SECOND,
    TOKEN,
    TOOLS,
    WEATHER,
    chat_format,
    parse,
)

llguidance = pytest.importorskip("llguidance")
worker = pytest.importorskip("nibble.engine.grammar.worker")

EOS = 256
SPELLING = [*(bytes([byte]) for byte in range(256)), b"<eos>", *map(str.encode, ADDED)]
STRICT = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]
NAMED = {"type": "function", "function": {"name": "weather"}}
CLOSINGS = [b"</parameter>", b"</parameter>\n", b"\n</parameter>\n<", b"\n</parameter>\n<"]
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


def matcher_of(plan):
    grammar = plan.grammar
    while grammar.fallback:
        with contextlib.suppress(worker.ParserError):
            return worker.compile_grammar(grammar.source, TOKENIZER)
        grammar = grammar.fallback
    return worker.compile_grammar(grammar.source, TOKENIZER)


def accepts(plan, text, added=ADDED_IDS):
    parts = ([added[part]] if part in added else part.encode() for part in TOKEN.split(text))
    matcher = matcher_of(plan)
    return matcher.consume_tokens([t for part in parts for t in part]) and matcher.is_accepting()


def wander(plan, seed):
    """A random text that the grammar allows, or None if it did not come to an end."""
    matcher, draw, output = matcher_of(plan), random.Random(seed), b""
    for _ in range(600):
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask).tolist()
        closers = [token for token in allowed if token >= EOS or token in b'"}],']
        token = draw.choice(closers if closers and draw.random() < 0.4 else allowed)
        if token == EOS:
            return output.decode()
        free = len(allowed) > 150 and draw.random() < 0.3 and b"<parameter" in output[-40:]
        tokens = list(draw.choice(CLOSINGS)) if free else [token]
        if len(allowed) > 150 and output.endswith(b'"true">'):  # Chance rarely ends DSML text.
            tokens = [*b"a</", ADDED_IDS["｜DSML｜"]]
        if matcher.validate_tokens(tokens) == len(tokens):
            matcher.consume_tokens(tokens)
            output += b"".join(SPELLING[token] for token in tokens)
    return None


@VOCABULARIES
@pytest.mark.parametrize("name", EVERY)
def test_forced_and_strict_calls_keep_the_models_own_format(name, added):
    form, reply = chat_format(name, added_ids=added), FORCED[name]
    required, strict = form.plan_reply("", TOOLS, "required"), form.plan_reply("", STRICT)
    for plan in (required, strict):
        assert accepts(plan, reply, added)
        assert parse(plan, reply)[2] == (CALLS if name in REPLIES else CALLS[:1])
        for wrong in (("weather", "whether"), ("city", "town"), ("2", "x")):
            assert not accepts(plan, reply.replace(*wrong), added)
    answer = "<|channel|>final<|message|>Hello" if name == "openai" else "Hello"
    assert accepts(strict, answer, added) and not accepts(required, answer, added)
    if name in REPLIES:
        assert accepts(required, f"<think>Hm.</think>\n\n{reply}", added)
        assert accepts(strict, f"<think>Hm.</think>\n\nWell.\n{reply}", added)
        assert not accepts(form.plan_reply("", TOOLS, "required", False), reply, added)
        assert not accepts(form.plan_reply("", TOOLS, NAMED), reply, added)


def test_minimax_m3_may_decline_to_think_with_its_closing_marker_alone():
    form = chat_format("minimax_m3", "minimax_m3", {})
    assert parse(form.plan_reply(""), "</mm:", "think>Hello") == ("", "Hello", [])
    plan = form.plan_reply("", structured=YES_NO)
    for reply in ("</mm:think>yes", "<mm:think></mm:think>yes", "yes"):
        assert accepts(plan, reply, {}) and parse(plan, reply) == ("", "yes", [])


@pytest.mark.parametrize("name", [*EVERY, None])
@pytest.mark.parametrize("city", [{"type": "string"}, {"type": "string", "pattern": "^[a-z]$"}])
def test_whatever_a_forced_grammar_allows_is_read_as_one_valid_call(name, city):
    properties = {"city": city, "unit": {"enum": ["c", "f"]}, "days": {"$ref": "#/$defs/days"}}
    days = {"type": "array", "items": {"type": "boolean"}}
    schema = {"properties": properties, "required": ["city", "days"], "$defs": {"days": days}}
    tools = [{"function": {"name": "weather", "parameters": schema}}, TOOLS[1]]
    plan = chat_format(name).plan_reply("", tools, NAMED)
    texts = list(filter(None, (wander(plan, seed) for seed in range(8))))
    assert len(texts) >= 4
    for text in texts:
        _, content, ((called, arguments),) = parse(plan, text)
        arguments = json.loads(arguments)
        assert (content, called) == ("", "weather")
        assert isinstance(arguments.pop("city"), str)
        assert all(isinstance(day, bool) for day in arguments.pop("days"))
        assert arguments in ({}, {"unit": "c"}, {"unit": "f"})


@VOCABULARIES
def test_a_strict_call_is_held_after_an_alias_of_the_marker_too(added):
    plan = chat_format("granite", added_ids=added).plan_reply("", STRICT)
    reply = f"<tool_call>[{FIRST}]"
    assert accepts(plan, reply, added) and not accepts(plan, reply.replace("city", "town"), added)
    assert parse(plan, reply)[2] == CALLS[:1]


def test_a_model_with_no_tool_format_is_made_to_write_a_list():
    plan = chat_format(None, None, {}).plan_reply("", TOOLS, "required")
    assert accepts(plan, f"[{FIRST}, {SECOND}]", {})
    assert parse(plan, f"[{FIRST}, {SECOND}]") == ("", "", CALLS)


def test_structured_output_starts_after_the_reasoning():
    form = chat_format("hermes")
    inside = form.plan_reply("<think>\n", structured=YES_NO)
    assert inside.grammar.after_token_ids == [ADDED_IDS["</think>"]]
    assert accepts(inside, "\n\nyes")
    before, after = (
        form.plan_reply("", structured=YES_NO),
        form.plan_reply("</think>", structured=YES_NO),
    )
    assert accepts(before, "<think>Hm.</think>\n\nno") and accepts(before, "no")
    assert accepts(after, "no") and not accepts(after, "<think>Hm.</think>no")
    in_text = chat_format("hermes", added_ids={}).plan_reply("<think>", structured=YES_NO)
    assert accepts(in_text, "Hm.</think>\nno", {}) and not accepts(in_text, "Hm.</think>?", {})
    harmony = chat_format("openai").plan_reply("", structured=YES_NO)
    assert accepts(harmony, HARMONY_THOUGHT + "<|channel|>final<|message|>no")


def test_with_tools_and_a_schema_the_reply_is_calls_or_the_document():
    plan = chat_format("nemotron_json").plan_reply(
        "", TOOLS, structured=StructuredOutputsParams(json={})
    )
    document = json.dumps({"quote": REPLIES["nemotron_json"]}, ensure_ascii=False)
    assert accepts(plan, document) and not accepts(plan, "Hello")
    assert parse(plan, document) == ("", document, [])
    assert accepts(plan, REPLIES["nemotron_json"])
    assert parse(plan, REPLIES["nemotron_json"])[2] == CALLS


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": "^(?!-).+$"},
        {"type": "nonsense"},
        {"$ref": "#/$defs/absent"},
        {"type": "string", "minLength": 5, "maxLength": 2},
        {"type": "string", "required": True, "enum": []},
    ],
)
def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced(name, odd):
    def plan(strict):
        schema = {"properties": {"city": odd, "days": {"type": "integer"}}, "required": ["city"]}
        function = {"name": "weather", "parameters": schema, "strict": strict}
        return chat_format(name).plan_reply("", [{"function": function}, TOOLS[1]], "required")

    with pytest.raises(worker.ParserError):
        matcher_of(plan(strict=True))
    loose, reply = plan(strict=False), REPLIES[name]
    assert accepts(loose, reply) and parse(loose, reply)[2] == CALLS
    assert not accepts(loose, reply.replace("2", "x"))  # the rest of the schema still holds


def test_a_loose_tool_too_large_for_a_grammar_takes_any_object():
    schema = {"properties": {"city": {"type": "string", "enum": ["a" * MAX_GRAMMAR_CHARACTERS]}}}
    plan = chat_format("hermes").plan_reply(
        "", [{"function": {"name": "weather", "parameters": schema}}], NAMED
    )
    assert accepts(plan, f"<tool_call>\n{FIRST}\n</tool_call>")


@VOCABULARIES
@pytest.mark.parametrize("name", ["qwen3_coder", "minimax_m2"])
@pytest.mark.parametrize(
    "text",
    [
        '<list>\n  <parameter name="year">2031</parameter>\n</list>',
        'CLOSE = "</parameter>"',
        "one\n</parameter>\ntwo</parameter>",
    ],
)
def test_a_closing_tag_in_a_value_stays_text_under_a_grammar(name, text, added):
    form, reply = chat_format(name, added_ids=added), REPLIES[name].replace(CITY, text)
    for plan in (form.plan_reply("", TOOLS, "required"), form.plan_reply("", STRICT)):
        assert accepts(plan, reply, added)
        assert json.loads(parse(plan, *reply)[2][0][1]) == {"city": text, "days": 2}


@pytest.mark.parametrize("name", ["qwen3_coder", "minimax_m2"])
def test_a_model_that_would_skip_a_required_argument_is_steered_at_once(name):
    schema = WEATHER | {"required": ["city", "days"]}
    tools = [{"function": {"name": "weather", "parameters": schema}}]
    matcher = matcher_of(chat_format(name, added_ids={}).plan_reply("", tools, "required"))
    assert matcher.consume_tokens(list(REPLIES[name].partition("</parameter>")[0].encode()))
    assert matcher.consume_tokens(list(b"</parameter>\n<"))
    assert [byte for byte in range(256) if matcher.validate_tokens([byte])] == [ord("p")]


@VOCABULARIES
@pytest.mark.parametrize("name", REPLIES)
def test_a_sentence_may_mention_the_marker_beside_a_strict_tool(name, added):
    form = chat_format(name, added_ids=added)
    plan, sentence = form.plan_reply("", STRICT), f"Calls start with `{form.tool_format.marker}`."
    for reply, calls in [(sentence, []), (f"{sentence}\n{FORCED[name]}", CALLS)]:
        assert accepts(plan, reply, added) and parse(plan, reply)[1:] == (sentence, calls)
    assert not accepts(plan, f"{sentence}\n{FORCED[name].replace('city', 'town')}", added)


def test_definitions_are_repeated_only_for_arguments_that_refer_to_them():
    def plan(value):
        definitions = {"n": {"type": "integer", "description": "a" * 2**18}}
        schema = {"properties": {f"p{i}": value for i in range(500)}, "$defs": definitions}
        tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
        return chat_format("qwen3_coder").plan_reply("", tools)

    assert len(plan({"type": "integer"}).grammar.source) < 2**18
    with pytest.raises(RequestError, match="tools makes a grammar over"):
        plan({"$ref": "#/$defs/n"})


def test_a_forced_dsml_value_may_hold_the_start_of_its_closing_tag():
    plan = chat_format("deepseek_v4", None).plan_reply("</think>", STRICT, "required")
    assert accepts(plan, REPLIES["deepseek_v4"].replace(CITY, "<b>Rio</b>"))
    assert not accepts(plan, REPLIES["deepseek_v4"].replace('"false"', '"true"'))
