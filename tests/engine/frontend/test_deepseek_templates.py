"""Nibble's own chat templates, for the DeepSeek models that publish none."""

import json

import pytest

from benchmarks.lib.tiny import write_tokenizer
from nibble.engine.config import EngineConfig
from nibble.engine.frontend.text.model_files import load_model_files
from nibble.server.parsers import ChatFormat

TOOL = {"name": "f", "description": "Finds é.", "parameters": {"type": "object"}}
CALLS = [
    {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"s": "1", "n": [1]}'}},
    {"id": "b", "type": "function", "function": {"name": "f", "arguments": "{}"}},
]
CHAT = [
    {"role": "system", "content": "Rules"},
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "Two", "reasoning": "Old"},
    {"role": "user", "content": "Three"},
    {"role": "assistant", "reasoning": "New", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "b", "content": "B"},
    {"role": "tool", "tool_call_id": "a", "content": "A"},
]
INVOKES = (
    '<@invoke name="f">\n<@parameter name="s" string="true">1</@parameter>\n'
    '<@parameter name="n" string="false">[1]</@parameter>\n</@invoke>\n'
    '<@invoke name="f">\n\n</@invoke>\n'
)
BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
ENDINGS = {
    "deepseek_v32": (
        f"</functions>\n<｜User｜>One<｜Assistant｜></think>Two{END}<｜User｜>Three"
        f"<｜Assistant｜><think>New</think>\n\n<@function_calls>\n{INVOKES}</@function_calls>{END}"
        "\n\n<function_results>\n<result>A</result>\n<result>B</result>\n</function_results>"
        "\n\n<think>"
    ),
    "deepseek_v4": (
        f"tool calls.\n<｜User｜>One<｜Assistant｜><think>Old</think>Two{END}<｜User｜>Three"
        f"<｜Assistant｜><think>New</think>\n\n<@tool_calls>\n{INVOKES}</@tool_calls>{END}<｜User｜>"
        "<tool_result>A</tool_result>\n\n<tool_result>B</tool_result><｜Assistant｜><think>"
    ),
}


@pytest.mark.parametrize("family", ENDINGS)
def test_a_model_without_a_template_gets_its_familys_format(tmp_path, family):
    write_tokenizer(tmp_path)
    settings = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"chat_template": None}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    files = load_model_files(EngineConfig(str(tmp_path)))
    render, tools = files.template.render, [{"type": "function", "function": TOOL}]

    plain = render(CHAT[:2], variables={"thinking": False})
    assert plain == f"{BEGIN}Rules<｜User｜>One<｜Assistant｜></think>"
    prompt = render(CHAT, tools=tools, variables={"thinking": True})
    assert f"\n{json.dumps(TOOL, ensure_ascii=False)}\n" in prompt
    assert prompt.startswith(f"{BEGIN}Rules\n\n## Tools\n\nYou have")
    assert prompt.endswith(ENDINGS[family].replace("@", "｜DSML｜"))
    form = ChatFormat.detect(files.tokenizer, files.template.source, family)
    assert (form.tool_format.names[0], form.reasoning_format.close) == (family, "</think>")
