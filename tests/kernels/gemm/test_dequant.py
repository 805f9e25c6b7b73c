from dataclasses import replace

import pytest
import torch

from nibble.kernels.gemm.dequant import layers, layout
from nibble.kernels.gemm.dequant.layout import pack, unpack_codes
from nibble.kernels.gemm.dequant.tiles import GemvTile, GroupedTile
from nibble.kernels.moe.permute import LocalExperts, Routes, sort_routes, sum_routes
from nibble.kernels.reference import matmul as twins
from nibble.kernels.specs import Activation, FeedForward
from nibble.kernels.weight import Format, QuantWeight
from tests.kernels.gemm.padding import check_padding
from tests.kernels.weights import KINDS, random_weight
from tests.support import DEVICE, HALF_DTYPES, WORKSPACE, distance

LIMITS = {torch.bfloat16: 0.008, torch.float16: 0.001, torch.float32: 1e-5}
DTYPE = HALF_DTYPES[0]


@pytest.fixture(params=[2, 4], ids=["hopper-order", "other-order"])
def either_order(request, monkeypatch):
    monkeypatch.setattr(layout, "column_run", lambda *weight: request.param)


def randn(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def random_routes(tokens, experts, top_k):
    ids = torch.rand(tokens, experts, device=DEVICE).topk(top_k).indices.int()
    return ids, torch.rand(tokens, top_k, device=DEVICE)


def feed_forward(kinds, *lead, hidden=96, width=160, activation="silu", biases=False):
    gate, up, down = [kinds] * 3 if isinstance(kinds, str) else kinds
    return FeedForward(
        None if activation == "relu2" else random_weight(gate, *lead, width, hidden, dtype=DTYPE),
        random_weight(up, *lead, width, hidden, dtype=DTYPE),
        random_weight(down, *lead, hidden, width, dtype=DTYPE),
        Activation(activation, 1.5),
        *(randn(*lead, n) for n in (width, width, hidden) if biases),
    )


def check_experts(spec, tokens, top_k, local, num_experts):
    x, routes = randn(tokens, spec.up.k), random_routes(tokens, num_experts, top_k)
    expected = twins.Experts(spec, local, torch.float32)(x.float(), *routes)
    experts = layers.Experts(spec, local, num_experts, DTYPE, WORKSPACE)
    got = experts(x, *routes)
    assert distance(got, expected) < LIMITS[DTYPE] * 1.5
    return experts, x, routes, got


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4", "int4", "int8-channel", "fp8-tensor"])
@pytest.mark.parametrize("k", [32, 96, 2880])
def test_repacking_keeps_every_bit_of_the_codes(kind, k, either_order):
    weight = random_weight(kind, 3, 24, k)
    codes = unpack_codes(pack([weight], [None], DTYPE))
    assert codes[:, :24].equal(weight.codes.view(torch.uint8))


@pytest.mark.parametrize("kind", ["int4", "mxfp8"])
def test_bf16_scales_of_any_size_are_stored_below_four_and_keep_their_values(kind):
    weight = random_weight(kind, 5, 16, 256, dtype=torch.bfloat16)
    sizes = torch.tensor([0, 2.0**-125, 1, -4000, 2.0**120], device=DEVICE)[:, None, None]
    scales = (weight.scales.float() * sizes).bfloat16()
    packed = pack([replace(weight, scales=scales)], [None], torch.bfloat16)
    stored = packed.scales.permute(0, 1, 4, 3, 2).flatten(1, 3).double()
    assert stored.abs().max() < 4
    assert (stored * packed.alpha[:, None]).equal(scales.double())


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 17])
def test_a_linear_layer_takes_every_format_at_ragged_widths(kind, tokens, dtype):
    k = {"nvfp4": 272, "mxfp4": 288}.get(kind, 296)
    weights = [random_weight(kind, n, k, dtype=dtype) for n in (40, 24)]
    biases = [None, randn(24, dtype=dtype)]
    x = randn(tokens, k + 8, dtype=dtype)[:, :k]
    expected = twins.Linear(weights, biases, torch.float32)(x.float())
    assert distance(layers.Linear(weights, biases, dtype, WORKSPACE)(x), expected) < LIMITS[dtype]


@pytest.mark.parametrize("kind", ["nvfp4", "int8-asymmetric"])
def test_float32_is_not_rounded_on_the_way(kind, either_order):
    weight, x = random_weight(kind, 35, 96), randn(9, 96, dtype=torch.float32)
    got = layers.Linear([weight], [None], torch.float32, WORKSPACE)(x)
    assert distance(got, x.double() @ weight.dequantize().double().T) < LIMITS[torch.float32]


@pytest.mark.parametrize("format", [Format.NVFP4, Format.MXFP4])
def test_every_fp4_code_and_scale_dequantizes_exactly(format):
    """Zero, subnormal and negative scales too. One-hot inputs read the matrix back."""
    dtype = torch.float32 if torch.float16 == DTYPE else DTYPE
    scales = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    if format is Format.NVFP4:
        scales, group = scales[scales & 127 != 127].view(torch.float8_e4m3fn), 16
    else:
        scales, group = scales[4:250], 32
    codes = (torch.arange(16, device=DEVICE) * 0x11 ^ 0x50).byte().repeat(len(scales), 1)
    weight = QuantWeight(format, codes, scales[:, None].repeat(1, 32 // group), group)
    got = layers.Linear([weight], [None], dtype, WORKSPACE)(
        torch.eye(32, device=DEVICE, dtype=dtype)
    )
    exact = weight.dequantize().T
    if format is Format.MXFP4:  # scaled to the largest, the smallest fall below float32's range
        got, exact = got[:, 128:], exact[:, 128:]
    assert got.float().equal(exact)


@pytest.mark.parametrize("tokens", [1, 64])
def test_every_mxfp8_code_dequantizes_exactly(tokens):
    """On a GPU, the two batches reach a GEMV and a GEMM."""
    dtype = torch.float32 if torch.float16 == DTYPE else DTYPE
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(4, 64).repeat(8, 1)
    codes = codes.where(codes & 127 != 127, 0).view(torch.float8_e4m3fn)
    scales = (torch.arange(64, device=DEVICE) - 50).exp2().bfloat16().view(32, 2)
    weight = QuantWeight(Format.FP8, codes, scales, 32)
    x = torch.eye(64, device=DEVICE, dtype=dtype)[-tokens:]
    got = layers.Linear([weight], [None], dtype, WORKSPACE)(x)
    assert got.float().equal(weight.dequantize().T[-tokens:])


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4", "int4-asymmetric", "int8-channel", "plain"])
@pytest.mark.parametrize("tokens", [1, 21])
def test_experts_match_their_twin(kind, tokens):
    check_experts(feed_forward(kind, 5), tokens, 3, range(5), 5)


@pytest.mark.parametrize("activation", ["clamped_swiglu", "relu2", "limited_silu", "gelu_tanh"])
@pytest.mark.parametrize("tokens", [2, 9])
def test_experts_with_biases_and_other_activations(activation, tokens):
    spec = feed_forward("nvfp4", 4, width=112, activation=activation, biases=True)
    check_experts(spec, tokens, 2, range(4), 4)


@pytest.mark.parametrize("kinds", ["int4-act-order", ("mxfp4", "plain", "fp8-block")])
def test_gate_up_and_down_may_differ_in_kind(kinds):
    check_experts(feed_forward(kinds, 3), 7, 2, range(3), 3)


@pytest.mark.parametrize("tokens", [2, 13])
def test_routes_to_experts_on_other_ranks_add_nothing(tokens):
    check_experts(feed_forward("nvfp4", 4, biases=True), tokens, 4, [1, 4, 5, 6], 7)


@pytest.mark.parametrize("local", [[0, 1], [1]], ids=["all-local", "expert-map"])
@pytest.mark.parametrize("tile", [GemvTile(split_k=1), GroupedTile()], ids=lambda tile: tile.kernel)
def test_a_padding_id_adds_nothing(tile, local, monkeypatch):
    spec = feed_forward("nvfp4", len(local), hidden=32, width=32, biases=True)
    experts = layers.Experts(spec, local, 2, DTYPE, WORKSPACE)
    for gemm in experts.gemms:
        gemm.forced_tile = tile
    check_padding(
        experts, twins.Experts(spec, local, torch.float32), LIMITS[DTYPE] * 1.5, monkeypatch
    )


def test_act_order_weights_can_be_counted_on_the_meta_device():
    weight = random_weight("int4-act-order", 32, 64)
    real, meta = (
        layers.Linear([w, w], [None] * 2, DTYPE, WORKSPACE) for w in (weight, weight.to("meta"))
    )
    assert meta.nbytes == real.nbytes


def test_a_rerun_gives_the_same_bits_and_empty_experts_do_no_harm():
    experts, x, routes, first = check_experts(feed_forward("nvfp4", 24), 6, 2, range(24), 24)
    assert experts(x, *routes).equal(first)


@pytest.mark.parametrize(("tokens", "biased"), [(1, False), (3, True)])
def test_a_matrix_of_a_few_rows_matches_its_twin(tokens, biased):
    weights = [random_weight("plain", n, 200) for n in (6, 5)]
    biases, x = [None, randn(5) if biased else None], randn(tokens, 300)[:, :200]
    expected = twins.Linear(weights, biases, torch.float32)(x.float())
    assert distance(layers.Linear(weights, biases, DTYPE, WORKSPACE)(x), expected) < LIMITS[DTYPE]


@pytest.mark.parametrize("kind", ["nvfp4", "plain"])
@pytest.mark.parametrize("tokens", [1, 19])
def test_an_mlp_matches_its_twin(kind, tokens):
    spec, x = feed_forward(kind, biases=True), randn(tokens, 96)
    expected = twins.MLP(spec, torch.float32)(x.float())
    assert distance(layers.MLP(spec, DTYPE, WORKSPACE)(x), expected) < LIMITS[DTYPE] * 1.5


@pytest.mark.parametrize(
    "tile",
    [
        GroupedTile(32, 64, 64, extra_m=16, tail_m=16, n_tiles=2, group_m=3),
        GroupedTile(32, 64, 64, tail_m=16, split_k=2),
        GemvTile(block_n=32, block_k=64, split_k=2),
    ],
)
def test_uneven_tiles_cover_every_route(tile):
    tokens = 100 if isinstance(tile, GroupedTile) else 3
    weight, (ids, topk_weights) = random_weight("nvfp4", 3, 200, 144), random_routes(tokens, 3, 2)
    x = randn(tokens * 2, 144)
    routes = LocalExperts(range(3), 3, DEVICE).routes(ids, topk_weights, sort=True)
    gemm = layers.Gemm([weight], [None], DTYPE, WORKSPACE, num_experts=3, down=True)
    gemm.forced_tile = tile
    got = gemm(x, routes)
    if isinstance(tile, GroupedTile):
        got = sum_routes(got, routes)
    outputs = torch.einsum("tpk,tpnk->tpn", x.view(tokens, 2, -1).float(), weight.dequantize()[ids])
    assert distance(got, (outputs * topk_weights[..., None]).sum(1)) < LIMITS[DTYPE]


def test_the_sum_of_routes_adds_up_the_k_splits_of_each():
    (ids, topk_weights), parts = random_routes(5, 6, 2), randn(3, 5, 2, 40)
    got = sum_routes(parts.view(-1, 40), Routes(ids, topk_weights, None))
    assert distance(got, (parts.float() * topk_weights[..., None]).sum((0, 2))) < LIMITS[DTYPE]


@pytest.mark.parametrize("tokens", [1, 257, 2100])
def test_sorting_lists_each_experts_routes_in_order(tokens):
    ids, _ = random_routes(tokens, 6, 3)
    local = [0, 2, 5]
    order, counts = sort_routes(ids, ids.new_tensor(local))
    for index, expert in enumerate(local):
        expected = (ids.flatten() == expert).nonzero().flatten()
        assert order[index, : counts[index]].tolist() == expected.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40])
def test_experts_past_two_gibibytes_of_weights(tokens):
    spec = feed_forward("nvfp4", 2, hidden=4096, width=4096)
    many = {
        name: getattr(spec, name).map(lambda t: torch.cat([t[:1].expand(299, *t.shape[1:]), t[1:]]))
        for name in ("gate", "up", "down")
    }
    x, (ids, topk_weights) = randn(tokens, 4096), random_routes(tokens, 2, 2)
    got = layers.Experts(replace(spec, **many), range(300), 300, DTYPE, WORKSPACE)(
        x, ids * 299, topk_weights
    )
    expected = twins.Experts(spec, range(2), torch.float32)(x.float(), ids, topk_weights)
    assert distance(got, expected) < LIMITS[DTYPE]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["nvfp4", "int4"])
def test_large_tiles_are_right_over_a_long_main_loop(kind):
    """K is long enough for a race between a WGMMA and the next unpacking to show."""
    spec = feed_forward(kind, 5, hidden=1088, width=832, activation="clamped_swiglu", biases=True)
    experts = layers.Experts(spec, range(5), 5, DTYPE, WORKSPACE)
    for gemm in experts.gemms:
        gemm.forced_tile = GroupedTile(128, 128, 64, extra_m=16, tail_m=32, group_m=8)
    x, routes = randn(3001, 1088), random_routes(3001, 5, 3)
    expected = twins.Experts(spec, range(5), torch.float32)(x.float(), *routes)
    got = experts(x, *routes)
    assert distance(got, expected) < LIMITS[DTYPE] * 1.5
    assert experts(x, *routes).equal(got)
