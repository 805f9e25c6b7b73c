"""A draft that shares a screened LM head reads its int8 copy."""

import pytest
import torch

from nibble.engine.layers.lm_head import LMHead
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.lm_head import screen
from nibble.kernels.weight import Format, QuantWeight
from tests.support import DEVICE, distance


@pytest.mark.parametrize("num_seqs", [1, 5])
def test_the_estimate_is_close_to_the_logits_without_the_16_bit_weights(monkeypatch, num_seqs):
    monkeypatch.setattr(screen, "MIN_WEIGHTS", 0)
    torch.manual_seed(0)
    weight, x = (torch.randn(n, 64, device=DEVICE).half() for n in (100, num_seqs))
    backend = Backend(DEVICE, torch.float16, "reference", triton=True)
    head = LMHead(backend, QuantWeight(Format.PLAIN, weight), range(100), [100])
    expected = x.float() @ weight.float().T
    assert distance(head.estimate(x), expected) < 0.002
    head.enable_screening()
    weight.zero_()
    assert distance(head.estimate(x), expected) < 0.02
