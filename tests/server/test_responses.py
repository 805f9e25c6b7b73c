import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from benchmarks.lib.live_server import MODEL, WEATHER, until
from nibble.engine.ipc.protocol import EngineOutputs, RequestFailure, SchedulerStats

TOOLS = [{"type": "function", **WEATHER, "strict": False}]


def prompt_of(served):
    return served.client.decode(served.engine.requests[-1].prompt_token_ids)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls_become_items(agent, stream):
    responses, request = agent.openai().responses, {"model": MODEL, "input": "Hi", "tools": TOOLS}
    if stream:
        with responses.stream(**request) as events:
            answer = events.get_final_response()
    else:
        answer = responses.create(**request)
    thought, _, *calls = answer.output
    assert [item.type for item in answer.output] == ["reasoning", "message"] + ["function_call"] * 2
    assert (thought.content[0].text.strip(), answer.output_text.strip()) == (
        "Two cities.",
        "Looking.",
    )
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Rome"]
    assert answer.status == "completed"
    assert answer.usage.output_tokens_details.reasoning_tokens == len(thought.content[0].text)


def test_every_event_is_valid_and_the_deltas_add_up_to_the_items(agent):
    text = agent.post("/v1/responses", input="Hi", tools=TOOLS, stream=True).text
    events = [json.loads(event.split("\ndata: ")[1]) for event in text.split("\n\n")[:-1]]
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for item in output:
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])


def test_output_items_can_be_sent_back_as_input(agent):
    output = agent.post("/v1/responses", input="Hi", tools=TOOLS).json()["output"]
    call_id = output[-1]["call_id"]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        *output,
        {"type": "function_call_output", "call_id": call_id, "output": "Rain"},
    ]
    tools = [*TOOLS, {"type": "web_search"}]
    body = {"instructions": "Be brief", "reasoning": {"effort": "high"}, "tools": tools}
    assert agent.post("/v1/responses", input=items, **body).json()["tools"] == TOOLS
    prompt = prompt_of(agent)
    assert prompt.count("<|im_start|>assistant") == 2  # one turn of history, and the new one
    for piece in ["system\nBe brief", "effort=high", "Two cities.", "Looking.", "tool\nRain"]:
        assert piece in prompt
    assert prompt.count("call=") == 2 and f"result={call_id}" in prompt


def test_a_response_that_is_cut_short_says_so(served):
    request = {"model": MODEL, "input": "Hi", "max_output_tokens": 2}
    whole = Response.model_validate(served.post("/v1/responses", **request).json())
    with served.openai().responses.stream(**request) as events:
        streamed = events.get_final_response()
    for answer in (whole, streamed):
        assert (answer.status, answer.output_text) == ("incomplete", "He")
        assert answer.incomplete_details.reason == "max_output_tokens"


def test_a_text_format_or_a_named_tool_becomes_a_grammar(served):
    form = {"type": "json_schema", "name": "answer", "schema": {"const": "marked"}}
    served.post("/v1/responses", input="Hi", text={"format": form})
    named = {"type": "function", "name": "weather"}
    served.post("/v1/responses", input="Hi", tools=TOOLS, tool_choice=named)
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    served.post("/v1/responses", input="Hi", tools=TOOLS, tool_choice=allowed)
    first, second, third = (request.sampling.grammar.source for request in served.engine.requests)
    assert "marked" in first and "weather" in second and "weather" in third


def test_a_failure_inside_a_stream_raises_in_the_sdk(served):
    engine = served.engine
    engine.running.clear()

    def fail_after_a_token(request):
        engine.inject(EngineOutputs(SchedulerStats(), tokens={request.id: [*b"Hello"]}))
        return ""

    engine.reply = fail_after_a_token
    events = served.openai().responses.create(model=MODEL, input="Hi", stream=True)
    engine.inject(
        EngineOutputs(
            SchedulerStats(),
            errors={engine.requests[0].id: RequestFailure("the logits are not finite")},
        )
    )
    with pytest.raises(openai.APIError, match="not finite"):
        list(events)
    until(lambda: engine.aborted)
