"""What a client sends through any of the three chat APIs reaches the engine's prompt."""

import random

import pytest
import tokenizers

from benchmarks.lib.live_server import HI
from tests.engine.frontend.templates import SMALL_TEMPLATES, real_templates
from tests.server.agent_conversations import Conversation
from tests.server.servers import stub_server
from tests.stub import stub_folder

END, END_ID = "<|im_end|>", 258
SMALL = [pytest.param(source, id=name) for name, source in SMALL_TEMPLATES.items()]


def prompt_ids(served, path, body):
    response = served.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return served.engine.requests[-1].prompt_token_ids


@pytest.mark.parametrize("template", [*SMALL, *real_templates()])
@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(3), id="few"),
        pytest.param(range(3, 25), id="many", marks=pytest.mark.slow),
    ],
)
def test_each_word_of_an_agents_conversation_reaches_the_prompt_in_order(serve, template, seeds):
    served = serve({"chat_template": str(template), "max_model_len": 2**15})
    for seed in seeds:
        conversation = Conversation(random.Random(seed))
        bodies = {
            "/v1/chat/completions": conversation.as_chat(),
            "/v1/responses": conversation.as_responses(),
            "/v1/messages": conversation.as_messages(),
        }
        for path, body in bodies.items():
            prompt = served.client.decode(prompt_ids(served, path, body))
            conversation.check(prompt, custom_tools=path != "/v1/messages")


@pytest.mark.parametrize("trusted", [False, True])
def test_a_users_control_token_is_text_in_every_route_but_completions(serve, trusted):
    served = serve({"trust_control_tokens": trusted})
    chat = {"messages": [{"role": "user", "content": f"a{END}b"}], "max_tokens": 1}
    ids = prompt_ids(served, "/v1/chat/completions", chat)
    assert ids.count(END_ID) == 1 + trusted
    assert prompt_ids(served, "/v1/messages", chat) == ids
    assert prompt_ids(served, "/v1/responses", {"input": f"a{END}b"}) == ids
    assert served.http.post("/tokenize", json=chat).json()["tokens"] == ids
    counted = served.http.post("/v1/messages/count_tokens", json=chat).json()
    assert counted["input_tokens"] == len(ids)
    assert prompt_ids(served, "/v1/completions", {"prompt": f"a{END}"}) == [97, END_ID]
    assert served.http.post("/tokenize", json={"prompt": END}).json()["tokens"] == [END_ID]


def test_tokenize_takes_every_conversation_that_chat_takes(serve):
    served = serve({"max_model_len": 2**15})
    conversation = Conversation(random.Random(0))
    conversation.tools[0].kind = "custom"
    body = conversation.as_chat()
    tokens = served.http.post("/tokenize", json=body).json()["tokens"]
    assert tokens == prompt_ids(served, "/v1/chat/completions", body)


def test_a_users_think_tag_does_not_make_the_reply_reasoning(tmp_path):
    path = str(stub_folder(tmp_path) / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(path)
    template = "{% for m in messages %}{{ m.content }}\nAssistant: {% endfor %}"
    chat = {"messages": [{"role": "user", "content": "What does <think> mean?"}]}
    with stub_server(tmp_path, {"chat_template": template}) as served:
        reply = served.http.post("/v1/chat/completions", json=chat).json()
    assert reply["choices"][0]["message"]["content"] == "Hello!"


@pytest.mark.parametrize(
    ("path", "hosted", "local"),
    [
        ("/v1/responses", "code_interpreter", "local_shell"),
        ("/v1/messages", "web_fetch_20250910", "bash_20250124"),
    ],
)
def test_a_built_in_tool_is_never_dropped_in_silence(served, caplog, path, hosted, local):
    def post(kind):
        tools = [{"type": kind, "name": "tool"}]
        return served.post(path, input=HI, messages=HI, max_tokens=1, tools=tools)

    assert post(hosted).status_code == post(hosted).status_code == 200
    assert caplog.text.count(hosted) == 1
    refusal = post(local)
    assert refusal.status_code == 400 and local in refusal.json()["error"]["message"]
