"""The flags of speculative decoding, in vLLM's and SGLang's spellings. None stops a launch."""

from pathlib import Path

import pytest

from nibble.engine.frontend.llm_args import engine_config
from nibble.engine.speculative_config import SpeculativeConfig
from tests.server.test_flags import parse

EAGLE3 = SpeculativeConfig("eagle3", "org/draft", num_speculative_tokens=3)
MTP = SpeculativeConfig("mtp", num_speculative_tokens=2)
SYNTHETIC = """-sc '{"method": "mtp", "num_speculative_tokens": 3,
    "rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}'"""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("""-sc '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""", MTP),
        ("--speculative-config.method mtp --speculative_config.num_speculative_tokens=2", MTP),
        ("--spec-method eagle3 --spec-model org/draft --spec-tokens 3", EAGLE3),
        ("""-sc '{"model": "org/draft"}'""", SpeculativeConfig(model="org/draft")),
        ("--speculative-algorithm NEXTN --speculative-num-steps 2 --speculative-eagle-topk 1", MTP),
        (
            "--speculative-algorithm EAGLE --speculative-draft-model m --speculative-num-steps 2",
            MTP,
        ),
        (
            "--speculative-algorithm EAGLE3 --speculative-draft-model-path org/draft "
            "--speculative-num-draft-tokens 4",
            EAGLE3,
        ),
        *(
            (
                f"--speculative-algorithm {method.upper()} --speculative-draft-model-path d "
                f"--speculative-num-steps 1 --speculative-{flag}",
                SpeculativeConfig(method, "d", num_speculative_tokens=7),
            )
            for method, flag in [
                ("dflash", "num-draft-tokens 8"),
                ("dflash", "dflash-block-size 8"),
                ("dspark", "dspark-block-size 7"),
            ]
        ),
        (
            "--spec-model d -sc.adaptive False -sc.revision 1234567",
            SpeculativeConfig(None, "d", "1234567", adaptive=False),
        ),
    ],
)
def test_each_spelling_gives_the_same_options(line, expected):
    args = parse(f"m {line}")
    assert (args.engine.speculation, args.warnings) == (expected, [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--speculative-config {method:mtp}", "is not JSON"),
        ("--speculative-config [1]", "is not a JSON object"),
        ("-sc.num_speculative_tokens 3", "neither a method nor a model"),
        ("-sc.method suffix", "lacks the method suffix"),
        ("-sc.method 7", "method must be text"),
        ("-sc.method eagle3", "needs a draft"),
        ("--spec-method mtp --spec-tokens many", "from 1 to 31, not 'many'"),
        ("--spec-method mtp -sc.num_speculative_tokens NaN", "from 1 to 31"),
        ("--spec-method mtp -sc.adaptive no", "true or false"),
        ("--speculative-algorithm STANDALONE", "lacks the method standalone"),
        ("--speculative-num-steps 3", "no algorithm is named"),
    ],
)
def test_a_value_that_cannot_work_costs_one_warning_and_the_speculation(line, cause):
    args = parse(f"m {line}")
    (warning,) = args.warnings
    assert cause in warning and args.engine.speculation is None


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("--spec-method mtp -sc.draft_tensor_parallel_size 1", "draft_tensor_parallel_size"),
        ("--spec-method mtp -sc.rejection_sample_method block", "rejection_sample_method"),
        ("--spec-method mtp -sc.quantization fp8", "quantization"),
        ("--speculative-algorithm EAGLE --speculative-eagle-topk 4", "--speculative-eagle-topk 4"),
    ],
)
def test_a_setting_that_nibble_lacks_costs_only_a_warning(line, key):
    args = parse(f"m {line}")
    (warning,) = args.warnings
    assert f"{key} is ignored" in warning and args.engine.speculation == SpeculativeConfig("mtp")


def test_synthetic_acceptance_is_honoured_with_random_weights_only():
    random, real = parse(f"m {SYNTHETIC} --load-format dummy"), parse(f"m {SYNTHETIC}")
    assert random.engine.speculation.synthetic_acceptance_rates == (1, 0.5, 0)
    assert real.engine.speculation.synthetic_acceptance_rates is None
    assert "needs --load-format dummy" in real.warnings[0]


def test_llm_takes_the_same_options_as_keywords(caplog):
    options = {"method": "eagle3", "model": Path("org/draft")}
    assert (
        engine_config("m", {"speculative_config": options, "spec_tokens": 3}).speculation == EAGLE3
    )
    assert engine_config("m", {"speculative_config": object()}).speculation is None
    assert "speculative_config is ignored" in caplog.text
