"""`sm90_gemv`, which runs on Hopper alone."""

import pytest
import torch

from nibble.kernels.gemm.dequant import layers, sm90_persistent_gemm
from nibble.kernels.gemm.dequant.tiles import RegisterGemvTile
from nibble.kernels.reference import matmul as twins
from nibble.kernels.reference.norm import rms_norm
from nibble.kernels.specs import Activation, FeedForward, PendingNorm
from tests.kernels.weights import random_weight
from tests.support import DEVICE, WORKSPACE, distance

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not sm90_persistent_gemm.is_available(DEVICE), reason="needs Hopper and NVRTC"
    ),
]
BF16, F16 = torch.bfloat16, torch.float16
LIMITS = {BF16: 0.008, F16: 0.001}
# K is 17 tiles. So the first leaves warps without any, and the second refills its registers.
TILES = [
    RegisterGemvTile(1, 8, 4, early_unpack=True),
    RegisterGemvTile(4, 2, 3, late_pdl=True),
]


def randn(*shape, dtype=BF16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def forced(layer, *tiles):
    for gemm, tile in zip(layer.gemms, tiles, strict=True):
        assert RegisterGemvTile.kernel not in gemm.disabled
        gemm.forced_tile = tile
    return layer


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((k, BF16) for k in ("nvfp4", "mxfp4", "int4", "int4-group-32", "fp8-tensor", "plain")),
        *((kind, F16) for kind in ("int4-asymmetric", "int4-asymmetric-128", "plain")),
        *((kind, BF16) for kind in ("int8-channel", "mxfp8")),
        ("int8-asymmetric", F16),
    ],
)
def test_a_linear_layer_is_right_in_every_format(kind, dtype, tile):
    sizes = (48, 160) if kind == "plain" else (48, 24)  # Packing pads the last strip.
    weights = [random_weight(kind, n, 1088, dtype=dtype) for n in sizes]
    biases = [randn(48, dtype=dtype), None]
    linear = forced(layers.Linear(weights, biases, dtype, WORKSPACE), tile)
    twin = twins.Linear(weights, biases, torch.float32)
    for tokens in (1, 2, 3, 5):
        x = randn(tokens, 1088 + 8 + tokens % 2, dtype=dtype)[:, :1088]
        assert distance(linear(x), twin(x.float())) < LIMITS[dtype], tokens


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(("kind", "norm_dtype"), [("nvfp4", BF16), ("plain", torch.float32)])
def test_a_fused_norm_gives_the_output_and_the_residual_of_a_separate_one(kind, norm_dtype, tile):
    weights, biases = [random_weight(kind, 256, 1088, dtype=BF16)], [randn(256)]
    linear = forced(layers.Linear(weights, biases, BF16, WORKSPACE), tile)
    gain = randn(1088, dtype=norm_dtype)
    for tokens in (1, 3, 5):
        x, residual = 20 * randn(tokens, 1088), 9 * randn(tokens, 1088)
        pending = PendingNorm(x, residual.clone(), gain, 1e-6, 0.25)
        assert linear.fuses_norm(tokens)
        got = linear.after_norm(pending)
        normed = rms_norm(x, gain, 1e-6, residual, 0.25)
        expected = twins.Linear(weights, biases, torch.float32)(normed.float())
        assert distance(got, expected) < LIMITS[BF16] and pending.stream.equal(residual)


@pytest.mark.parametrize("tile", TILES[:2])
def test_a_fused_norm_without_a_residual_takes_strided_rows(tile):
    weights, gain = [random_weight("plain", 256, 1088, dtype=BF16)], randn(1088)
    linear = forced(layers.Linear(weights, [None], BF16, WORKSPACE), tile)
    x = (20 * randn(3, 1088 + 576))[:, :1088]
    expected = twins.Linear(weights, [None], torch.float32)(rms_norm(x, gain, 1e-6).float())
    assert distance(linear.after_norm(PendingNorm(x, None, gain, 1e-6)), expected) < LIMITS[BF16]


@pytest.mark.parametrize(
    ("kind", "activation", "biased", "local"),
    [
        ("nvfp4", "silu", False, range(12)),
        ("mxfp4", "clamped_swiglu", True, range(12)),
        ("int4", "relu2", False, [9, 2, 3, 7]),
        ("plain", "silu", True, [4, 5]),
        ("nvfp4", "gelu_tanh", False, range(12)),
        ("int4", "limited_silu", False, range(12)),
    ],
)
def test_experts_are_right_and_a_rerun_gives_the_same_bits(kind, activation, biased, local):
    count, hidden, width = len(local), 576, 320
    gate, up = (random_weight(kind, count, width, hidden, dtype=BF16) for _ in range(2))
    spec = FeedForward(
        None if activation == "relu2" else gate,
        up,
        random_weight(kind, count, hidden, width, dtype=BF16),
        Activation(activation, 1.5),
        *(randn(count, n) for n in (width, width, hidden) if biased),
    )
    tiles = RegisterGemvTile(1, 4, 2), RegisterGemvTile(1, 2, 3, early_unpack=True)
    experts = forced(layers.Experts(spec, local, 12, BF16, WORKSPACE), *tiles)
    for tokens in (1, 7):
        ids = torch.rand(tokens, 12, device=DEVICE).topk(5).indices.int()
        ids[0, 0] = -1 if tokens > 1 else ids[0, 0]
        ids[-1] = torch.tensor([2, 4, 11, 0, 9])
        x, weights = randn(tokens, hidden), torch.rand(tokens, 5, device=DEVICE)
        expected = twins.Experts(spec, local, torch.float32)(x.float(), ids, weights)
        got = experts(x, ids, weights)
        assert distance(got, expected) < 1.5 * LIMITS[BF16] and experts(x, ids, weights).equal(got)
