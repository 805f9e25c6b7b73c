import copy

import pytest

from nibble.engine.errors import ConfigError, RequestError
from nibble.engine.frontend.text.chat_template import ChatTemplate, read_template
from nibble.engine.frontend.text.tokenizer_loader import load_tokenizer
from tests.stub import stub_folder

HI = [{"role": "user", "content": "hi"}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
HISTORY = [
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "2"},
]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return ChatTemplate(load_tokenizer(stub_folder(tmp_path_factory.mktemp("model"))))


def test_parts_null_content_and_the_developer_role_become_plain_text(template):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}]
    assert template.render(messages, add_generation_prompt=False) == (
        "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n"
    )


def test_the_final_message_can_be_left_open(template):
    messages = [*HI, {"role": "assistant", "content": "Once"}]
    text = template.render(messages, add_generation_prompt=False, continue_final_message=True)
    assert text.endswith("assistant\nOnce")
    with pytest.raises(RequestError, match="add_generation_prompt"):
        template.render(messages, continue_final_message=True)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ messages[0].tool_calls[0].function.arguments.a }}", "1"),
        ("{{ '=' + messages[0].tool_calls[0].function.arguments }}", '={"a": 1}'),
        ("{{ '=' + tools[0].function.description }}", "="),
        ("{{ messages[0].content }}", '[{"name": "f", "arguments": {"a": 1}}]'),
        (
            "{% set id = messages[0].tool_calls[0].id %}"
            "{{ id == messages[1].tool_call_id if id | length == 9 else raise_exception('9') }}",
            "True",
        ),
    ],
)
def test_tools_and_calls_reach_each_template_in_its_own_form(template, source, expected):
    messages, tools = copy.deepcopy(HISTORY), [{"type": "function", "function": {"name": "f"}}]
    assert template.render(messages, tools=tools, source=source) == expected
    assert messages == HISTORY


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"reasoning_effort": None}, " "),
        ({"reasoning_effort": "low"}, "low True"),
        ({"reasoning_effort": "none"}, "none False"),
        ({"reasoning_effort": "low", "enable_thinking": False}, "low False"),
    ],
)
def test_reasoning_effort_also_sets_the_thinking_switch(template, variables, expected):
    source = "{{ reasoning_effort }} {{ enable_thinking }}"
    assert template.render(HI, source=source, variables=variables) == expected


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one"),
        (["hi"], {}, "role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "text only"),
        ([{"role": "user", "content": "\ud800"}], {}, "surrogate"),
        ([{"role": "assistant", "tool_calls": [1]}], {}, "function"),
        (HI, {"variables": {"chat_template": "x"}}, "cannot set chat_template"),
        (HI, {"source": "{{ raise_exception('roles must alternate') }}"}, "roles must alternate"),
        (HI, {"source": "{% if %}"}, "chat template"),
        (HI, {"source": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
    ],
)
def test_a_bad_chat_is_the_requests_error(template, messages, options, cause):
    with pytest.raises(RequestError, match=cause):
        template.render(messages, **options)


def test_a_template_file_is_read_however_it_was_saved(tmp_path):
    (path := tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbfa\r\n{{ b }}")
    assert read_template(str(path)) == "a\n{{ b }}"
    with pytest.raises(ConfigError, match=r"absent\.jinja"):
        read_template(str(tmp_path / "absent.jinja"))
