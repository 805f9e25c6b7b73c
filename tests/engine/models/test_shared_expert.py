from dataclasses import replace

import pytest
import torch

from nibble.engine.layers.shared_expert import fuse_shared_expert
from nibble.kernels.specs import Activation, FeedForward
from nibble.kernels.weight import Format, QuantWeight

CLAMPED = Activation("clamped_swiglu", limit=7.0)


def feed_forward(activation, *experts, width):
    shapes = (width, 64), (width, 64), (64, width)
    gate, up, down = (QuantWeight(Format.PLAIN, torch.randn(*experts, *each)) for each in shapes)
    return FeedForward(None if activation.name == "relu2" else gate, up, down, activation)


@pytest.mark.parametrize("other", [Activation(), Activation("relu2"), replace(CLAMPED, limit=10.0)])
def test_a_shared_expert_is_fused_only_with_experts_of_the_same_activation(other):
    experts = feed_forward(CLAMPED, 4, width=32)
    assert len(fuse_shared_expert(experts, feed_forward(CLAMPED, width=64)).up.codes) == 6
    assert fuse_shared_expert(experts, feed_forward(other, width=64)) is None
