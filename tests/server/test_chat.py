import json
import re

import pytest

from benchmarks.lib.live_server import HI, MODEL, WEATHER
from nibble.engine.ipc.protocol import ThinkingBudget
from tests.server.servers import frames, hermes_call

TOOLS = [{"type": "function", "function": WEATHER}]


def prompt_of(served):
    return served.client.decode(served.engine.requests[-1].prompt_token_ids)


def test_a_chat_goes_through_the_template_and_may_fill_the_context(served):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    answer = served.openai().chat.completions.create(model=MODEL, messages=parts)
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello!")
    assert (answer.object, choice.finish_reason) == ("chat.completion", "stop")
    assert prompt_of(served) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert served.engine.requests[0].sampling.max_tokens == 1024 - answer.usage.prompt_tokens


def test_each_streamed_choice_opens_with_its_role_and_ends_once(served):
    chunks = frames(served.chat(stream=True, n=2))
    assert {chunk["object"] for chunk in chunks} == {"chat.completion.chunk"}
    for index in range(2):
        own = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == index]
        assert own[0]["delta"] == {"role": "assistant", "content": ""}
        assert "".join(choice["delta"]["content"] for choice in own) == "Hello!"
        assert [c["finish_reason"] for c in own if c["finish_reason"]] == ["stop"]


def test_logprobs_spell_each_token_in_bytes(served):
    served.engine.reply = "é"
    body = {"logprobs": True, "top_logprobs": 2, "max_tokens": 2}
    content = served.chat(**body).json()["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in content for byte in entry["bytes"]).decode() == "é"
    assert [top["logprob"] for top in content[0]["top_logprobs"]] == [-0.5, -1.5]
    streamed = [f["choices"][0]["logprobs"] for f in frames(served.chat(**body, stream=True))]
    assert [entry for part in streamed if part for entry in part["content"]] == content


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_parallel_calls_come_apart(agent, stream):
    completions, request = agent.openai().chat.completions, {"messages": HI, "tools": TOOLS}
    if stream:
        strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
        with completions.stream(model=MODEL, messages=HI, tools=strict) as events:
            answer = events.get_final_completion()
    else:
        answer = completions.create(model=MODEL, **request)
    (choice,) = answer.choices
    message = choice.message
    assert message.reasoning.strip() == message.reasoning_content.strip() == "Two cities."
    assert (message.content.strip(), choice.finish_reason) == ("Looking.", "tool_calls")
    calls = [
        (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls
    ]
    assert calls == [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
    assert len({call.id for call in message.tool_calls}) == 2


def test_the_options_of_a_turn_reach_the_parser(agent):
    def message(**body):
        return agent.chat(tools=TOOLS, **body).json()["choices"][0]["message"]

    assert len(message(parallel_tool_calls=False)["tool_calls"]) == 1
    assert "tool_calls" not in message(tool_choice="none")
    assert message(include_reasoning=False)["reasoning"] is None
    assert not any(request.sampling.grammar for request in agent.engine.requests[1:])
    message(tool_choice={"type": "function", "function": {"name": "weather"}})
    assert "weather" in agent.engine.requests[-1].sampling.grammar.source


def test_an_answer_can_be_sent_back_as_history(agent):
    message = agent.chat(tools=TOOLS).json()["choices"][0]["message"] | {"content": None}
    call_id = message["tool_calls"][0]["id"]
    result = {"role": "tool", "tool_call_id": call_id, "content": "Rain"}
    assert agent.chat([*HI, message, result], tools=TOOLS).status_code == 200
    prompt = prompt_of(agent)
    assert f"call={call_id}" in prompt and f"result={call_id}" in prompt and "None" not in prompt


def test_a_request_outranks_the_servers_template_defaults(serve, agent):
    served = serve(
        {"chat_template": agent.client.template.source},
        default_chat_template_kwargs={"enable_thinking": False},
        exclude_tools_when_tool_choice_none=True,
    )
    for body, opening in [
        ({}, "thinking=False\n<"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "thinking=True\n<"),
        ({"reasoning_effort": "low"}, "thinking=True\neffort=low\n<"),
        ({"tools": TOOLS}, "tools="),
        ({"tools": TOOLS, "tool_choice": "none"}, "thinking=False\n<"),
    ]:
        served.chat(**body)
        assert prompt_of(served).startswith(opening)


def test_the_last_message_can_be_continued_and_echoed(served):
    messages = [*HI, {"role": "assistant", "content": "Well: "}]
    answer = served.chat(messages, continue_final_message=True, echo=True).json()
    assert prompt_of(served).rstrip().endswith("assistant\nWell:")
    assert answer["choices"][0]["message"]["content"] == "Well: Hello!"


PATCH = '*** Begin Patch\n+say "hi" 🙂\\\n*** End Patch\n'
CUSTOM = {"type": "custom", "custom": {"name": "patch", "description": "Edits files"}}


def streamed_deltas(response):
    return [chunk["choices"][0]["delta"] for chunk in frames(response)]


def test_a_custom_tool_is_called_with_text_and_comes_back_in_the_history(served):
    served.engine.reply = hermes_call("patch", {"input": PATCH}) + hermes_call("weather", {})
    request = {"model": MODEL, "messages": HI, "tools": [CUSTOM, *TOOLS]}
    message = served.openai().chat.completions.create(**request).choices[0].message
    custom, function = message.tool_calls
    assert (custom.type, custom.custom.name, custom.custom.input) == ("custom", "patch", PATCH)
    assert (function.type, function.function.arguments) == ("function", "{}")
    assert "Edits files" in prompt_of(served)

    deltas = streamed_deltas(served.chat(tools=request["tools"], stream=True))
    pieces = [c["custom"] for d in deltas for c in d.get("tool_calls", ()) if c["index"] == 0]
    assert "".join(piece["input"] for piece in pieces) == PATCH

    results = [{"role": "tool", "tool_call_id": c.id, "content": "Ok"} for c in message.tool_calls]
    choice = {"type": "custom", "custom": {"name": "patch"}}
    served.chat([*HI, message.to_dict(), *results], tools=[CUSTOM], tool_choice=choice)
    assert "*** Begin Patch" in prompt_of(served)
    assert "patch" in served.engine.requests[-1].sampling.grammar.source


def test_legacy_functions_get_a_legacy_function_call(agent):
    request = {"model": MODEL, "messages": HI, "functions": [WEATHER]}
    (choice,) = agent.openai().chat.completions.create(**request).choices
    call = choice.message.function_call
    assert (call.name, call.arguments) == ("weather", '{"city": "Oslo"}')
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)

    deltas = streamed_deltas(agent.chat(functions=[WEATHER], stream=True))
    assert (
        "".join(d.get("function_call", {}).get("arguments", "") for d in deltas) == call.arguments
    )

    result = {"role": "function", "name": "weather", "content": "Rain"}
    history = [*HI, choice.message.to_dict(), result]
    agent.chat(history, functions=[WEATHER], function_call={"name": "weather"})
    assert all(
        piece in prompt_of(agent) for piece in ("call=call_1", "result=call_1", "tool\nRain")
    )
    assert agent.engine.requests[-1].sampling.grammar


def test_an_image_in_a_tools_result_becomes_a_note(agent):
    message = agent.chat(tools=TOOLS, parallel_tool_calls=False).json()["choices"][0]["message"]
    parts = [{"type": "text", "text": "Map:"}, {"type": "image_url", "image_url": {"url": "x"}}]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": parts}
    assert agent.chat([*HI, message, result], tools=TOOLS).status_code == 200
    assert "Map:\n[The tool's result had image content here. It was left out" in prompt_of(agent)


@pytest.mark.parametrize(
    "body",
    [{"regex": "marked"}, {"json_schema": '{"const": "marked"}'}, {"ebnf": 'root ::= "marked"'}],
)
def test_sglangs_constraints_become_a_grammar(served, body):
    assert served.chat(**body).status_code == served.complete(**body).status_code == 200
    assert all("marked" in request.sampling.grammar.source for request in served.engine.requests)


def test_allowed_token_ids_reach_the_engine(served):
    served.chat(allowed_token_ids=[5, 7])
    served.chat(allowed_token_ids=[])
    assert [r.sampling.allowed_token_ids for r in served.engine.requests] == [[5, 7], []]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("length", [2000, 200_000])  # the longer is not tokenized to its end
def test_an_overflow_has_the_words_that_clients_compact_a_conversation_for(served, path, length):
    messages = [{"role": "user", "content": "x" * length}]
    response = served.post(path, messages=messages, input=messages, max_tokens=1)
    message = response.json()["error"]["message"]
    assert response.status_code == 400 and "context_length_exceeded" in message
    assert "This model's maximum context length is 1024" in message
    count = re.search(r"prompt is too long: (\d+) tokens > 1023 maximum", message)[1]
    assert int(count) == pytest.approx(length, rel=0.05)


def test_stop_strings_spare_the_reasoning(served):
    served.engine.reply = "<think>Problem: add.</think>\n\nIt is 12.Problem: next"
    choice, other = served.chat(stop=["Problem:"], n=2).json()["choices"]
    assert choice["message"] == other["message"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == (
        "Problem: add.",
        "It is 12.",
    )
    assert choice["stop_reason"] == "Problem:"


def test_bad_words_reach_the_engine_with_and_without_a_space(served):
    served.chat(bad_words=[" no"])
    served.complete(bad_words=["no"])
    for request in served.engine.requests:
        assert list(map(bytes, request.sampling.bad_words_token_ids)) == [b" no", b"no"]


def test_a_thinking_budget_reaches_the_engine_unless_it_cannot_matter(served):
    served.chat(thinking_token_budget=5)
    served.post("/v1/responses", input="Hi", thinking_token_budget=5)
    for budget in (5, 100):
        thinking = {"type": "enabled", "budget_tokens": budget}
        served.post("/v1/messages", messages=HI, max_tokens=100, thinking=thinking)
    served.chat(thinking_token_budget=-1)
    expected = ThinkingBudget(5, "<think>", "</think>", list(b"</think>"))
    budgets = [request.sampling.thinking_budget for request in served.engine.requests]
    assert budgets == [expected, expected, expected, None, None]


def test_a_completions_thinking_budget_follows_each_prompt(served):
    prompts = ["Hi", "Hi<think>", "Hi<think></think>"]
    for given in (prompts, [list(prompt.encode()) for prompt in prompts]):
        served.engine.requests.clear()
        served.complete(given, thinking_token_budget=5)
        budgets = [request.sampling.thinking_budget for request in served.engine.requests]
        assert [budget and budget.start for budget in budgets] == ["<think>", "", None]
