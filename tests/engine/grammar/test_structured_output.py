"""A random model has no wish to follow a grammar, so whatever matches is the engine's doing."""

import json
import re

import pytest

from benchmarks.lib.tiny import VOCAB_SIZE, tiny_checkpoint
from nibble.engine import LLM, SamplingParams, StructuredOutputsParams
from tests.support import ON_GPU

pytest.importorskip("llguidance")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["é", None]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


def fits_schema(text):
    value = json.loads(text)
    fields = len(value["name"]) <= 5 and 18 <= value["age"] <= 99
    return fields and set(value["tags"]) <= {"é", None} and list(value) == SCHEMA["required"]


CASES = [
    ({"json": SCHEMA}, fits_schema),
    ({"regex": r"[a-c]{2,9}-[α-γ]{3}"}, re.compile(r"[a-c]{2,9}-[α-γ]{3}").fullmatch),
    ({"choice": ["yes", "yes, sure", "否"]}, ["yes", "yes, sure", "否"].__contains__),
    ({"grammar": 'start: "(" start? ")" | "x"'}, re.compile(r"\(*x?\)*").fullmatch),
]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_output_always_matches_and_free_requests_beside_it_stay_free(tmp_path, ranks):
    if ON_GPU and ranks > 1:
        pytest.skip("runs its ranks on the CPU")
    folder = tiny_checkpoint(tmp_path, vocab_size=VOCAB_SIZE + 61)  # padded, as real models are
    settings = [{"temperature": 0}, {"temperature": 2, "n": 3}, {"top_k": 3, "ignore_eos": True}]
    cases = [(wanted, matches, own) for wanted, matches in CASES for own in settings]
    params = [
        SamplingParams(max_tokens=900, structured_outputs=StructuredOutputsParams(**wanted), **own)
        for wanted, _, own in cases
    ]
    free = SamplingParams(max_tokens=20, logit_bias={VOCAB_SIZE + 5: 100})
    with LLM(str(folder), tensor_parallel_size=ranks, max_num_seqs=16) as llm:
        *outputs, unbound = llm.generate(["Hi"] * (len(cases) + 1), [*params, free], use_tqdm=False)
    for output, (_, matches, _) in zip(outputs, cases, strict=True):
        for choice in output.outputs:
            assert choice.finish_reason == "stop"
            assert matches(choice.text), choice.text
            assert max(choice.token_ids) < VOCAB_SIZE
    assert list(unbound.outputs[0].token_ids) == [VOCAB_SIZE + 5] * 20
