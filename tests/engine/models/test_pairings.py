"""Pairings of family and exporter that no exported fixture has."""

import pytest
import torch

from benchmarks.lib.tiny import oracle_logits
from tests.engine.checkpoint.writers import EXPERTS, NAMES, open_folder
from tests.engine.forward import load, run, run_split
from tests.engine.models.pairings import PAIRINGS, pairing
from tests.support import DEVICE, distance

IDS = torch.randint(256, (2, 9), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", PAIRINGS)
def test_a_pairing_matches_transformers_on_any_number_of_ranks(tmp_path_factory, caplog, name):
    packed, plain = pairing(tmp_path_factory.getbasetemp(), name)
    expected = oracle_logits(plain, IDS)
    for size, by_expert in [(1, False), (2, False), (3, False), (4, False), (3, True)]:
        logits = run_split(packed, IDS, size, [8, 1], enable_expert_parallel=by_expert)
        assert distance(logits, expected) < 1e-4
    assert "unused" not in caplog.text


def test_the_zero_biases_of_gptq_take_no_part(tmp_path_factory):
    packed, _ = pairing(tmp_path_factory.getbasetemp(), "qwen2_moe gptq-int4-symmetric")
    ((_, spec),) = open_folder(packed).experts(EXPERTS, NAMES, 4, 160, 384, range(4), slice(None))
    assert spec.gate_bias is spec.up_bias is spec.down_bias is None


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 3])
def test_the_kernels_run_mxfp8_on_any_number_of_ranks(tmp_path_factory, size):
    packed, plain = pairing(tmp_path_factory.getbasetemp(), "qwen3_moe mxfp8")
    options = {"dtype": torch.float16, "device": DEVICE, "triton": True}
    logits = run_split(packed, IDS[:1, :4], size, [3, 1], **options)
    assert distance(logits, oracle_logits(plain, IDS[:1, :4])) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_moe block-fp8", "qwen2_moe gptq-int4-symmetric"])
def test_the_triton_kernels_run_a_pairing(tmp_path_factory, name):
    packed, plain = pairing(tmp_path_factory.getbasetemp(), name)
    logits = run(load(packed, torch.float16, DEVICE, triton=True), IDS[:1, :4], [3, 1])
    assert distance(logits, oracle_logits(plain, IDS[:1, :4])) < 0.01
