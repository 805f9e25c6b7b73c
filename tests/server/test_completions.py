import struct

import pytest

from benchmarks.lib.live_server import MODEL, until
from benchmarks.lib.tiny import EOS
from nibble.engine.ipc.protocol import EngineOutputs, SchedulerStats, TokenLogprobs
from tests.server.servers import frames, read_all


def test_a_completion_has_its_text_reason_and_usage(served):
    answer = served.openai().completions.create(model=MODEL, prompt="Hi")
    assert (answer.object, answer.model) == ("text_completion", MODEL)
    assert [(c.text, c.finish_reason) for c in answer.choices] == [("Hello!", "stop")]
    usage = answer.usage  # the stop token counts as generated
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (2, 7, 9)


def test_the_length_is_16_tokens_unless_given_and_is_capped_by_the_context(served):
    served.engine.reply = "x" * 2000
    for body, length in [
        ({}, 16),
        ({"max_tokens": 3, "max_completion_tokens": 5}, 5),
        ({"prompt": "x" * 1000, "max_tokens": 1000}, 24),
    ]:
        (choice,) = served.complete(**body).json()["choices"]
        assert (len(choice["text"]), choice["finish_reason"]) == (length, "length")


@pytest.mark.parametrize("prompts", [["ab", "cde"], [[97, 98], [99, 100, 101]]])
def test_batched_prompts_number_their_choices_in_one_run_and_count_once(served, prompts):
    served.engine.reply = lambda request: bytes(request.prompt_token_ids).decode().upper()
    answer = served.complete(prompts, n=2).json()
    expected = [(0, "AB"), (1, "AB"), (2, "CDE"), (3, "CDE")]
    assert [(choice["index"], choice["text"]) for choice in answer["choices"]] == expected
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (5, 14)

    texts = [""] * 4
    for frame in frames(served.complete(prompts, n=2, stream=True)):
        texts[frame["choices"][0]["index"]] += frame["choices"][0]["text"]
    assert list(enumerate(texts)) == expected


def test_sampling_fields_reach_the_engine_and_null_or_unknown_ones_are_ignored(served):
    fields = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 5,
        "min_p": 0.1,
        "seed": 7,
        "min_tokens": 2,
    }
    fields |= {"presence_penalty": 0.3, "frequency_penalty": 0.4, "repetition_penalty": 1.2}
    response = served.complete(
        **fields,
        logit_bias={"5": 2},
        stop_token_ids=[9],
        ignore_eos=True,
        cache_salt="mine",
        priority=3,
        **dict.fromkeys(["n", "stop", "logprobs", "stream", "model", "echo"]),
        best_of=1,
        never_heard_of=[1],
    )
    assert response.status_code == 200
    (request,) = served.engine.requests
    assert {name: getattr(request.sampling, name) for name in fields} == fields
    assert (request.sampling.logit_bias, request.sampling.stop_token_ids) == ({5: 2.0}, [9])
    assert (request.cache_salt, request.priority) == ("mine", 3)


def test_every_chunk_carries_a_token_and_usage_comes_only_when_asked_for(served):
    plain = frames(served.complete(stream=True, return_token_ids=True))
    assert all(f["object"] == "text_completion" and f["choices"][0]["token_ids"] for f in plain)
    assert [t for f in plain for t in f["choices"][0]["token_ids"]] == [*b"Hello!", EOS]
    assert [f["choices"][0]["finish_reason"] for f in plain] == [None] * (len(plain) - 1) + ["stop"]
    assert not any("usage" in frame for frame in plain)

    *chunks, last = frames(served.complete(stream=True, stream_options={"include_usage": True}))
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 7
    assert not any("usage" in frame for frame in chunks)


def test_continuous_usage_counts_the_tokens_so_far(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = frames(served.complete(stream=True, stream_options=options, return_token_ids=True))
    count = 0
    for chunk in chunks:
        count += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == count
    assert count == 7


def test_a_stream_splits_no_character_and_leaks_no_part_of_a_stop_string(served):
    served.engine.reply = "é\u2028🙂\r\n EN END no"
    stops = ["END", "a", "b", "c", "d"]
    chunks = frames(served.complete(stream=True, stop=stops, max_tokens=99))
    assert "".join(f["choices"][0]["text"] for f in chunks) == "é\u2028🙂\r\n EN "
    assert chunks[-1]["choices"][0]["stop_reason"] == "END"


def test_echo_scores_the_prompt_and_one_token_as_lm_eval_asks(served):
    answer = served.complete([[97, 98, 99]], echo=True, logprobs=1, max_tokens=1, seed=1234).json()
    (choice,) = answer["choices"]
    assert choice["text"] == "abcH"
    assert choice["logprobs"] == {
        "tokens": ["a", "b", "c", "H"],
        "token_logprobs": [None, -0.5, -0.5, -0.5],
        "top_logprobs": [None, {"b": -0.5}, {"c": -0.5}, {"H": -0.5}],
        "text_offset": [0, 1, 2, 3],
    }


def test_no_tokens_with_echo_only_scores_the_prompt(served):
    answer = served.complete("abc", echo=True, logprobs=0, max_tokens=0).json()
    (choice,) = answer["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("abc", ["a", "b", "c"])
    assert answer["usage"]["completion_tokens"] == 0


def test_streamed_logprobs_add_up_to_the_whole_ones(served):
    body = {"prompt": "abc", "echo": True, "logprobs": 2}
    whole = served.complete(**body).json()["choices"][0]["logprobs"]
    parts = [f["choices"][0]["logprobs"] for f in frames(served.complete(**body, stream=True))]
    assert {key: [item for part in parts for item in part[key]] for key in whole} == whole


def test_a_choice_that_overtakes_the_first_waits_for_the_prompts_scores(served):
    engine = served.engine
    engine.running.clear()
    body = {"prompt": "ab", "n": 2, "echo": True, "logprobs": 0, "max_tokens": 1, "stream": True}
    sock = served.send("/v1/completions", **body)
    until(lambda: len(engine.open) == 2)
    first, second = (request.id for request in engine.requests)
    hopeless = [TokenLogprobs(float("-inf"), 9, [], [])]
    engine.inject(
        EngineOutputs(
            SchedulerStats(), {}, {second: [65]}, {second: hopeless}, {}, {second: "length"}
        )
    )
    until(lambda: served.client.num_unfinished == 1)
    served.http.get("/health")  # the event loop has had its turn
    ending, packed = {first: "length"}, struct.pack("=fi", float("-inf"), 9)
    engine.inject(
        EngineOutputs(
            SchedulerStats(), {}, {first: [66]}, {first: hopeless}, {first: packed}, ending
        )
    )
    assert read_all(sock).count('"token_logprobs":[null,-9999.0,-9999.0]') == 2


def test_token_ids_and_prompt_logprobs_come_back_on_request(served):
    (choice,) = served.complete(return_token_ids=True, prompt_logprobs=0).json()["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([*b"Hi"], [*b"Hello!", EOS])
    scored = {"105": {"logprob": -0.5, "rank": 1, "decoded_token": "i"}}
    assert choice["prompt_logprobs"] == [None, scored]


def test_without_a_tokenizer_ids_go_in_and_come_out(serve):
    served = serve({"skip_tokenizer_init": True})
    (choice,) = served.complete([1, 2], logprobs=0, max_tokens=2).json()["choices"]
    assert choice["token_ids"] == [*b"He"]
    assert choice["logprobs"]["tokens"] == ["token_id:72", "token_id:101"]
    refused = [served.complete("text"), served.chat(), served.post("/tokenize", prompt="a")]
    assert [response.status_code for response in refused] == [400] * 3


@pytest.mark.parametrize(
    "constraint",
    [
        {"structured_outputs": {"choice": ["marked"]}},
        {"structured_outputs": {"regex": "marked"}},
        {"structured_outputs": {"json": {"const": "marked"}}},
        {"guided_choice": ["marked"]},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"schema": {"const": "marked"}},
            }
        },
    ],
)
def test_each_way_to_ask_for_structure_gives_the_engine_a_grammar(served, constraint):
    served.complete(**constraint)
    served.chat(**constraint)
    assert ["marked" in r.sampling.grammar.source for r in served.engine.requests] == [True, True]
