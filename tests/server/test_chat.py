import json

import pytest

from benchmarks.lib.live_server import HI, MODEL, WEATHER
from tests.server.servers import frames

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
