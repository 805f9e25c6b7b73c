"""One reply in each format, spelt as the family's published chat template writes it."""

import re
from types import SimpleNamespace

from nibble.server.parsers import Arguments, ChatFormat, Content, Reasoning, ToolCall

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
ARGS = '{"city": "São \\"P\\" }", "days": 2}'
CITY = 'São "P" }'
CALLS = [("weather", ARGS), ("now", "{}")]
FIRST, SECOND = (f'{{"name": "{name}", "arguments": {args}}}' for name, args in CALLS)

REPLIES = {
    "hermes": f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
    "granite": f"<|tool_call|>[{FIRST}, {SECOND}]",
    "nemotron_json": f"<TOOLCALL>[{FIRST}, {SECOND}]</TOOLCALL>",
    "mistral list": f"[TOOL_CALLS][{FIRST}, {SECOND}]",
    "mistral": f"[TOOL_CALLS]weather[ARGS]{ARGS}[TOOL_CALLS]now[ARGS]{{}}",
    "kimi_k2": (
        "<|tool_calls_section_begin|>"
        f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{ARGS}<|tool_call_end|>"
        "<|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>"
    ),
    "deepseek_v3": (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        f"```json\n{ARGS}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n"
        "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek_v31": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGS}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "qwen3_coder": (
        f"<tool_call>\n<function=weather>\n<parameter=city>\n{CITY}\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
    "glm45": (
        f"<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
        "<tool_call>now\n</tool_call>"
    ),
    "glm47": (
        f"<tool_call>weather<arg_key>city</arg_key><arg_value>{CITY}</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>now</tool_call>"
    ),
    "gemma4": (
        f'<|tool_call>call:weather{{city:<|"|>{CITY}<|"|>,days:2}}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>"
    ),
    "hy_v3": (
        "<tool_calls>\n<tool_call>weather<tool_sep>\n"
        f"<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
        "<tool_call>now<tool_sep>\n</tool_call>\n</tool_calls>"
    ).replace(">", ":opensource>"),
    "mimo": (
        f"<tool_call>\n<function=weather>\n<parameter=city>{CITY}</parameter>\n"
        "<parameter=days>2</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
    "deepseek_v4": (
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
        f'<｜DSML｜parameter name="city" string="true">{CITY}</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
    ),
    "minimax_m3": (
        f'@<tool_call>\n@<invoke name="weather">@<city>{CITY}@</city>@<days>2@</days>@</invoke>\n'
        '@<invoke name="now">@</invoke>\n@</tool_call>'
    ).replace("@", "]<]minimax[>["),
    "minimax_m2": (
        f'<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">{CITY}</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n'
        '<invoke name="now">\n</invoke>\n</minimax:tool_call>'
    ),
}
HARMONY_THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
HARMONY_CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGS}"
ONE_CALL = {
    "openai": HARMONY_THOUGHT + HARMONY_CALL,
    "llama3_json": f'<|python_tag|>{{"name": "weather", "parameters": {ARGS}}}',
}
EVERY = REPLIES | ONE_CALL
# Under a grammar, the arguments of Gemma and MiniMax-M3 are JSON.
FORCED = EVERY | {"gemma4": re.sub(r"\{city.*:2}", lambda _: ARGS, REPLIES["gemma4"])}
FORCED["minimax_m3"] = re.sub(
    r"\]<\]minimax\[>\[<city.*days>", lambda _: ARGS, REPLIES["minimax_m3"]
).replace('now">', 'now">{}')

# The markers that the families' vocabularies have as tokens.
TOKEN = re.compile(
    r"(<\|\w+\|>|<｜\S+?｜>|\[[A-Z_]+\]|</?(?:think|tool_call|minimax:tool_call|arg_key|arg_value)>"
    r"|｜DSML｜|\]<\]minimax\[>\[|</?\w+:opensource>|<\|tool_call>|<tool_call\|>|<\|\"\|>)"
)
ADDED = sorted({*TOKEN.findall("".join(EVERY.values())), "<think>", "</think>", "<|user|>"})
ADDED_IDS = {token: id_ for id_, token in enumerate(ADDED, 257)}


def chat_format(name, reasoning="qwen3", added_ids=ADDED_IDS):
    """`name` is a key of EVERY, or None for a model with no tool format."""
    template = EVERY[name] if name in ("mistral", "hy_v3") else ""
    tokenizer = SimpleNamespace(added_ids=added_ids)
    return ChatFormat.detect(tokenizer, template, "", name and name.split()[0], reasoning)


def parse(plan, *pieces):
    """(reasoning, content, [(name, arguments)]), with the order of the events checked."""
    parser = plan.parser()
    texts, calls = {Reasoning: "", Content: ""}, []
    for event in [event for piece in pieces for event in parser.feed(piece)] + parser.finish():
        if isinstance(event, ToolCall):
            assert event.index == len(calls) and event.name.encode()
            calls.append((event.name, ""))
            continue
        assert event.text.encode()
        if isinstance(event, Arguments):
            assert event.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
        else:
            texts[type(event)] += event.text
    assert parser.num_calls == len(calls)
    return texts[Reasoning], texts[Content], calls
