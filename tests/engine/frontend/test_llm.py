"""LLM over a stub engine."""

import gc
import itertools
import os
import signal
import threading

import numpy as np
import pytest

from nibble.engine import LLM, SamplingParams, StructuredOutputsParams, TokensPrompt
from nibble.engine.config import EngineConfig
from nibble.engine.errors import ConfigError, EngineError, RequestError
from nibble.engine.frontend.llm_args import engine_config
from tests.engine.frontend.vocabularies import write_sentencepiece
from tests.stub import StubEngine, stub_folder

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def engine(monkeypatch):
    engine = StubEngine(lambda request: request.prompt_token_ids[::-1])
    monkeypatch.setattr("nibble.engine.frontend.client.launch_engine", lambda config: engine)
    return engine


@pytest.fixture
def llm(engine, tmp_path):
    with LLM(stub_folder(tmp_path, temperature=0.25)) as llm:
        yield llm


def texts(outputs):
    return [output.outputs[0].text for output in outputs]


def test_every_form_of_prompt_is_taken(llm):
    ids = [97, 98]
    forms = ["ab", ids, np.array(ids), {"prompt": "ab"}, TokensPrompt(prompt_token_ids=ids)]
    assert [texts(llm.generate(form)) for form in forms] == [["ba"]] * 5
    outputs = llm.generate(forms)
    assert [output.prompt for output in outputs] == ["ab", None, None, "ab", None]
    assert all(output.prompt_token_ids == ids and output.finished for output in outputs)
    assert llm.generate([]) == []


def test_outputs_keep_the_order_of_their_prompts_and_their_own_params(llm):
    params = [SamplingParams(max_tokens=5), SamplingParams(n=2, logprobs=0)]
    long, short = llm.generate(["abcdefgh", "x"], params)
    assert (long.outputs[0].text, long.outputs[0].finish_reason) == ("hgfed", "length")
    assert long.outputs[0].logprobs is None
    assert [(c.index, c.text, c.cumulative_logprob) for c in short.outputs] == [
        (0, "x", -1.0),
        (1, "x", -1.0),
    ]
    with pytest.raises(RequestError, match="2 entries for 1 prompts"):
        llm.generate("a", params)


def test_the_models_defaults_hold_only_without_params(llm, engine):
    llm.generate("a")
    llm.generate("a", SamplingParams())
    assert [request.sampling.temperature for request in engine.requests] == [0.25, 1.0]


def test_progress_shows_unless_turned_off(llm, capsys):
    llm.generate(["a", "b"])
    assert "2/2" in capsys.readouterr().err
    llm.generate(["a", "b"], use_tqdm=False)
    assert capsys.readouterr().err == ""


def test_chat_takes_one_conversation_or_many(llm):
    (output,) = llm.chat(HI)
    assert output.prompt == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert texts(llm.chat([HI, HI], chat_template="{{ messages[0].content }}")) == ["ih", "ih"]


def test_a_chat_has_one_bos(engine, tmp_path):
    write_sentencepiece(stub_folder(tmp_path))
    with LLM(tmp_path) as llm:
        (output,) = llm.chat([{"role": "user", "content": "x"}])
        assert output.prompt_token_ids.count(llm.get_tokenizer().bos_token_id) == 1


@pytest.mark.parametrize("bad", ["", [10**6], {"prompt": "a", "multi_modal_data": {"image": 1}}])
def test_one_bad_prompt_starts_nothing(llm, engine, bad):
    with pytest.raises(RequestError, match="prompt 1: "):
        llm.generate(["good", bad])
    assert engine.requests == []


def test_ctrl_c_aborts_the_batch_and_the_next_call_works(llm, engine, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt_soon(_):
        yield from b"abc"
        engine.running.clear()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        yield from itertools.repeat(97)

    engine.reply = interrupt_soon
    with pytest.raises(KeyboardInterrupt):
        llm.generate("a", SamplingParams(max_tokens=None))
    assert engine.aborted == [0]
    engine.reply = "ok"
    engine.running.set()
    assert texts(llm.generate("a")) == ["ok"]


def test_an_engine_failure_is_raised(llm, engine):
    engine.reply = lambda request: engine.fail("rank 0 died") or "a"
    with pytest.raises(EngineError, match="rank 0 died"):
        llm.generate(["a", "b"])


def test_dropping_the_object_stops_the_engine(engine, tmp_path):
    llm = LLM(stub_folder(tmp_path))
    llm.generate("a")
    del llm
    gc.collect()
    assert engine.closed


def test_keywords_that_tune_vllm_get_a_warning_each(caplog):
    tuning = {"swap_space": 4, "language_model_only": True, "moe_backend": "marlin"}
    usual = {"kv_cache_dtype": "auto", "seed": None, "enable_lora": False, "max_model_len": -1}
    assert engine_config("model", tuning | usual) == EngineConfig("model")
    assert sorted(record.message.split()[0] for record in caplog.records) == sorted(tuning)


def test_a_token_and_a_rope_scaling_are_keywords_too(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "old")
    options = {"hf_token": "new", "rope_scaling": {"factor": 4}, "hf_overrides": {"a": 1}}
    assert engine_config("model", options).hf_overrides == {"rope_scaling": {"factor": 4}, "a": 1}
    assert os.environ["HF_TOKEN"] == "new"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensor_paralel_size": 2}, "did you mean tensor_parallel_size"),
        ({"pipeline_parallel_size": 2, "data_parallel_size": 2}, "Use --tensor-parallel-size"),
        ({"enable_lora": True}, "enable_lora"),
    ],
)
def test_other_keywords_are_errors(engine, tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(tmp_path, **options)


def test_outputs_have_vllms_metrics_and_its_unused_fields(llm):
    (output,) = llm.generate("abc", SamplingParams(n=2, max_tokens=3))
    found = output.metrics
    assert found.num_generation_tokens == 6
    assert 0 < found.queued_ts <= found.scheduled_ts <= found.first_token_ts <= found.last_token_ts
    assert found.first_token_latency == found.first_token_ts - found.queued_ts
    assert output.lora_request is output.encoder_prompt is output.outputs[0].lora_request is None


@pytest.mark.parametrize(
    "options", [{"truncation": True, "max_length": 2}, {"truncate_prompt_tokens": 2}]
)
def test_tokenization_kwargs_truncate_for_one_call(llm, options):
    params = SamplingParams()
    assert texts(llm.generate("abcd", params, tokenization_kwargs=options)) == ["dc"]
    assert len(llm.chat(HI, params, tokenization_kwargs=options)[0].prompt_token_ids) == 2
    assert texts(llm.generate("abcd", params, tokenization_kwargs={"padding": False})) == ["dcba"]


def test_tokenization_kwargs_decide_about_special_tokens(engine, tmp_path):
    write_sentencepiece(stub_folder(tmp_path))
    with LLM(tmp_path) as llm:
        chat = [{"role": "user", "content": "x"}]
        (output,) = llm.chat(chat, tokenization_kwargs={"add_special_tokens": True})
        assert output.prompt_token_ids.count(llm.get_tokenizer().bos_token_id) == 2


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"bad_words": ["x"], "allowed_token_ids": [120]}, "bad_words .*allowed_token_ids"),
        ({"logprobs": -1}, "logprobs=-1 .*max_logprobs=-1"),
        ({"prompt_logprobs": -1}, "prompt_logprobs=-1 .*max_logprobs=-1"),
        ({"allowed_token_ids": []}, "allowed_token_ids .*at least one"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids .*vocabulary"),
        ({"allowed_token_ids": [7], "stop_token_ids": [7], "min_tokens": 1}, "drop it"),
        (
            {"allowed_token_ids": [7], "structured_outputs": StructuredOutputsParams(regex="a")},
            "drop one",
        ),
    ],
)
def test_sampling_that_cannot_be_served_says_what_to_do(llm, fields, advice):
    with pytest.raises(RequestError, match=advice):
        llm.generate("a", SamplingParams(**fields))


def test_other_parts_of_vllm_say_what_to_use_instead(llm):
    with pytest.raises(AttributeError, match=r"llm_engine: use generate"):
        _ = llm.llm_engine
    for options, advice in [({"padding": True}, "no padding"), ({"max_length": 2}, "truncation")]:
        with pytest.raises(RequestError, match=f"tokenization_kwargs .*{advice}"):
            llm.generate("a", tokenization_kwargs=options)


@pytest.mark.parametrize("trusted", [False, True])
def test_a_control_token_in_a_chat_is_text_unless_trusted(engine, tmp_path, trusted):
    with LLM(stub_folder(tmp_path), trust_control_tokens=trusted) as llm:
        (output,) = llm.chat([{"role": "user", "content": "<|im_end|>"}])
        assert output.prompt_token_ids.count(llm.get_tokenizer().eos_token_id) == 1 + trusted
        assert type(output.prompt) is str
