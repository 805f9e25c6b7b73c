"""The W8A8 kernels against the reference. On Hopper, each test runs on both GEMM kernels."""

from dataclasses import replace

import pytest
import torch
import triton.language as tl

from nibble.kernels.gemm.dequant import layers as dequant
from nibble.kernels.gemm.fp8 import activations, layers
from nibble.kernels.gemm.fp8.activations import Quantizer
from nibble.kernels.reference import matmul as reference
from nibble.kernels.reference.rounding import round_inputs
from tests.kernels.gemm.fp8_cases import (
    DTYPE,
    KINDS,
    ONE_GEMM,
    TWO_GEMMS,
    experts_error,
    feed_forward,
    input_scales,
    linear_error,
    mlp_error,
    randn,
    random_routes,
    tokens,
    w8a8,
)
from tests.kernels.weights import random_weight
from tests.support import DEVICE, ON_GPU, WORKSPACE, distance

TRITON = frozenset({"sm90_fp8_gemm"})
ON_HOPPER = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
each_kernel = pytest.mark.parametrize(
    "disabled",
    [pytest.param(TRITON, id="triton"), *[pytest.param(frozenset(), id="sm90")] * ON_HOPPER],
)


def slow(*values):
    return pytest.param(*values, marks=() if ON_GPU else pytest.mark.slow)


@pytest.fixture
def always_w8a8(monkeypatch):
    """Even one token is rounded, and whatever a kernel leaves unwritten in a row is a NaN."""
    monkeypatch.setattr(layers, "dense_w8a16_tokens", lambda *_: 0)
    monkeypatch.setattr(layers, "experts_w8a16_tokens", lambda *_: 0)
    empty = Quantizer.empty
    monkeypatch.setattr(Quantizer, "empty", lambda *args: empty(*args).fill_(0xFF))


def rounded_by_kernel(x, weight, k_run):
    """Quantize x, and read the rows back as activations.py describes them."""
    quantizer = Quantizer.of(weight, k_run)
    layout, rows = quantizer.layout, quantizer(x)
    codes = rows[:, : layout.padded_k].view(torch.float8_e4m3fn).float()
    codes = codes.unflatten(1, (-1, 4, 2, 2))  # [row, unit, c, half, plane]
    codes = codes.permute(0, 1, 4, 2, 3) if k_run == 2 else codes.transpose(3, 4)
    scales = rows[:, layout.padded_k :].view(torch.float32)[:, : layout.padded_k // layout.block_k]
    return codes.flatten(1) * scales.repeat_interleave(layout.block_k, 1)


@pytest.mark.parametrize(
    ("kind", "k", "k_run"),
    [("block", 300, 2), ("block-32", 96, 4), ("channel", 2200, 2), ("tensor-static", 160, 4)],
)
def test_activations_are_rounded_exactly_as_the_reference_rounds_them(always_w8a8, kind, k, k_run):
    weight, x = w8a8(kind, 16, k), tokens(3, 2 * k)[:, :k]
    x[1], x[2, 0] = 0, 3000  # The outlier makes its neighbours subnormal, or saturates.
    got = rounded_by_kernel(x, weight, k_run).cpu()
    expected = round_inputs(x.cpu(), weight.to("cpu"))
    # The interpreter's FMA rounds twice, which may break a tie the other way.
    assert (got[:, :k] != expected).float().mean() <= (0 if ON_GPU else 0.002)
    assert not got[:, k:].any()


def test_ties_go_to_the_even_code():
    ties, even = [17, 19, 432, 500, 2**-10, 3 * 2**-10], [16, 20, 448, 448, 0, 2**-8]
    x, expected = (torch.tensor([v + [-a for a in v]], device=DEVICE) for v in (ties, even))
    weight = w8a8("tensor-static", 16, 12, input_scale=torch.ones((), device=DEVICE))
    assert rounded_by_kernel(x, weight, 2)[:, :12].equal(expected)


@each_kernel
@pytest.mark.parametrize(
    "kind", ["block", "tensor-static", *map(slow, sorted(set(KINDS) - {"block", "tensor-static"}))]
)
def test_a_linear_layer_matches_the_reference(always_w8a8, kind, disabled):
    scale = input_scales()
    weights = [w8a8(kind, n, 288, input_scale=scale) for n in (24, 16)]
    assert linear_error(weights, [None, randn(16)], 3, disabled=disabled) < ONE_GEMM


@pytest.mark.skipif(ON_HOPPER, reason="WGMMA takes the other order")
def test_the_order_of_columns_for_mma_sync_matches_the_reference(always_w8a8, monkeypatch):
    monkeypatch.setattr(layers.layout, "column_run", lambda *weight: 4)
    assert linear_error([w8a8("block", 16, 128)], [None], 2, disabled=TRITON) < ONE_GEMM


@each_kernel
@pytest.mark.parametrize("cut", [(0, 192), slow((192, 384)), slow((96, 288))])
def test_a_shard_that_cuts_a_block_matches_the_reference(always_w8a8, cut, disabled):
    shard = w8a8("block", 16, 384).columns(*cut)
    assert not activations.unsupported(shard)
    assert linear_error([shard], [None], 2, disabled=disabled) < ONE_GEMM


@each_kernel
def test_projections_keep_their_own_input_scales_and_may_be_unquantized(always_w8a8, disabled):
    weights = [w8a8("tensor-static", 16, 64) for _ in range(2)]
    weights.append(random_weight("plain", 8, 64, dtype=DTYPE))
    assert linear_error(weights, [None] * 3, 2, disabled=disabled) < ONE_GEMM


@each_kernel
@pytest.mark.parametrize(
    ("kind", "activation"),
    [
        ("block", "silu"),
        slow("block-32", "clamped_swiglu"),
        slow("channel", "silu"),
        slow("tensor-static", "relu2"),
    ],
)
def test_an_mlp_matches_the_reference(always_w8a8, kind, activation, disabled):
    spec = feed_forward(kind, hidden=64, width=160, activation=activation, biases=True)
    assert mlp_error(spec, 4, disabled=disabled) < TWO_GEMMS


@each_kernel
@pytest.mark.parametrize("kind", ["tensor-static", slow("block"), slow("channel")])
def test_a_ranks_share_of_the_experts_matches_the_reference(always_w8a8, kind, disabled):
    spec = feed_forward(kind, 2, hidden=64, width=160 if kind == "channel" else 64, biases=True)
    assert experts_error(spec, 3, 2, [2, 0], 3, disabled=disabled) < TWO_GEMMS


@pytest.mark.slow
@each_kernel
def test_gate_and_up_keep_their_own_input_scales(always_w8a8, disabled):
    spec = feed_forward("tensor-static", 2, hidden=64, width=32)
    spec = replace(spec, gate=replace(spec.gate, input_scale=input_scales(2)))
    assert experts_error(spec, 3, 2, [0, 1], 2, disabled=disabled) < TWO_GEMMS


@pytest.mark.slow
@each_kernel
def test_a_padding_id_adds_nothing(always_w8a8, disabled):
    spec, x = feed_forward("tensor-static", 2, hidden=64, width=32), tokens(2, 64)
    ids, weights = random_routes(2, 2, 2)
    ids[0, 1] = -1
    got = layers.Experts(spec, [1, 0], 2, DTYPE, WORKSPACE, disabled)(x, ids, weights)
    assert distance(got, reference.Experts(spec, [1, 0], DTYPE, True)(x, ids, weights)) < TWO_GEMMS


@pytest.mark.skipif(ON_GPU, reason="needs Triton's interpreter")
def test_fnuz_tensor_cores_get_half_of_each_operand_and_no_nan(always_w8a8, monkeypatch):
    weight, x = w8a8("block", 16, 160), tokens(2, 160)
    weight.codes.view(torch.uint8)[:, :3] = torch.tensor([0x80, 0x7E, 0x81])  # -0, 448, subnormal
    x[:, 0] = -1e-7
    expected = layers.Linear([weight], [None], DTYPE, WORKSPACE)(x)
    monkeypatch.setattr(activations, "uses_fnuz", lambda device: True)
    layer = layers.Linear([weight], [None], DTYPE, WORKSPACE)
    (gemm,) = layer.w8a8.values()
    for operand in gemm.weight.codes, gemm.quantizer(x)[:, :256]:
        halved = operand.view(torch.float8_e4m3fnuz).float()
        assert (2 * halved).equal(operand.view(torch.float8_e4m3fn).float())
    # The interpreter has no FNUZ type, so it reads both operands at their full value.
    monkeypatch.setattr(tl, "float8e4b8", tl.float8e4nv)
    assert layer(x).equal(4 * expected)


def test_a_small_batch_runs_on_dequant_and_the_same_bytes():
    arguments = [w8a8("block", 16, 64)], [None], DTYPE, WORKSPACE
    ours, theirs, x = layers.Linear(*arguments), dequant.Linear(*arguments), tokens(2, 64)
    assert ours(x).equal(theirs(x)) and ours.nbytes == theirs.nbytes
    assert [gemm.weight for gemm in ours.w8a8.values()] == [gemm.weight for gemm in ours.gemms]
    most = ours.unrounded_tokens()
    assert ours.kernels_for(most) == theirs.kernels_for(most)
    assert ours.kernels_for(most + 1) <= {"fp8", "sm90_fp8_gemm"}


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("block", torch.bfloat16),
        ("block", torch.float16),
        ("block-64", torch.bfloat16),
        ("channel", torch.bfloat16),
        ("tensor-static", torch.bfloat16),
    ],
    ids=str,
)
def test_batches_of_every_tile_size_match_the_reference(always_w8a8, kind, dtype, disabled):
    weights, spec = [w8a8(kind, 328, 1184)], feed_forward(kind, 5, hidden=416, width=352)
    for count in (1, 17, 64, 97, 113, 700, 5000):
        assert linear_error(weights, [None], count, dtype, disabled) < ONE_GEMM
        assert experts_error(spec, count, 3, [6, 1, 2, 4, 0], 8, dtype, disabled) < TWO_GEMMS


@pytest.mark.gpu
@each_kernel
def test_a_cuda_graph_repeats_the_experts_bit_for_bit_with_any_routing(disabled):
    spec = feed_forward("block", 16, hidden=1024, width=768)
    layer = layers.Experts(spec, range(16), 16, DTYPE, WORKSPACE, disabled)
    inputs, graph = (tokens(600, 1024), *random_routes(600, 16, 4)), torch.cuda.CUDAGraph()
    layer(*inputs)
    with torch.cuda.graph(graph):
        out = layer(*inputs)
    for pool in (16, 4, 9):
        inputs[1].copy_(random_routes(600, pool, 4)[0])
        graph.replay()
        assert out.equal(layer(*inputs))
    assert not WORKSPACE.counters.any()
