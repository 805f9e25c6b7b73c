from types import SimpleNamespace

import pytest

from nibble.engine.errors import ConfigError, RequestError
from nibble.engine.ipc.protocol import ThinkingBudget
from nibble.server.parsers import ChatFormat
from tests.server.parsers.replies import ADDED_IDS, EVERY, TOKEN, TOOLS, chat_format


@pytest.mark.parametrize("name", EVERY)
def test_a_template_that_writes_a_format_selects_it(name):
    hint = {"glm47": "<tool_call>{function-name}<arg_key>", "llama3_json": "<|start_header_id|>"}
    hint["mimo"] = "You are MiMo"
    found = ChatFormat.detect(None, EVERY[name] + hint.get(name, ""), "llama")
    assert found.tool_format is chat_format(name).tool_format


@pytest.mark.parametrize(
    ("template", "parser", "after_name", "reasoning"),
    [
        (
            "':opensource' '</think{}>' '<tool_sep{}>' '<arg_key{}>'",
            "hy_v3",
            "<tool_sep:opensource>\n",
            ":opensource>",
        ),
        ("</think> <tool_sep> <arg_key>", "hy_v3", "<tool_sep>\n", ">"),
        ('</think> "<arg_key>" ~ k ~ "</arg_key>"', "poolside_v1", "", ">"),
        ('</think> "<arg_key>" ~ k ~ "</arg_key>\\n"', "poolside_v1", "\n", ">"),
    ],
)
def test_the_template_picks_among_the_spellings_of_one_parser(
    template, parser, after_name, reasoning
):
    for name in (None, parser):
        found = ChatFormat.detect(None, template, "", name, name)
        assert found.tool_format.after_name == after_name
        assert found.reasoning_format.close == "</think" + reasoning


def test_without_a_hint_in_the_template_the_type_and_vocabulary_decide():
    tokenizer = SimpleNamespace(added_ids=ADDED_IDS)
    found = ChatFormat.detect(tokenizer, "", "glm4_moe")
    assert (found.tool_format.names[0], found.reasoning_format.close) == ("glm45", "</think>")
    found = ChatFormat.detect(None, None, "glm4_moe")
    assert (found.tool_format.names, found.reasoning_format) == ((), None)


@pytest.mark.parametrize(
    ("sglang", "vllm"),
    [
        (("gpt-oss", "gpt-oss"), ("openai", "openai_gptoss")),
        (("qwen25", "qwen3-thinking"), ("hermes", "qwen3")),
        (("qwen", "deepseek-r1"), ("hermes", "deepseek_r1")),
        (("deepseekv3", "deepseek-v3"), ("deepseek_v3", "deepseek_v3")),
        (("deepseekv31", "deepseek-v3"), ("deepseek_v31", "deepseek_v3")),
        (("minimax-m2", "minimax-append-think"), ("minimax_m2", "minimax_m2")),
        (("qwen3_coder", "nemotron_3"), ("qwen3_coder", "nemotron_v3")),
        (("glm", "glm45"), ("glm45", "glm45")),
        (("llama3", None), ("llama3_json", None)),
    ],
)
def test_sglangs_parser_names_pick_what_vllms_do(sglang, vllm):
    assert vars(ChatFormat.detect(None, "", "", *sglang)) == vars(
        ChatFormat.detect(None, "", "", *vllm)
    )


def test_an_unknown_parser_is_refused_with_the_known_names():
    with pytest.raises(ConfigError, match=r"--tool-call-parser.*hermes"):
        ChatFormat.detect(None, "", "", tool_call_parser="hermez")
    with pytest.raises(ConfigError, match=r"--reasoning-parser.*qwen3"):
        ChatFormat.detect(None, "", "", reasoning_parser="qwen")


@pytest.mark.parametrize("name", EVERY)
def test_the_tokens_that_a_parser_reads_are_kept(name):
    plan = chat_format(name).plan_reply("", TOOLS)
    assert plan.grammar is None
    assert {ADDED_IDS[token] for token in TOKEN.findall(EVERY[name])} <= plan.keep_token_ids
    assert ADDED_IDS["<|user|>"] not in plan.keep_token_ids


@pytest.mark.parametrize(
    ("name", "prompt", "expected"),
    [
        ("hermes", "", ("<think>", "</think>", b"</think>", [])),
        ("hermes", "<think>\n", ("", "</think>", b"</think>", [])),
        ("hermes", "<think></think>", None),
        (
            "openai",
            "",
            (
                "<|channel|>analysis<|message|>",
                "<|end|>",
                b"<|end|><|start|>assistant<|channel|>",
                b"a",
            ),
        ),
    ],
)
def test_a_thinking_budget_follows_the_format_and_the_prompt(name, prompt, expected):
    tokenizer = SimpleNamespace(encode=lambda text, add_special_tokens: text.encode())
    budget = chat_format(name).plan_reply(prompt).thinking_budget(7, tokenizer)
    assert budget == (expected and ThinkingBudget(7, *expected))


def test_allowed_tools_narrows_the_choice():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert list(chat_format("hermes").plan_reply("", TOOLS, choice).spec.tools) == ["now"]


@pytest.mark.parametrize(
    ("tools", "choice", "param"),
    [
        (TOOLS, {"type": "function", "function": {"name": "absent"}}, "tool_choice"),
        (TOOLS, {"type": "function"}, "tool_choice"),
        (TOOLS, "always", "tool_choice"),
        (None, "required", "tool_choice"),
        ([{"type": "web_search"}], None, "tools"),
        ([{"function": {"name": 'a"b'}}], None, "tools"),
        ([{"function": {"name": "f", "parameters": [1]}}], None, "tools"),
    ],
)
def test_bad_tools_are_refused_by_name(tools, choice, param):
    with pytest.raises(RequestError) as caught:
        chat_format("hermes").plan_reply("", tools, choice)
    assert caught.value.param == param
