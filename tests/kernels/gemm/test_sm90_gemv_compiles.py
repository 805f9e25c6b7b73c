"""The machine code of `sm90_gemv`, with the tiles that ship for a layer of Qwen3 and of gpt-oss."""

import re

import pytest
import torch

from nibble.configs import tiles as tuned
from nibble.kernels.gemm.dequant import layers
from nibble.kernels.gemm.dequant.tiles import from_text
from nibble.kernels.runtime import nvrtc
from nibble.kernels.specs import Activation, FeedForward, PendingNorm
from tests.kernels.offline import compile_launches
from tests.kernels.weights import random_weight
from tests.support import WORKSPACE

BF16 = torch.bfloat16
# The formats of attention and of the experts; hidden size, expert width, experts and top-k.
MODELS = {
    "qwen3": ("nvfp4", "nvfp4", 2048, 768, 128, 8),
    "gpt-oss": ("plain", "mxfp4", 2880, 2880, 32, 4),
}


def launches(model):
    dense, routed, hidden, width, count, top_k = MODELS[model]

    def empty(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def weight(kind, *shape):
        return random_weight(kind, *shape, dtype=BF16, device="meta")

    def shipped(layer, top_k=1):
        for gemm in layer.gemms:
            text = tuned.TunedTiles("sm_90").shipped(gemm.problem(top_k).key, 1)
            gemm.forced_tile = from_text(text)
        return layer

    qkv = shipped(layers.Linear([weight(dense, 5120, hidden)], [None], BF16, WORKSPACE))
    qkv.after_norm(PendingNorm(empty(1, hidden), empty(1, hidden), empty(hidden), 1e-6))
    shipped(layers.Linear([weight(dense, hidden, 4096)], [None], BF16, WORKSPACE))(empty(1, 4096))
    up, down = weight(routed, count, width, hidden), weight(routed, count, hidden, width)
    spec = FeedForward(up, up, down, Activation())
    experts = shipped(layers.Experts(spec, range(count), count, BF16, WORKSPACE), top_k)
    experts(empty(1, hidden), *(empty(1, top_k, dtype=t) for t in (torch.int32, torch.float32)))


@pytest.mark.slow
@pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")
@pytest.mark.parametrize("model", MODELS)
def test_nothing_spills_and_weights_are_requested_before_the_pdl_wait(model):
    kernels = compile_launches(launches, "sm_90", model)
    assert [(k.name, k.spilled_bytes, k.fits) for k in kernels] == [("sm90_gemv", 0, True)] * 4
    qkv, out, _, down = kernels  # The up projection needs the router's result first.
    for kernel in qkv, out, down:
        before, _, after = kernel.sass.partition("ACQBULK")
        assert len(re.findall(r"\bLDG\S*LTC128B", before)) >= 4 and "HMMA" in after
