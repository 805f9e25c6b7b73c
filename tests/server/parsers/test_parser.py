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
    extra = st.sampled_from(
        [*pieces, "\\", "\\ud800", "<", " ", "\n", "null", "]", "[", "`", "\n```\n"]
    )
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
        ("<think>", "a `</think>` tag, `b`</think>`c`", "a `</think>` tag, `b`", "`c`"),
        ("<think>", "A <tool_call> tag, and", "A <tool_call> tag, and", ""),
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
        ("qwen3_coder", "Each call opens with a `<function=NAME>` line, and values follow."),
        ("qwen3_coder", "<function=weather> is how it starts"),
        ("qwen3_coder", "It starts with <function=weather>"),
        ("qwen3_coder", "Write <tool_call><function=weather> and then the values."),
        ("qwen3_coder", "Write <function=weather><parameter=city> and then the city."),
        ("qwen3_coder", "Like <function=NAME><parameter=KEY>1</parameter></function>, say."),
        ("qwen3_coder", "I will not run `<tool_call>\n<function=now>\n</function>\n</tool_call>`."),
        ("minimax_m2", 'A tag like <invoke name="weather"> opens it.'),
        ("glm47", "Put it in <tool_call>name</tool_call> tags."),
        ("hermes", '<tool_call>{"name": "weather", "arguments": ARGS}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {...}}</tool_call>'),
        ("hermes", 'It starts <tool_call>{"name": "weather" and so on.'),
        ("hermes", f"For example:\n```xml\n<tool_call>\n{FIRST}\n</tool_call>\n```\nSee?"),
        ("mistral", "Between [TOOL_CALLS]weather[ARGS] and the end comes JSON."),
        ("kimi_k2", "<|tool_call_begin|>weather<|tool_call_argument_begin|> comes first."),
        ("openai", "A message ends with <|end|>, and <|channel|>final comes before <|call|> too."),
        ("openai", "Use `<|end|><|start|>assistant` or `<|channel|>final<|message|>` there."),
    ],
)
def test_what_is_no_call_stays_content_as_written(name, text):
    assert read(name, text) == ("", text, [])


@pytest.mark.parametrize(
    "before",
    ["Run `ls`.", "A lone ` here. ", "```sh\nls\n```\n", "Code:\n```\n", "Use <tool_call> so:\n"],
)
@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm47"])
def test_a_call_after_code_or_a_mention_is_still_a_call(name, before):
    assert read(name, before + REPLIES[name]) == ("", before.rstrip(), CALLS)


@pytest.mark.parametrize("name", REPLIES)
def test_a_call_to_a_tool_that_was_not_offered_is_passed_on(name):
    assert read(name, "Well.\n" + REPLIES[name], tools=TOOLS[1:])[2][0][0] == "weather"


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
    code = "<|channel|>analysis to=functions.now code<|message|>{}"
    assert read("openai", HARMONY_THOUGHT + code) == ("Hm.", "", CALLS[1:])
    arguments = json.dumps({"city": HARMONY_THOUGHT + HARMONY_CALL})
    assert read("openai", HARMONY_CALL.replace(ARGS, arguments)) == (
        "",
        "",
        [("weather", arguments)],
    )
    assert read("openai", "no header") == ("", "no header", [])


def test_granites_answer_loses_its_tags():
    form = chat_format("granite").detect(None, "<think></think> <response></response>", "")
    assert parse(form.plan_reply(""), *"<think>a</think><response>b</response>c</response>") == (
        "a",
        "b</response>c",
        [],
    )


def test_call_ids_have_the_form_that_the_model_expects_back():
    def ids(name, prompt=""):
        events = chat_format(name).plan_reply(prompt, TOOLS).parser().feed(REPLIES[name])
        return [event.id for event in events if hasattr(event, "id")]

    assert ids("kimi_k2", REPLIES["kimi_k2"]) == ["functions.weather:2", "functions.now:3"]
    assert [len(id_) for id_ in ids("mistral")] == [9, 9]
    assert len({*ids("hermes"), *ids("hermes")}) == 4
