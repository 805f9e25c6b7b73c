"""The Responses API's tools other than plain functions, as Codex CLI sends them."""

import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.servers import hermes_call

PATH = "/v1/responses"
PATCH = '*** Begin Patch\n+say "hi" 🙂\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
CUSTOM = {"type": "custom", "name": "patch", "description": "Edits files", "format": GRAMMAR}
FIND = {"type": "function", "name": "find", "description": "Finds a note"}
NOTES = {"type": "namespace", "name": "mcp__notes", "description": "My notes", "tools": [FIND]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
HI = {"role": "user", "content": "Hi"}


def prompt_of(served):
    return served.client.decode(served.engine.requests[-1].prompt_token_ids)


def output_of(served, stream=False, **body):
    """The output items. A stream's events must be valid, and add up to them."""
    response = served.post(PATH, **{"input": "Hi", "stream": stream} | body)
    assert response.status_code == 200, response.text
    if not stream:
        return response.json()["output"]
    events = [json.loads(event.split("\ndata: ")[1]) for event in response.text.split("\n\n")[:-1]]
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for item in (item for item in output if "name" in item):
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        assert "".join(deltas) == item.get("input", item.get("arguments"))
    return output


@pytest.mark.parametrize("stream", [False, True])
def test_custom_and_namespaced_tools_reach_the_model_and_their_calls_come_back(served, stream):
    served.engine.reply = hermes_call("patch", {"input": PATCH}) + hermes_call(
        "mcp__notes__find", {}
    )
    patch, find = output = output_of(served, stream, tools=[CUSTOM, NOTES])
    for words in ("Edits files", "start: hunk+", "mcp__notes__find", "Finds a note", "My notes"):
        assert words in prompt_of(served)
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", PATCH)
    assert (find["type"], find["namespace"], find["name"]) == (
        "function_call",
        "mcp__notes",
        "find",
    )

    results = [
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done"},
        {
            "type": "function_call_output",
            "call_id": find["call_id"],
            "output": [{"type": "input_image"}],
        },
    ]
    output_of(served, input=[HI, *output, *results])  # the tools are no longer offered
    for words in ("Begin Patch", "mcp__notes__find", "tool\nDone", "image content"):
        assert words in prompt_of(served)


def test_tools_whose_joined_names_clash_stay_apart(served):
    tools = [FIND | {"name": "mcp__notes__find"}, NOTES, NOTES | {"name": "mail"}]
    names = ["mcp__notes__find", "mcp__notes__find_1", "mail__find", "mail.find", "find"]
    served.engine.reply = "".join(hermes_call(name, {}) for name in names)
    assert [(call.get("namespace"), call["name"]) for call in output_of(served, tools=tools)] == [
        (None, "mcp__notes__find"),
        ("mcp__notes", "find"),
        ("mail", "find"),
        ("mail", "find"),
        (None, "find"),  # it could be either
    ]
    assert "mcp__notes__find_1" in prompt_of(served)


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "custom", "name": "patch"}, "patch"),
        ({"type": "function", "name": "find"}, "mcp__notes__find"),
        ({"type": "allowed_tools", "mode": "required", "tools": [NOTES]}, "mcp__notes__find"),
    ],
)
def test_tool_choice_names_any_kind_of_tool(served, choice, name):
    output_of(served, tools=[CUSTOM, NOTES], tool_choice=choice)
    grammar = served.engine.requests[-1].sampling.grammar.source
    assert [tool for tool in ("patch", "mcp__notes__find") if tool in grammar] == [name]


@pytest.mark.parametrize("stream", [False, True])
def test_tools_that_a_search_or_an_item_adds_can_be_called(served, stream):
    served.engine.reply = hermes_call("tool_search", {"query": "notes"})
    (search,) = output_of(served, stream, tools=[SEARCH])
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "notes"})
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [NOTES]}
    added = {"type": "additional_tools", "role": "developer", "tools": [CUSTOM]}
    served.engine.reply = hermes_call("mcp__notes__find", {}) + hermes_call("patch", "text")
    find, patch = output_of(served, stream, input=[added, HI, search, found], tools=[SEARCH])
    assert (find["namespace"], patch["input"]) == ("mcp__notes", "text")


def test_items_between_calls_do_not_part_them_from_their_results(served):
    def call(id_):
        return {"type": "function_call", "call_id": id_, "name": "find", "arguments": "{}"}

    said = [{"role": "assistant", "content": word} for word in ("One", "Two")]
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
    results = [{"type": "function_call_output", "call_id": id_, "output": id_} for id_ in "ab"]
    output_of(served, input=[HI, said[0], call("a"), thought, said[1], call("b"), *results])
    assert "assistant\nOne\nTwo<|im_end|>\n<|im_start|>tool\na" in prompt_of(served)
    assert "thought=Hm" in prompt_of(served)


@pytest.mark.parametrize(
    "tool",
    [NOTES | {"tools": 3}, NOTES | {"tools": [NOTES]}, NOTES | {"name": []}, {"type": "custom"}],
)
def test_a_malformed_tool_is_refused_by_name(served, tool):
    response = served.post(PATH, input="Hi", tools=[tool])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tools")
