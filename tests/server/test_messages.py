import anthropic
import pytest
from anthropic.types import Message, ModelInfo

from benchmarks.lib.live_server import HI, MODEL, WEATHER
from nibble.engine.ipc.protocol import EngineOutputs, SchedulerStats
from tests.server.servers import AGENT_REPLY, hermes_call

TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
REQUEST = {"model": MODEL, "messages": HI, "max_tokens": 500}


def prompt_of(served):
    return served.client.decode(served.engine.requests[-1].prompt_token_ids)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls_become_blocks(agent, stream):
    if stream:
        with agent.anthropic().messages.stream(**REQUEST, tools=TOOLS) as events:
            answer = events.get_final_message()
    else:
        answer = Message.model_validate(agent.post("/v1/messages", **REQUEST, tools=TOOLS).json())
    thought, text, *calls = answer.content
    assert (thought.thinking.strip(), text.text.strip()) == ("Two cities.", "Looking.")
    assert [(call.name, call.input["city"]) for call in calls] == [
        ("weather", "Oslo"),
        ("weather", "Rome"),
    ]
    assert (answer.stop_reason, answer.usage.output_tokens) == ("tool_use", len(AGENT_REPLY) + 1)


def test_blocks_can_be_sent_back_with_tool_results(agent):
    content = agent.post("/v1/messages", **REQUEST, tools=TOOLS).json()["content"]
    call_id = content[-1]["id"]
    rain = [{"type": "text", "text": "Rain"}]
    reply = [
        {"type": "tool_result", "tool_use_id": call_id, "content": rain},
        {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}},
    ]
    chat = {
        "model": MODEL,
        "messages": [
            *HI,
            {"role": "assistant", "content": content},
            {"role": "user", "content": reply},
        ],
        "system": [{"type": "text", "text": "Be brief"}],
        "thinking": {"type": "disabled"},
        "tools": TOOLS,
    }
    messages = agent.anthropic().messages
    answer = messages.create(**chat, max_tokens=1)
    prompt = prompt_of(agent)
    for piece in ["system\nBe brief", "thinking=False", "Two cities.", f"result={call_id}", "Rome"]:
        assert piece in prompt
    assert "tool\nRain<|im_end|>\n<|im_start|>user\nSo?" in prompt
    assert messages.count_tokens(**chat).input_tokens == answer.usage.input_tokens


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, ("Hello!", "end_turn", None)),
        ({"max_tokens": 2}, ("He", "max_tokens", None)),
        ({"stop_sequences": ["lo"]}, ("Hel", "stop_sequence", "lo")),
    ],
)
def test_the_stop_reason_is_anthropics(served, body, expected):
    answer = served.anthropic().messages.create(**REQUEST | body)
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == expected


def test_a_call_that_is_cut_short_is_still_a_valid_block(agent):
    cut = AGENT_REPLY.index("Oslo") + 2
    answer = agent.post("/v1/messages", **REQUEST | {"max_tokens": cut}, tools=TOOLS).json()
    assert (answer["content"][-1]["input"], answer["stop_reason"]) == ({}, "max_tokens")


def test_a_last_turn_of_the_assistants_is_continued(served):
    served.post(
        "/v1/messages", **REQUEST | {"messages": [*HI, {"role": "assistant", "content": "A"}]}
    )
    assert prompt_of(served).endswith("assistant\nA")


def test_cached_tokens_are_counted_apart_from_the_other_input(served):
    engine = served.engine
    engine.reply = lambda request: (
        engine.inject(EngineOutputs(SchedulerStats(), scheduled={request.id: 16})) or "Hi"
    )
    usage = served.post("/v1/messages", **REQUEST).json()["usage"]
    prompt = len(engine.requests[0].prompt_token_ids)
    assert (usage["cache_read_input_tokens"], usage["input_tokens"]) == (16, prompt - 16)
    assert served.chat().json()["usage"]["prompt_tokens_details"] == {"cached_tokens": 16}


def test_errors_have_anthropics_shape(served):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="text only") as refusal:
        served.anthropic().messages.create(
            **REQUEST | {"messages": [{"role": "user", "content": [image]}]}
        )
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "invalid_request_error"


def test_claude_codes_billing_note_does_not_make_each_prompt_new(served):
    for number in range(2):
        texts = [f"x-anthropic-billing-header: cch={number};", "Be brief"]
        served.post("/v1/messages", **REQUEST, system=[{"type": "text", "text": t} for t in texts])
        assert prompt_of(served).startswith("<|im_start|>system\nBe brief<|im_end|>")


def with_result(content, **fields):
    used = {"type": "tool_use", "id": "t1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": content, **fields}
    turns = [{"role": "assistant", "content": [used]}, {"role": "user", "content": [result]}]
    return REQUEST | {"messages": [*HI, *turns], "tools": TOOLS}


TEXT = [{"type": "text", "text": "alpha"}]
PDF = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ({"type": "tool_reference", "tool_name": "book_room"}, ["book_room"]),
        (
            {"type": "search_result", "source": "beta", "title": "gamma", "content": TEXT},
            ["alpha", "beta", "gamma"],
        ),
        (
            {"type": "document", "source": {"type": "text", "data": "alpha"}, "context": "beta"},
            ["alpha", "beta"],
        ),
        ({"type": "document", "source": {"type": "content", "content": TEXT}}, ["alpha"]),
    ],
)
def test_blocks_of_text_reach_the_model_from_a_result_or_a_turn(served, block, words):
    for body in (
        with_result([block]),
        REQUEST | {"messages": [{"role": "user", "content": [block]}]},
    ):
        assert served.post("/v1/messages", **body).status_code == 200
        assert all(word in prompt_of(served) for word in words)


@pytest.mark.parametrize("block", [{"type": "image", "source": {"data": "JVBERi0="}}, PDF])
def test_media_becomes_a_note_in_a_result_and_is_refused_in_a_turn(served, block):
    served.post("/v1/messages", **with_result([*TEXT, block]))
    assert "alpha\n[The tool's result had" in prompt_of(served) and "JVB" not in prompt_of(served)
    turn = {"messages": [{"role": "user", "content": [block]}]}
    assert "text only" in served.post("/v1/messages", **REQUEST | turn).json()["error"]["message"]


def test_the_model_learns_that_a_result_is_an_error(served):
    served.post("/v1/messages", **with_result("No such city", is_error=True))
    assert "tool\nError: No such city" in prompt_of(served)


def test_anthropics_client_gets_its_own_model_list(served):
    models = served.anthropic().models
    page = models.list()
    (card,) = (ModelInfo.model_validate(one.to_dict()) for one in page)
    assert (card.id, card.max_input_tokens, page.has_more) == (MODEL, 1024, False)
    assert models.retrieve(MODEL).created_at == card.created_at
    assert "display_name" not in served.http.get("/v1/models").text


def test_a_tool_needs_no_schema_and_its_examples_are_shown(served):
    tools = [{"name": "clock"}, TOOLS[0] | {"input_examples": [{"city": "Bergen"}]}]
    served.post("/v1/messages", **REQUEST, tools=tools)
    assert "clock" in prompt_of(served) and "Bergen" in prompt_of(served)


def test_text_below_the_billing_header_is_kept(served):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1;\nBe brief"}]
    served.post("/v1/messages", **REQUEST, system=system)
    assert prompt_of(served).startswith("<|im_start|>system\nBe brief<|im_end|>")


def test_a_bare_newline_in_a_string_does_not_cost_the_arguments(served):
    served.engine.reply = hermes_call("weather", {"city": "a\nb"}).replace("\\n", "\n")
    (call,) = served.post("/v1/messages", **REQUEST, tools=TOOLS).json()["content"]
    assert call["input"] == {"city": "a\nb"}
