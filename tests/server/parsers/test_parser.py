import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nibble.server.parsers import Arguments, Content, Reasoning
from tests.server.parsers.replies import (
    ARGS,
    CALLS,
    EVERY,
    FIRST,
    HARMONY_CALL,
    HARMONY_THOUGHT,
    REPLIES,
    TOOLS,
    chat_format,
    parse,
)


def read(name, text, prompt="", **request):
    plan = chat_format(name).plan_reply(prompt, **{"tools": TOOLS} | request)
    assert parse(plan, *text) == parse(plan, text)
    return parse(plan, text)


@pytest.mark.parametrize("name", REPLIES)
def test_reasoning_content_and_parallel_calls_come_apart(name):
    text = f"<think>\nHm.\n</think>\n\nLet me see.\n{REPLIES[name]}\n"
    assert read(name, text) == ("Hm.", "Let me see.", CALLS)
    assert read(name, REPLIES[name]) == ("", "", CALLS)
    assert read(name, REPLIES[name], parallel_tool_calls=False) == ("", "", CALLS[:1])
    assert read(name, REPLIES[name], tool_choice="none") == ("", REPLIES[name], [])


@st.composite
def damaged(draw, reply):
    """The reply's own pieces, with some dropped, moved or added; and the same text cut up."""
    pieces = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", f"<think>a</think>b{reply}", re.DOTALL)
    extra = st.sampled_from([*pieces, "\\", "\\ud800", "<", " ", "\n", "null", "]", "["])
    for _ in range(draw(st.integers(0, 6))):
        at = draw(st.integers(0, len(pieces)))
        pieces[at : at + draw(st.integers(0, 5))] = draw(st.lists(extra, max_size=3))
    text = "".join(pieces)
    text = text[: len(text) - draw(st.just(0) | st.integers(0, len(text)))]
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("name", EVERY)
@settings(max_examples=80)
@given(data=st.data(), prompt=st.sampled_from(["", "<think>"]))
def test_any_split_of_any_output_gives_what_the_whole_gives(name, data, prompt):
    pieces = data.draw(damaged(EVERY[name]))
    plan = chat_format(name).plan_reply(prompt, TOOLS)
    whole = parse(plan, "".join(pieces))
    assert parse(plan, *pieces) == whole
    assert parse(plan, *"".join(pieces)) == whole


@pytest.mark.parametrize("name", EVERY)
def test_stray_text_is_never_lost_wherever_it_falls(name):
    plan, reply = chat_format(name).plan_reply("", TOOLS), EVERY[name]
    lost = [
        reply[:at]
        for at in range(len(reply) + 1)
        if "§" not in repr(parse(plan, f"{reply[:at]} § {reply[at:]}"))
    ]
    assert lost == []


@pytest.mark.parametrize("name", REPLIES)
def test_a_call_that_was_cut_off_does_not_pass_for_a_whole_one(name):
    plan, reply = chat_format(name).plan_reply("", TOOLS), REPLIES[name]
    for end in range(reply.rindex("2")):
        for _, arguments in parse(plan, reply[:end])[2]:
            with pytest.raises(ValueError):
                json.loads(arguments)


@pytest.mark.parametrize("name", REPLIES)
def test_text_and_arguments_stream_before_their_end(name):
    parser = chat_format(name).plan_reply("", TOOLS).parser()
    assert parser.feed("<think>a") == [Reasoning("a")]
    assert parser.feed("</think>b") == [Content("b")]
    call, arguments = parser.feed(REPLIES[name].partition("ão")[0])
    assert (call.name, arguments) == ("weather", Arguments(0, '{"city": "S'))


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("<|user|>a<think>\n", "b\n</think>\n\n c\n", "b", " c\n"),
        ("<think>", "<think>b</think>c", "b", "c"),
        ("<think>half a", " thought", " thought", ""),
        ("<think>\n\n</think>\n\n", "a</think>", "", "a</think>"),
        ("What is <think>?<|user|>", "A tag.", "", "A tag."),
        ("", "\n<think>a</think>b<think>c", "a", "b<think>c"),
        ("", "\n <thin", "", "\n <thin"),
    ],
)
def test_the_prompt_says_where_the_reasoning_starts(prompt, text, reasoning, content):
    assert read("hermes", text, prompt) == (reasoning, content, [])


def test_a_call_inside_reasoning_counts_only_if_that_never_ends():
    call = f"<tool_call>{FIRST}</tool_call>"
    assert read("hermes", f"<think>a{call}</think>b") == (f"a{call}", "b", [])
    assert read("hermes", f"<think>a{call}") == ("a", "", CALLS[:1])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f'<tool_call>{{"arguments": {ARGS}, "name": "weather"}}'),
        ("hermes", f'<tool_call>{{"name":"weather","arguments":{json.dumps(ARGS)}}}</tool_call>'),
        ("hermes", f'<tool_call>{{"name": "weather", "arguments": {ARGS}\n</tool_call>'),
        ("granite", f"[\n  {FIRST}\n]"),
        ("granite", f"<tool_call>[{FIRST}]"),
        ("granite", f"<function_call>[{FIRST}]"),
        ("llama3_json", f'{{"name": "weather", "parameters": {ARGS}}}'),
        ("mistral", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGS}"),
        ("mistral", f"[TOOL_CALLS]weather{ARGS}"),
        ("mistral list", f'[TOOL_CALLS] [{FIRST[:-1]}, "id": "a1b2c3d4e"}}]'),
        ("qwen3_coder", REPLIES["qwen3_coder"].split("<tool_call>")[1]),
        (
            "qwen3_coder",
            REPLIES["qwen3_coder"].split("\n<tool_call>")[0].replace("</parameter>\n", ""),
        ),
        ("qwen3_coder", f"<tool_call>\n{FIRST}\n</tool_call>"),
        ("openai", f" to=functions.weather<|channel|>commentary json<|message|>{ARGS}<|call|>"),
    ],
)
def test_the_usual_departures_from_a_format_are_read(name, text):
    assert read(name, text) == ("", "", CALLS[:1])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> and then </tool_call>. "),
        ("hermes", '<tool_call>{"oops": 1}</tool_call>'),
        ("glm45", "The <tool_call> tag opens a call."),
        ("granite", '[{"name": "Ada", "arguments": 3}]'),
        ("granite", " [1] A footnote"),
        (None, f"[{FIRST}]"),
    ],
)
def test_what_is_no_call_stays_content_as_written(name, text):
    assert read(name, text) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "\n  a\n", "\n  a\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"$ref": "#/properties/x"}, '{"a": 1}', {"a": 1}),
        ({}, "plain words", "plain words"),
    ],
)
def test_a_bare_value_takes_the_type_of_its_schema(schema, written, value):
    parameters = {"properties": {"x": schema}, "$defs": {"code": {"enum": ["1", "2"]}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>"
    ((_, arguments),) = read("qwen3_coder", text, tools=tools)[2]
    assert json.loads(arguments) == {"x": value}


def test_harmony_channels_come_apart():
    preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    assert read("openai", HARMONY_THOUGHT + preamble + HARMONY_CALL) == (
        "Hm.",
        "Looking.",
        CALLS[:1],
    )
    final = HARMONY_THOUGHT + "<|channel|>final<|message|>Yes."
    assert read("openai", final, tools=None) == ("Hm.", "Yes.", [])
    assert read("openai", HARMONY_THOUGHT + "<|channel|>final") == ("Hm.", "", [])
    assert read("openai", "no header") == ("", "no header", [])


def test_granites_answer_loses_its_tags():
    form = chat_format("granite").detect(None, "<think></think> <response></response>", "")
    assert parse(form.plan_reply(""), *"<think>a</think><response>b</response>") == ("a", "b", [])


def test_call_ids_have_the_form_that_the_model_expects_back():
    def ids(name, prompt=""):
        events = chat_format(name).plan_reply(prompt, TOOLS).parser().feed(REPLIES[name])
        return [event.id for event in events if hasattr(event, "id")]

    assert ids("kimi_k2", REPLIES["kimi_k2"]) == ["functions.weather:2", "functions.now:3"]
    assert [len(id_) for id_ in ids("mistral")] == [9, 9]
    assert len({*ids("hermes"), *ids("hermes")}) == 4
