"""LLM over the real engine."""

import json

import pytest
import torch

from benchmarks.lib.tiny import oracle, oracle_logits, tiny_checkpoint
from nibble.engine import LLM, SamplingParams, StructuredOutputsParams
from nibble.engine.errors import NibbleError
from tests.engine.frontend.vocabularies import write_tiktoken

EXACT = {"dtype": "float32", "device": "cpu", "max_model_len": 256}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tiktoken(folder := tiny_checkpoint(tmp_path_factory.mktemp("model")))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, trust_remote_code=True, **EXACT) as llm:
        yield llm


def greedy(model, prompt_ids, count):
    ids = model.generate(torch.tensor([prompt_ids]), max_new_tokens=count, do_sample=False)
    return ids[0, len(prompt_ids) :].tolist()


def test_greedy_text_is_that_of_transformers(llm, folder):
    model, tokenizer = oracle(folder), llm.get_tokenizer()
    for output in llm.generate(["a", "héllo 漢字"], SamplingParams(temperature=0, max_tokens=24)):
        (choice,) = output.outputs
        assert choice.token_ids == greedy(model, output.prompt_token_ids, 24)
        assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)


def test_logprobs_of_prompt_and_output_are_the_models(llm, folder):
    params = SamplingParams(max_tokens=6, logprobs=2, prompt_logprobs=2, seed=1)
    (output,) = llm.generate("hello", params)
    ids = output.prompt_token_ids + output.outputs[0].token_ids
    exact = oracle_logits(folder, ids).log_softmax(-1)
    entries = output.prompt_logprobs[1:] + output.outputs[0].logprobs
    for row, token, entry in zip(exact[:-1], ids[1:], entries, strict=True):
        assert set(entry) == {token, *row.topk(2).indices.tolist()}
        assert all(abs(found.logprob - row[id_]) < 1e-3 for id_, found in entry.items())


def test_seeded_choices_repeat_and_differ_from_each_other(llm):
    outputs = llm.generate(["a", "a"], SamplingParams(n=3, seed=7, temperature=2, ignore_eos=True))
    first, second = ([tuple(c.token_ids) for c in output.outputs] for output in outputs)
    assert first == second
    assert len(set(first)) == 3


def test_structured_output_holds_even_for_random_weights(llm):
    pytest.importorskip("llguidance")
    schema = {"type": "array", "items": {"enum": ["é", 1]}, "minItems": 2, "maxItems": 2}
    wanted = [StructuredOutputsParams(json=schema), StructuredOutputsParams(choice=["yes", "no"])]
    params = [SamplingParams(max_tokens=None, structured_outputs=one) for one in wanted]
    document, choice = (output.outputs[0] for output in llm.generate(["a", "b"], params))
    assert [item in ("é", 1) for item in json.loads(document.text)] == [True, True]
    assert choice.text in ("yes", "no")
    assert (document.finish_reason, choice.finish_reason) == ("stop", "stop")


def test_a_missing_model_gives_one_message(tmp_path, capfd):
    with pytest.raises(NibbleError, match="does not exist"):
        LLM(tmp_path / "absent")
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_real_model_chats_as_in_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(name, **EXACT) as llm:
        (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=24))
        prompt = llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    assert output.prompt_token_ids == prompt["input_ids"]
    assert output.outputs[0].token_ids == greedy(oracle(name), output.prompt_token_ids, 24)
    assert "Paris" in output.outputs[0].text


def test_allowed_token_ids_give_the_likeliest_of_those(llm, folder):
    allowed = [65, 66, 200]
    (output,) = llm.generate("hi", SamplingParams(temperature=0, allowed_token_ids=allowed))
    drawn = output.outputs[0].token_ids
    logits = oracle_logits(folder, output.prompt_token_ids + drawn)[-17:-1, allowed]
    assert drawn == [allowed[best] for best in logits.argmax(-1)]
