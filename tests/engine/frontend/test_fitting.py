"""Each part of a conversation reaches the prompt, whatever the template's limits."""

import copy
import json
import re

import pytest

from benchmarks.lib.tiny import CHAT_TEMPLATE
from nibble.engine.errors import RequestError
from nibble.engine.frontend.text.chat_template import ChatTemplate
from nibble.engine.frontend.text.tokenizer_loader import load_tokenizer
from tests.engine.frontend.templates import (
    ALTERNATING,
    NAMED_BY_ID,
    SIGNATURES,
    SMALL_TEMPLATES,
    STRICT,
    TAGGED,
    real_templates,
)
from tests.stub import stub_folder

TEXT = {"type": "string"}
CUTS_AT_THINK = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}|{% endfor %}"
ADDRESS = {"type": "object", "properties": {"zip": TEXT}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*names, content=None, arguments="{}", **fields):
    made = [{"id": f"id_{n}", "function": {"name": n, "arguments": arguments}} for n in names]
    return say("assistant", content, tool_calls=made, **fields)


def result(name, content):
    return say("tool", content, tool_call_id=f"id_{name}")


ASK = say("user", "Go")


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    template = ChatTemplate(load_tokenizer(stub_folder(tmp_path_factory.mktemp("model"))))

    def render(source, *messages, **options):
        sent = copy.deepcopy([messages, options])
        prompt = template.render(messages, source=source, **options)
        assert [messages, options] == sent
        return prompt

    return render


@pytest.fixture
def declared(render):
    """The description and the signature that SIGNATURES shows for a tool's schema."""

    def declared(properties, **keywords):
        schema = {"type": "object", "properties": properties, **keywords}
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        description, signature, *_ = render(SIGNATURES, ASK, tools=[tool]).split("|")
        return signature, json.loads(description.partition("Schema: ")[2] or "{}")

    return declared


def test_leading_system_and_developer_messages_become_one(render):
    prompt = render(SIGNATURES, say("system", "One"), say("developer", "Two"), ASK)
    assert prompt == "rules: One\n\nTwo|user: Go|"
    assert render(ALTERNATING, say("system", "One"), ASK) == "user: One\n\nGo|"


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_system_message_stays_where_it_is(render, role):
    chat = [ASK, say("assistant", "Done"), say(role, "Rule")]
    assert render(CHAT_TEMPLATE, *chat).count("<|im_start|>system\nRule<|im_end|>") == 1
    assert render(TAGGED, *chat).endswith("user\n[System message]\nRule<|im_end|>")
    for source in (SIGNATURES, STRICT, ALTERNATING):
        assert render(source, *chat) == "user: Go|assistant: Done|user: [System message]\nRule|"


@pytest.mark.parametrize("source", [*SMALL_TEMPLATES.values(), *real_templates()], ids=lambda s: "")
@pytest.mark.parametrize("reasoning", [None, "Hmm"])
def test_a_late_system_message_leaves_the_cached_prefix_alone(render, source, reasoning):
    source = source if isinstance(source, str) else source.read_text()
    chat = [say("system", "First"), ASK, calls("a", reasoning=reasoning), result("a", "Rainy")]
    for earlier, last_word in [(chat[:2], "Go"), (chat, "Rainy")]:
        before = render(source, *earlier)
        after = render(source, *earlier, say("developer", "Rule"))
        cached = before[: before.rindex(last_word) + len(last_word)]
        assert after.startswith(cached)
        assert "Rule" in after[len(cached) :]


def test_roles_are_made_to_alternate_where_the_template_demands_it(render):
    chat = [say("assistant", "Hello"), ASK, say("user", "Now")]
    assert render(ALTERNATING, *chat) == "user: |assistant: Hello|user: Go\n\nNow|"
    assert render(SIGNATURES, *chat) == "assistant: Hello|user: Go|user: Now|"
    prompt = render(STRICT, ASK, calls("a"), result("a", "Rainy"), ASK)
    assert prompt.endswith("|assistant: (no reply)|user: Go|")


def test_parallel_calls_are_shown_one_by_one_with_their_own_results(render):
    prompt = render(SIGNATURES, ASK, calls("a", "b"), result("b", "Noon"), result("a", "Rainy"))
    assert prompt == "user: Go|to a: {}|from a: Rainy|to b: {}|from b: Noon|"


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([calls("a", "b"), result("b", "B"), result("a", "A")], ["A", "B"]),
        ([calls("a"), calls("b"), result("b", "B"), result("a", "A")], ["A", "B"]),
        ([calls("a", "b"), result("b", "B")], ["(no result)", "B"]),
        ([calls("a", "b"), result("b", "B"), say("user", "Wait"), result("a", "A")], ["A", "B"]),
        ([calls("a", "b"), say("tool", "B", name="b"), say("tool", "A")], ["A", "B"]),
        ([calls("a", "a"), result("a", "1"), result("a", "2")], ["1", "2"]),
        ([calls("a", "b"), result("a", "1"), result("b", "B"), result("a", "2")], ["1\n\n2", "B"]),
    ],
)
def test_results_stand_in_the_order_of_their_calls(render, history, expected):
    assert re.findall(r"tool\n([^<]*)", render(TAGGED, ASK, *history)) == expected


def test_a_result_is_never_credited_to_another_call(render):
    prompt = render(SIGNATURES, ASK, calls("a"), say("user", "Next"), calls("b"), result("a", "A"))
    assert prompt.endswith("to b: {}|user: [Result of the tool a]\nA|")
    assert render(SIGNATURES, ASK, result("a", "A")) == "user: Go|user: [Result of a tool]\nA|"


def test_reasoning_and_text_beside_a_call_are_both_shown(render):
    chat = [ASK, calls("a", content="Looking", reasoning="Hmm"), result("a", "A")]
    assert "(Hmm)Looking<call a>" in render(TAGGED, *chat)
    assert "|(Hmm\n\nLooking)|to a" in render(SIGNATURES, *chat)
    assert "|assistant: Hmm\n\nLooking<" in render(NAMED_BY_ID, *chat)
    for source in SMALL_TEMPLATES.values():  # once it is answered, only the reasoning may go
        prompt = render(source, *chat, say("assistant", "Done"), ASK)
        assert ("Looking" in prompt, "Hmm" in prompt) == (True, False)


def test_a_switch_that_changes_what_a_template_shows_is_probed_too(render):
    source = TAGGED.replace("if m.reasoning_content", "if thinking and m.reasoning_content")
    chat = [ASK, calls("a", reasoning="Hmm"), result("a", "A")]
    assert "(Hmm)<call a>" in render(source, *chat, variables={"thinking": True})
    assert "\nHmm<call a>" in render(source, *chat, variables={"thinking": False})


@pytest.mark.parametrize("arguments", ['{"text": "A long', "[1, 2]", "7", "go", r'{"a": "\ud800"}'])
def test_arguments_that_are_not_an_object_are_shown_as_they_came(render, arguments):
    chat = [ASK, calls("a", arguments=arguments), result("a", "Unreadable")]
    assert f"<call a arguments={arguments}>" in render(TAGGED, *chat)
    assert f"<a{arguments}" in render(STRICT, *chat)


def test_a_template_that_prints_arguments_bare_gets_json(render):
    source = NAMED_BY_ID.replace(" | tojson }}>", " }}>")
    assert '{"on": true}' in render(source, ASK, calls("a", arguments={"on": True}))


def test_foreign_ids_take_the_form_that_the_template_needs(render):
    chat = [ASK, calls("a"), result("a", "A"), calls("b", "c"), result("c", "C"), result("b", "B")]
    pattern = r"functions\.(\w:\d)"
    assert " ".join(re.findall(pattern, render(NAMED_BY_ID, *chat))) == "a:0 a:0 b:1 c:2 b:1 c:2"
    numbering = NAMED_BY_ID.replace(
        "{{ c.id }}", "functions.{{ c.function.name }}:{{ loop.index0 }}"
    )
    assert " ".join(re.findall(pattern, render(numbering, *chat))) == "a:0 a:0 b:0 c:1 b:0 c:1"
    assert re.search(r"<a\{\}(\w{9})>\|tool: A\1\|", render(STRICT, *chat))


def test_a_template_without_tools_gets_them_as_text(render):
    tools = [{"type": "function", "function": {"name": "a"}}]
    chat = [ASK, calls("a", arguments='{"x": 1}'), result("a", "A")]
    assert render(ALTERNATING, *chat, tools=tools, variables={"documents": [{"text": "D"}]}) == (
        'user: Use these documents:\n{"text": "D"}\n\n'
        f"You can call these tools:\n{json.dumps(tools[0])}\n\nGo|"
        'assistant: [{"name": "a", "arguments": {"x": 1}}]|user: [Result of the tool a]\nA|'
    )
    granite = "{{ 'Begin calls with <|tool_call|>' if tools }}" + CHAT_TEMPLATE
    assert '\n<|tool_call|>[{"name": "a"' in render(granite, *chat)


def test_a_template_that_prints_json_gets_schemas_unchanged(render):
    schema = {"properties": {"to": {"$ref": "#/$defs/A"}}, "$defs": {"A": ADDRESS}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    assert render(TAGGED, ASK, tools=[tool]).startswith(json.dumps(tool))


@pytest.mark.parametrize(
    ("schema", "shown", "described"),
    [
        (ADDRESS, "(zip: string; )", None),
        ({"$ref": "#/$defs/A"}, "(zip: string; )", None),
        (
            {"allOf": [{"$ref": "#/$defs/A"}, {"properties": {"no": TEXT}}]},
            "(zip: string; no: string; )",
            None,
        ),
        (
            {"anyOf": [{"$ref": "#/$defs/A"}, {"type": "null"}]},
            "(zip: string; )",
            {"type": ["object", "null"]},
        ),
        ({"oneOf": [TEXT, ADDRESS]}, "(zip: string; )", {"oneOf": [TEXT, ADDRESS]}),
        (
            {"type": "integer", "enum": [1, 2], "default": 1},
            "integer = 1",
            {"enum": [1, 2], "default": 1},
        ),
        ({"const": "a", "default": None}, "string = null", {"enum": ["a"]}),
        ({"$ref": "other.json"}, "any", {"$ref": "other.json"}),
        (TEXT | {"title": "To", "pattern": "a+"}, "string", {"pattern": "a+"}),
        (ADDRESS | {"type": "string"}, "string", {"properties": {"zip": TEXT}}),
        (
            {"allOf": [TEXT | {"pattern": "a"}, {"pattern": "b"}]},
            "string",
            {"pattern": "b", "allOf": [{"pattern": "a"}]},
        ),
        (True, "any", None),
    ],
)
def test_what_a_signature_cannot_say_joins_the_description(declared, schema, shown, described):
    signature, rest = declared({"to": schema}, **{"$defs": {"A": ADDRESS}})
    assert signature == f"f(to: {shown}; )"
    assert rest.get("properties", {}).get("to") == described


def test_a_reference_keeps_both_descriptions(declared):
    to = {"$ref": "#/$defs/A", "description": "Where to."}
    _, rest = declared({"to": to}, **{"$defs": {"A": ADDRESS | {"description": "An address."}}})
    assert rest == {"properties": {"to": {"description": "Where to. An address."}}}


def test_recursive_and_exponential_references_end(declared):
    node = {"type": "object", "properties": {"next": {"$ref": "#/definitions/Node"}}}
    signature, rest = declared({"head": {"$ref": "#/definitions/Node"}}, definitions={"Node": node})
    assert signature == "f(head: (next: any; ); )"
    assert rest["definitions"] == {"Node": node}

    def level(depth):
        return dict.fromkeys("ab", {"$ref": f"#/$defs/{depth}"})  # noqa: RUF024

    levels = {str(depth): {"properties": level(depth + 1)} for depth in range(60)}
    assert len(declared(level(0), **{"$defs": levels})[0]) < 2**16


def test_a_schema_that_is_nested_too_deep_is_the_requests_error(tmp_path):
    schema = TEXT
    for _ in range(2000):
        schema = {"type": "array", "items": schema}
    template = ChatTemplate(load_tokenizer(stub_folder(tmp_path)))
    with pytest.raises(RequestError, match="nested too deep"):
        template.render(
            [ASK], tools=[{"function": {"name": "f", "parameters": schema}}], source=SIGNATURES
        )


def test_content_is_a_list_of_parts_for_a_template_that_takes_no_string(render):
    source = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    assert render(source, ASK) == "Go"


def test_a_message_that_cannot_be_shown_is_refused_by_name(render):
    with pytest.raises(RequestError, match="'Too long' with the role 'critic'"):
        render(SIGNATURES, ASK, say("critic", "Too long"))
    assert "critic\nToo long" in render(CHAT_TEMPLATE, ASK, say("critic", "Too long"))


def test_a_template_may_quote_a_message_and_remove_its_own_switches(render):
    source = (
        "{% for m in messages %}"
        "{{ m.content | replace('/no_think', '') | upper | tojson(ensure_ascii=true) }}{% endfor %}"
    )
    chat = [say("system", "/no_think"), say("user", '漢字漢字 "a"')]
    assert render(source, *chat) == '""' + json.dumps('漢字漢字 "A"')


@pytest.mark.parametrize("source", [CUTS_AT_THINK, *real_templates()], ids=lambda s: "")
def test_an_answer_that_mentions_a_marker_is_shown_whole(render, source):
    source = source if isinstance(source, str) else source.read_text()
    for answer in [
        "Close it with `</think>` and go on.",
        "For example:\n<think>\nHmm\n</think>\nYes",
        "It starts with <|channel|>final<|message|> there.",
    ]:
        assert answer in render(source, ASK, say("assistant", answer, reasoning=answer), ASK)
        assert answer in render(source, ASK, calls("a", reasoning=answer), result("a", "Rainy"))


@pytest.mark.parametrize("reply", ["<think>Hmm</think>Yes", "Hmm\n</think>Yes"])
def test_the_template_still_takes_the_reasoning_out_of_an_unparsed_reply(render, reply):
    assert render(CUTS_AT_THINK, ASK, say("assistant", reply), ASK) == "Go|Yes|Go|"


def test_names_are_shown_where_the_template_would_drop_them(render):
    chat = [say("user", "Go", name="Ann"), say("assistant", "Done", name="Bot"), ASK]
    assert render(ALTERNATING, *chat) == "user: [From Ann]\nGo|assistant: Done|user: Go|"
    prompt = render(ALTERNATING, *chat, say("assistant", "No", name="Critic"))
    assert "[From Bot]\nDone" in prompt and "[From Critic]\nNo" in prompt
    shows_names = "{% for m in messages %}{{ m.name or m.role }}: {{ m.content }}|{% endfor %}"
    assert render(shows_names, *chat) == "Ann: Go|Bot: Done|user: Go|"


def test_reasoning_parts_and_a_refusal_beside_text_arrive(render):
    parts = [{"type": "thinking", "thinking": "Hmm"}, {"type": "text", "text": "Partly"}]
    prompt = render(TAGGED, ASK, calls("a", content=parts, refusal="Not all"), result("a", "Rainy"))
    assert "(Hmm)Partly\n\nNot all<call a>" in prompt


def test_a_role_that_the_template_raises_at_is_named(render):
    with pytest.raises(RequestError, match=r"bad role.*'critic'"):
        render(TAGGED, ASK, say("critic", "No"))


def test_references_are_inlined_within_a_limit_for_all_tools_together(render):
    long = {"type": "object", "properties": {"k" * 3000: TEXT}}
    properties = {f"p{i}": {"$ref": "#/$defs/Long"} for i in range(20)}
    schema = {"type": "object", "properties": properties, "$defs": {"Long": long}}
    tools = [{"function": {"name": f"f{i}", "parameters": schema}} for i in range(30)]
    shown = render(SIGNATURES, ASK, tools=tools).split("//")[1:]
    counts = [each.count("k" * 3000) for each in shown]
    assert (counts[0], counts[-1]) == (20, 1)
