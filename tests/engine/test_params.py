import subprocess
import sys

import numpy as np
import pytest

from nibble.engine import SamplingParams, StructuredOutputsParams
from nibble.engine.errors import RequestError

NAN, INF = float("nan"), float("inf")
BAD = {
    "n": [0, 1.5, True, 10**6],
    "temperature": [-1, NAN, INF, 10**400, "1", None],
    "top_p": [0, 1.01, NAN],
    "top_k": [-2, 1.5, 2**64],
    "min_p": [-0.1, 2, NAN],
    "presence_penalty": [2.1, NAN],
    "frequency_penalty": [-2.1, NAN],
    "repetition_penalty": [0, -1, INF, NAN],
    "seed": [2**64, -(2**63) - 1, 10**5000, 0.5],
    "max_tokens": [-1, 2.0],
    "min_tokens": [-1, 17],
    "logprobs": [-2, True],
    "prompt_logprobs": ["1"],
    "stop": ["", ["a", ""], [1], ["\ud800"], 5, ["a"] * 2000],
    "stop_token_ids": [[-1], ["a"], 5],
    "bad_words": ["a", [""], [1], ["a"] * 2000],
    "truncate_prompt_tokens": [0, -2],
    "logit_bias": [{"a": 1}, {-1: 1}, {1: NAN}, {1: "1"}, [1]],
    "structured_outputs": [{"regex": "a"}],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD[name]:
        with pytest.raises(RequestError, match=name) as caught:
            SamplingParams(**{name: value})
        assert caught.value.param == name
        assert len(str(caught.value).encode()) < 200


def test_values_become_plain_python_ones():
    params = SamplingParams(
        n=np.int64(2), temperature=np.float32(0.5), stop="x", logit_bias={"7": 1000, 8: -INF}
    )
    assert (type(params.n), type(params.temperature)) == (int, float)
    assert params.stop == ["x"]
    assert params.logit_bias == {7: 100.0, 8: -100.0}


@pytest.mark.parametrize("given", [{}, {"regex": "a", "choice": ["a"]}, {"json_object": False}])
def test_structured_output_takes_exactly_one_constraint(given):
    with pytest.raises(RequestError, match="exactly one"):
        StructuredOutputsParams(**given)


def test_the_offline_names_import_without_heavy_libraries():
    script = (
        "import sys, nibble.engine; assert 'nibble.engine.frontend.llm' not in sys.modules;"
        "from nibble.engine import LLM, SamplingParams;"
        "print(*{'torch', 'transformers', 'fastapi', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
