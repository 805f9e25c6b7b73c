"""The W4A4 kernels against their twins. Without FP4 tensor cores, the MMA is emulated."""

from dataclasses import replace

import pytest
import torch

from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.machine import profile
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.self_check import KernelFailure
from nibble.kernels.gemm.native import launchers, layers
from nibble.kernels.gemm.native.layout import Fp4Activations, RowLayout
from nibble.kernels.gemm.native.quantize_activations import quantize_rows
from nibble.kernels.moe import permute
from nibble.kernels.reference import matmul as twins
from nibble.kernels.reference.rounding import round_inputs
from nibble.kernels.runtime.target import target
from nibble.kernels.specs import Activation, FeedForward
from nibble.kernels.weight import Format, QuantWeight
from tests.kernels.gemm.padding import check_padding
from tests.kernels.weights import random_weight
from tests.support import DEVICE, HALF_DTYPES, WORKSPACE, distance

DTYPE = HALF_DTYPES[0]
LIMITS = {torch.bfloat16: 0.004, torch.float16: 0.0005, torch.float32: 1e-5}
# A sum in another order now and then tips an inner value over to the next FP4 code. Leaving the
# rounding out, or taking another expert's scale, costs over 0.05.
TWO_GEMMS = 0.01
both_formats = pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])


@pytest.fixture(autouse=True)
def stale_memory(monkeypatch):
    """Whatever the kernels leave unwritten is a NaN scale."""
    empty = Fp4Activations.empty

    def poisoned(*args):
        rounded = empty(*args)
        for tensor in rounded:
            tensor.view(torch.uint8).fill_(0xFF)
        return rounded

    monkeypatch.setattr(Fp4Activations, "empty", poisoned)


def randn(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def input_scales(*lead):
    return (torch.rand(lead, device=DEVICE) + 0.5) / 256


def w4a4(kind, *shape, input_scale=None):
    scale = input_scale if kind == "nvfp4" else None
    return replace(random_weight(kind, *shape), activation_bits=4, input_scale=scale)


def feed_forward(kind, *lead, hidden=96, width=160, activation="silu", biases=False):
    scale = input_scales(*lead)
    gate, up = (w4a4(kind, *lead, width, hidden, input_scale=scale) for _ in range(2))
    return FeedForward(
        None if activation == "relu2" else gate,
        up,
        w4a4(kind, *lead, hidden, width, input_scale=input_scales(*lead)),
        Activation(activation, 1.5),
        *(randn(*lead, n) for n in (width, width, hidden) if biases),
    )


def random_routes(tokens, experts, top_k):
    ids = torch.rand(tokens, experts, device=DEVICE).topk(top_k).indices.int()
    return ids, torch.rand(tokens, top_k, device=DEVICE)


def check_experts(spec, tokens, top_k, local, num_experts):
    inputs = randn(tokens, spec.up.k), *random_routes(tokens, num_experts, top_k)
    experts = layers.Experts(spec, local, num_experts, DTYPE, WORKSPACE)
    expected = twins.Experts(spec, local, DTYPE, round_activations=True)(*inputs)
    assert distance(experts(*inputs), expected) < TWO_GEMMS
    return experts, inputs


def rounded_by_kernel(x, weight):
    scale = (
        x.new_ones((), dtype=torch.float32) if weight.input_scale is None else weight.input_scale
    )
    codes, scales = quantize_rows(x, RowLayout.of(weight.k, weight.group_size), scale)
    scales = scales[:, : weight.k // weight.group_size].float()
    scales = scales * scale if weight.format is Format.NVFP4 else 2.0 ** (scales.double() - 127)
    unscaled = QuantWeight(weight.format, codes[:, : weight.k // 2]).dequantize()
    return unscaled * scales.float().repeat_interleave(weight.group_size, 1)


@both_formats
@pytest.mark.parametrize("rounding", [round_inputs, rounded_by_kernel])
def test_ties_go_to_the_even_code(kind, rounding):
    ties, even = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], [0, 1, 1, 2, 2, 4, 4, 6]
    x, expected = (torch.tensor([v * 2 + [-a for a in v] * 2], device=DEVICE) for v in (ties, even))
    assert rounding(x, w4a4(kind, 1, 32)).equal(expected.float())


@pytest.mark.parametrize("rounding", [round_inputs, rounded_by_kernel])
@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("mxfp4", [6.99, 7, 0], [6, 8, 0]),  # from a mantissa of 1.75 the scale doubles
        # Scales that saturate, tie down, tie up, are subnormal and vanish
        ("nvfp4", [9999, 6 * 17, 6 * 19, 7 / 512, 2 / 512], [6 * 448, 6 * 16, 6 * 20, 6 / 512, 0]),
    ],
)
def test_a_groups_scale_follows_its_largest_value(kind, values, expected, rounding):
    x = torch.tensor(values, device=DEVICE)[:, None].repeat(1, 32)
    assert rounding(x, w4a4(kind, 1, 32))[:, 0].tolist() == expected


@both_formats
@pytest.mark.parametrize("dtype", [DTYPE, torch.float32])
def test_the_kernel_rounds_bit_for_bit_as_its_twin(kind, dtype):
    sizes = 2.0 ** torch.arange(-18, 13, device=DEVICE)[:, None]
    x = (randn(len(sizes), 1120, dtype=torch.float32) * sizes).to(dtype)
    for scale in (None, input_scales()):
        weight = w4a4(kind, 1, 1120, input_scale=scale)
        assert rounded_by_kernel(x, weight).equal(round_inputs(x, weight))


@pytest.mark.parametrize(("size", "scale"), [(0, 0.01), (0, None), (32, None)])
def test_fp8_inputs_take_a_static_scale_or_their_own(size, scale):
    x, weight = randn(5, 64, dtype=torch.float32) * 3, random_weight("fp8-tensor", 1, 64)
    static = None if scale is None else x.new_tensor(scale)
    weight = replace(weight, group_size=size, activation_bits=8, input_scale=static)
    groups = x.view(5, -1, size or 64)
    scales = groups.abs().amax(-1, keepdim=True) / x.new_tensor(448) if scale is None else static
    expected = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales
    assert round_inputs(x, weight).equal(expected.flatten(1))


@pytest.mark.parametrize(
    ("kind", "k", "tokens", "dtype"),
    [
        ("nvfp4", 16, 1, torch.float32),
        ("nvfp4", 272, 130, DTYPE),
        ("mxfp4", 1312, 5, DTYPE),
        ("mxfp4", 288, 17, DTYPE),
        ("mxfp4", 512, 40, torch.float32),
    ],
)
def test_a_linear_layer_takes_every_width_of_its_format(kind, k, tokens, dtype):
    scale = input_scales()
    weights = [w4a4(kind, n, k, input_scale=scale) for n in (125, 24)]
    biases, x = [None, randn(24)], randn(tokens, k + 8, dtype=dtype)[:, :k]
    expected = twins.Linear(weights, biases, torch.float32, round_activations=True)(x.float())
    assert distance(layers.Linear(weights, biases, dtype, WORKSPACE)(x), expected) < LIMITS[dtype]


def test_projections_keep_their_own_input_scales():
    weights = [w4a4("nvfp4", 24, 64, input_scale=input_scales()) for _ in range(2)]
    x = randn(3, 64)
    expected = twins.Linear(weights, [None] * 2, torch.float32, round_activations=True)(x.float())
    assert (
        distance(layers.Linear(weights, [None] * 2, DTYPE, WORKSPACE)(x), expected) < LIMITS[DTYPE]
    )


def test_zero_subnormal_and_negative_weight_scales_are_exact():
    scales = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    scales = scales[scales & 127 != 127].view(torch.float8_e4m3fn)[:, None]
    weight = replace(w4a4("nvfp4", len(scales), 16), scales=scales, global_scale=None)
    got = layers.Linear([weight], [None], torch.float32, WORKSPACE)(
        6 * torch.eye(16, device=DEVICE)
    )
    assert got.equal(6 * weight.dequantize().T)


@pytest.mark.parametrize(("kind", "tokens"), [("nvfp4", 2), ("mxfp4", 9)])
def test_a_long_sum_for_few_tokens_is_split_and_repeats_its_bits(kind, tokens):
    weight, x = w4a4(kind, 40, 2080, input_scale=input_scales()), randn(tokens, 2080)
    linear = layers.Linear([weight], [None], DTYPE, WORKSPACE)
    assert launchers.choose_tile(linear.gemms[0].weight.layout, tokens, 1, x.device).split_k > 1
    expected = twins.Linear([weight], [None], torch.float32, round_activations=True)(x.float())
    assert distance(linear(x), expected) < LIMITS[DTYPE]
    assert linear(x).equal(linear(x))


@both_formats
@pytest.mark.parametrize("tokens", [1, 70])
def test_experts_match_their_twin(kind, tokens):
    check_experts(feed_forward(kind, 5), tokens, 3, range(5), 5)


@pytest.mark.parametrize(
    ("kind", "activation", "tokens", "local"),
    [("nvfp4", "relu2", 3, range(0, 24, 2)), ("mxfp4", "clamped_swiglu", 2, range(24))],
)
def test_a_few_tokens_take_two_launches_of_experts(kind, activation, tokens, local, monkeypatch):
    monkeypatch.delattr(permute, "sort_routes")
    for name in ("quantize_rows", "sum_routes"):
        monkeypatch.delattr(layers, name)
    spec = feed_forward(kind, len(local), hidden=160, width=96, activation=activation, biases=True)
    check_experts(spec, tokens, 3, local, 24)


def test_the_main_gemm_serves_one_token_when_the_small_m_kernel_is_disabled(monkeypatch):
    dense, stacked = feed_forward("nvfp4"), feed_forward("nvfp4", 3)
    assert layers.MLP(dense, DTYPE, WORKSPACE).kernels_for(1) == {"native_small_m"}
    monkeypatch.delattr(layers, "launch_small_m")
    x, disabled = randn(1, 96), frozenset({"native_small_m"})
    for kind, arguments, twin_arguments, routes in [
        ("Linear", ([dense.up], [None]), ([dense.up], [None]), ()),
        ("MLP", (dense,), (dense,), ()),
        ("Experts", (stacked, range(3), 3), (stacked, range(3)), random_routes(1, 3, 2)),
    ]:
        layer = getattr(layers, kind)(*arguments, DTYPE, WORKSPACE, disabled=disabled)
        twin = getattr(twins, kind)(*twin_arguments, DTYPE, round_activations=True)
        assert layer.kernels_for(1, 2 if routes else 1) == {"native"}
        assert distance(layer(x, *routes), twin(x, *routes)) < TWO_GEMMS


def test_one_token_is_split_over_k_in_both_gemms_and_gets_zeros_from_absent_experts(monkeypatch):
    monkeypatch.setattr(launchers, "target", lambda device: replace(target(device), num_sms=64))
    spec = feed_forward("nvfp4", 2, hidden=1040, width=1040, activation="relu2", biases=True)
    experts, (x, ids, weights) = check_experts(spec, 1, 2, [0, 2], 3)
    assert launchers.choose_tile(experts.mlp.down.weight.layout, 2, 2, x.device).split_k > 1
    elsewhere = layers.Experts(spec, [3, 4], 5, DTYPE, WORKSPACE)
    assert not elsewhere(x, ids, weights).any()


@pytest.mark.parametrize("local", [[0, 1], [1]], ids=["all-local", "expert-map"])
@pytest.mark.parametrize("small_m", [True, False])
@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's
def test_a_padding_id_adds_nothing(small_m, local, monkeypatch):
    monkeypatch.setattr(layers, "is_small_m", lambda *batch: small_m)
    spec = feed_forward("nvfp4", len(local), hidden=32, width=32, biases=True)
    twin = twins.Experts(spec, local, DTYPE, round_activations=True)
    experts = layers.Experts(spec, local, 2, DTYPE, WORKSPACE)
    check_padding(experts, lambda x, *routes: twin(x.to(DTYPE), *routes), TWO_GEMMS, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "block_m"), [("nvfp4", 256), ("mxfp4", 128)])
def test_blackwells_large_tiles_load_by_tma_with_sorted_scales(kind, block_m, monkeypatch):
    """Two experts of ragged sizes, of which one has more routes than a tile holds."""
    tile = launchers.Tile(block_m, 128, 8, 1, 1, 0, tma=True)
    monkeypatch.setattr(launchers, "choose_tile", lambda *problem: tile)
    spec, tokens = feed_forward(kind, 2, hidden=160, width=96, biases=True), block_m + 40
    ids = torch.arange(tokens, device=DEVICE).clamp(max=8).int()[:, None] // 4
    inputs = randn(tokens, 160), ids, torch.rand(tokens, 1, device=DEVICE)
    expected = twins.Experts(spec, [0, 2], DTYPE, round_activations=True)(*inputs)
    got = layers.Experts(spec, [0, 2], 3, DTYPE, WORKSPACE)(*inputs)
    assert distance(got, expected) < TWO_GEMMS
    dense = [spec.up.expert(0)], [None], DTYPE
    expected = twins.Linear(*dense, round_activations=True)(inputs[0])
    assert distance(layers.Linear(*dense, WORKSPACE)(inputs[0]), expected) < LIMITS[DTYPE]


def test_an_expert_that_every_token_picks_takes_several_tiles():
    spec, local = feed_forward("mxfp4", 1), [3]
    x, ids = randn(40, 96), torch.full((40, 1), 3, dtype=torch.int32, device=DEVICE)
    inputs = x, ids, torch.rand(40, 1, device=DEVICE)
    expected = twins.Experts(spec, local, DTYPE, round_activations=True)(*inputs)
    assert (
        distance(layers.Experts(spec, local, 64, DTYPE, WORKSPACE)(*inputs), expected) < TWO_GEMMS
    )


@pytest.mark.parametrize("activation", ["clamped_swiglu", "relu2"])
def test_experts_with_biases_other_activations_and_some_on_other_ranks(activation):
    spec = feed_forward("nvfp4", 4, hidden=80, width=112, activation=activation, biases=True)
    check_experts(spec, 9, 4, [1, 4, 5, 6], 7)


def test_experts_with_one_input_scale_share_their_rounded_tokens():
    spec = feed_forward("nvfp4", 5)
    one = spec.up.input_scale[:1].repeat(5)
    gate, up = (replace(weight, input_scale=one) for weight in (spec.gate, spec.up))
    experts, _ = check_experts(replace(spec, gate=gate, up=up), 4, 3, range(5), 5)
    assert experts.mlp.gate_up[0].uniform_input_scale


@pytest.mark.parametrize("tokens", [1, 7])
def test_gate_and_up_may_differ_in_their_input_scales(tokens):
    spec = feed_forward("nvfp4", 3, biases=True)
    gate = replace(spec.gate, input_scale=input_scales(3))
    check_experts(replace(spec, gate=gate), tokens, 2, [0, 2, 3], 4)


@pytest.mark.parametrize(("kind", "tokens"), [("nvfp4", 19), ("mxfp4", 19), ("nvfp4", 7)])
@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's
def test_an_mlp_matches_its_twin_and_a_nan_stays_in_its_token(kind, tokens):
    spec, x = feed_forward(kind, biases=True), randn(tokens, 96)
    x[0, 5] = torch.nan
    got, expected = (
        layers.MLP(spec, DTYPE, WORKSPACE)(x),
        twins.MLP(spec, DTYPE, round_activations=True)(x),
    )
    assert distance(got[1:], expected[1:]) < TWO_GEMMS
    assert not got[0].isfinite().any()


@both_formats
def test_the_weights_are_held_once_and_can_be_counted_without_memory(kind):
    spec = feed_forward(kind, 2, hidden=1024, width=256)
    weights = {name: getattr(spec, name).to("meta") for name in ("gate", "up", "down")}
    counted = layers.Experts(replace(spec, **weights), range(2), 2, DTYPE, WORKSPACE).nbytes
    assert counted == layers.Experts(spec, range(2), 2, DTYPE, WORKSPACE).nbytes
    assert counted < 1.001 * sum(weight.nbytes for weight in weights.values())


def test_the_self_check_passes_it_until_one_scale_tensor_is_wrongly_shuffled():
    backend = Backend(DEVICE, DTYPE, machine=profile("b200"), checking=True)
    experts = backend.experts(feed_forward("nvfp4", 1, hidden=64, width=64), [0], 1)
    assert max(backend.self_check.verify(StepLimits(1)).values()) < TWO_GEMMS
    scales = experts.mlp.down.weight.scales.view(torch.uint8)
    scales.copy_(scales.roll(1, -1))
    with pytest.raises(KernelFailure, match="--disable-kernels native_small_m avoids it"):
        backend.self_check.verify(StepLimits(1))


@pytest.mark.gpu
def test_a_graph_replays_experts_on_other_routes():
    experts, inputs = check_experts(feed_forward("nvfp4", 5), 1, 3, range(5), 5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = experts(*inputs)
    inputs[1].add_(1).remainder_(5)
    graph.replay()
    assert out.equal(experts(*inputs))
