"""previous_response_id, item_reference and the routes of stored responses."""

import openai
import pytest

from benchmarks.lib.live_server import MODEL, WEATHER

PATH = "/v1/responses"
TOOLS = [{"type": "function", **WEATHER}]
HI = {"role": "user", "content": "Hi"}


def last_prompt(served):
    return served.engine.requests[-1].prompt_token_ids


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_conversation_gives_the_prompt_that_resending_it_gives(agent, stream):
    responses = agent.openai().responses
    first = responses.create(
        model=MODEL, input="Hi", tools=TOOLS, instructions="Old", stream=stream
    )
    first = list(first)[-1].response if stream else first
    assert responses.retrieve(first.id) == first
    output = [item.to_dict() for item in first.output]
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"}
        for call in output[-2:]
    ]
    agent.engine.reply = "Wet."
    resent = agent.post(PATH, input=[HI, *output, *results]).json()
    expected = last_prompt(agent)

    second = agent.post(PATH, input=results, previous_response_id=first.id).json()
    assert (last_prompt(agent), second["previous_response_id"]) == (expected, first.id)
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    agent.post(PATH, input=[HI, {"id": output[0]["id"]}, *references[1:], *results])
    assert last_prompt(agent) == expected
    count = responses.input_tokens.count(input=results, previous_response_id=first.id)
    assert count.input_tokens == len(expected)

    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    assert agent.post(PATH, input=references).status_code == 400
    agent.post(PATH, input=[HI, *output, *results, *resent["output"], HI])
    expected = last_prompt(agent)
    assert agent.post(PATH, input="Hi", previous_response_id=second["id"]).status_code == 200
    assert last_prompt(agent) == expected


def test_store_false_keeps_nothing(served):
    body = served.post(PATH, input="Hi", store=False).json()
    assert body["store"] is False
    assert served.http.get(f"{PATH}/{body['id']}").status_code == 404
    assert served.http.delete(f"{PATH}/{body['id']}").status_code == 404
    error = served.post(PATH, input="Hi", previous_response_id=body["id"]).json()["error"]
    assert error["param"] == "previous_response_id" and body["id"] in error["message"]


def test_the_store_and_what_a_request_loads_from_it_are_bounded(serve):
    served = serve(max_stored_response_bytes=10_000, max_body_bytes=20_000)
    bodies = [served.post(PATH, input="x" * 500).json() for _ in range(8)]
    kept = [served.http.get(f"{PATH}/{body['id']}").status_code == 200 for body in bodies]
    assert kept == sorted(kept) and 1 <= sum(kept) <= 4
    references = [{"id": bodies[-1]["output"][0]["id"]}] * 200
    assert served.post(PATH, input=references).status_code == 413
    too_large = served.post(PATH, input="x" * 10_000, truncate_prompt_tokens=8).json()
    assert too_large["store"] is False
