import json

import pytest

from benchmarks.lib.tiny import CHAT_TEMPLATE
from nibble.engine.config import EngineConfig
from nibble.engine.errors import CheckpointError, ConfigError, RequestError
from nibble.engine.frontend.text.chat_template import ChatTemplate, read_template
from nibble.engine.frontend.text.model_files import load_model_files
from nibble.engine.frontend.text.tokenizer_loader import load_tokenizer
from tests.engine.frontend.templates import real_templates
from tests.stub import stub_folder

HI = [{"role": "user", "content": "hi"}]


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


MODE = "{{ 'off' if thinking_mode == 'disabled' else thinking_mode | default('adaptive') }}"
FALLS_BACK = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'no_think' }}"
REFUSES = (
    "{% set effort = reasoning_effort | default('none') %}"
    "{{ effort if effort in ['none', 'high'] else raise_exception('no such effort') }}"
)
ANY_LEVEL = "{{ reasoning_effort | default('medium') }}"


@pytest.mark.parametrize(
    ("source", "variables", "expected"),
    [
        (MODE, {}, "adaptive"),
        (MODE, {"reasoning_effort": "none"}, "off"),
        (MODE, {"enable_thinking": True}, "enabled"),
        (MODE, {"enable_thinking": True, "thinking_mode": "adaptive"}, "adaptive"),
        (FALLS_BACK, {}, "no_think"),
        (FALLS_BACK, {"reasoning_effort": "medium"}, "high"),
        (FALLS_BACK, {"reasoning_effort": "minimal"}, "low"),
        (FALLS_BACK, {"thinking": True}, "high"),
        (FALLS_BACK, {"thinking": False, "reasoning_effort": "high"}, "no_think"),
        (REFUSES, {"reasoning_effort": "low"}, "high"),
        (REFUSES, {"reasoning_effort": "none"}, "none"),
        (REFUSES, {"enable_thinking": True}, "high"),
        (ANY_LEVEL, {"enable_thinking": False}, "medium"),
        (ANY_LEVEL, {"reasoning_effort": "xhigh"}, "xhigh"),
    ],
)
def test_thinking_is_asked_for_in_the_templates_own_words(template, source, variables, expected):
    assert template.render(HI, source=source, variables=variables) == expected


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one"),
        (["hi"], {}, "role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "text only"),
        ([{"role": "user", "content": "\ud800"}], {}, "surrogate"),
        ([{"role": "assistant", "tool_calls": [1]}], {}, "function"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], {}, "name"),
        (HI, {"tools": [print]}, "cannot be a tool"),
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


def test_a_template_is_probed_once_and_then_rendered_once_for_each_chat(tmp_path, monkeypatch):
    tokenizer = load_tokenizer(stub_folder(tmp_path))
    template, sources, apply = ChatTemplate(tokenizer), [], tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda *args: sources.append(args[0]) or apply(*args)
    )
    template.render(HI)
    assert sources == [CHAT_TEMPLATE]
    other = "{{ raise_exception('no') if messages[0].content == 'hi' }}" + CHAT_TEMPLATE
    template.render([{"role": "user", "content": "ho"}], source=other)
    sources.clear()
    with pytest.raises(RequestError, match="refused these messages: no"):
        template.render(HI, source=other)
    assert sources == [other]


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (CHAT_TEMPLATE[:70], "syntax error in line 2"),
        ("{{ missing.field }}", "fails on a single user message"),
        ("version https://git-lfs.github.com/spec/v1", "does not show a user's message"),
        ("", "does not show a user's message"),
    ],
)
def test_a_models_damaged_template_is_named_and_the_launch_goes_on(
    tmp_path, caplog, name, source, problem
):
    path = stub_folder(tmp_path) / name
    is_json = name.endswith(".json")
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"chat_template": source}) if is_json else source
    )
    files = load_model_files(EngineConfig(str(tmp_path)))
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert str(path) in warning
    assert problem in warning
    assert files.tokenizer.encode("a") == [97]
    with pytest.raises(RequestError, match=name if "syntax" in problem else "chat template"):
        files.template.render([{"role": "user", "content": "Hello"}])


def test_a_template_that_cannot_be_used_at_all_stops_the_launch_by_its_name(tmp_path):
    (path := stub_folder(tmp_path) / "mine.jinja").write_text("a\n{% if %}")
    with pytest.raises(ConfigError, match=r"line 2 of .*mine\.jinja"):
        load_model_files(EngineConfig(str(tmp_path), chat_template=str(path)))
    (tmp_path / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-16")
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is not UTF-8"):
        load_model_files(EngineConfig(str(tmp_path)))


@pytest.mark.parametrize("path", real_templates())
def test_a_chat_that_needs_no_fitting_is_rendered_as_by_transformers(tmp_path, path):
    tokenizer = load_tokenizer(stub_folder(tmp_path))
    template = ChatTemplate(tokenizer, str(path))
    turns = {"system": "Be brief.", "user": " a < b [", "assistant": "Yes."}
    chat = [{"role": role, "content": text} for role, text in turns.items()] + HI
    city = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
    function = {"name": "weather", "description": "Rain?", "parameters": city}
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    id_ = "functions.weather:0"
    history = [
        {"role": "assistant", "content": "", "tool_calls": [{"id": id_, "function": call}]},
        {"role": "tool", "tool_call_id": id_, "content": "Rain."},
    ]
    # DeepSeek's shows no tools, so they are added to the system message.
    tools = None if "DeepSeek" in path.name else [{"type": "function", "function": function}]
    for messages, options in [(chat, {}), (chat + history, {"tools": tools})]:
        expected = tokenizer.hf.apply_chat_template(
            messages,
            chat_template=template.source,
            tokenize=False,
            add_generation_prompt=True,
            **options,
        )
        prompt = template.render(messages, **options)
        assert prompt == expected
        assert tokenizer.encode(prompt, False) == tokenizer.hf.encode(expected)


def test_another_field_than_the_content_is_continued_as_in_transformers(tmp_path):
    stub_folder(tmp_path)
    tokenizer, chat = (
        load_tokenizer(tmp_path),
        [{"role": "assistant", "content": "Once", "reasoning_content": "So"}],
    )
    source = "{{ messages[0].reasoning_content }}|{{ messages[0].content }}."
    options = {"add_generation_prompt": False, "continue_final_message": "reasoning_content"}
    expected = tokenizer.hf.apply_chat_template(
        chat, chat_template=source, tokenize=False, **options
    )
    assert ChatTemplate(tokenizer).render(chat, source=source, **options) == expected


def test_a_script_may_give_functions_as_tools(tmp_path):
    def weather(city: str):
        """Says the weather.

        Args:
            city: Where.
        """

    stub_folder(tmp_path)
    template, source = ChatTemplate(load_tokenizer(tmp_path)), "{{ tools[0].function.name }}"
    assert template.render(HI, tools=[weather], source=source) == "weather"
