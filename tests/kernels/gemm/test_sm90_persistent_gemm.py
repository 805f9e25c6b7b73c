"""`sm90_persistent_gemm`, which runs on Hopper alone."""

import pytest
import torch

from nibble.kernels.gemm.dequant import layers, sm90_build, sm90_persistent_gemm
from nibble.kernels.gemm.dequant.tiles import PersistentTile
from nibble.kernels.reference import matmul as twins
from nibble.kernels.specs import Activation, FeedForward
from nibble.kernels.weight import Format, QuantWeight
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


@pytest.fixture(params=[sm90_build.SMALL_M, sm90_build.LARGE_M])
def block_m(request):
    return request.param


def forced(layer, dtype, **options):
    for gemm in layer.gemms:
        assert PersistentTile.kernel not in gemm.disabled
        gemm.forced_tile = PersistentTile(**options)
    return layer


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, BF16) for kind in ("nvfp4", "mxfp4", "int4", "int4-group-32", "fp8-tensor")),
        *((kind, F16) for kind in ("int4-asymmetric", "int4-asymmetric-128", "fp8-tensor")),
        *((kind, dtype) for kind in ("int8-channel", "int8-asymmetric") for dtype in LIMITS),
        ("mxfp8", BF16),
    ],
)
def test_a_linear_layer_is_right_at_every_mma_width(kind, dtype, block_m):
    for k, many in ((64, 33680), (1088, 800)):  # With so many rows, block_m is not reduced.
        weights = [random_weight(kind, n, k, dtype=dtype) for n in (many, 40)]
        linear = forced(
            layers.Linear(weights, [None] * 2, dtype, WORKSPACE), dtype, block_m=block_m
        )
        exact = torch.cat([weight.dequantize() for weight in weights]).T
        for tokens in (*range(1, 170, 8), 160, 9001):
            x = torch.randn(tokens, k + 8 + tokens % 3, device=DEVICE).to(dtype)[:, :k]
            assert distance(linear(x), x.float() @ exact) < LIMITS[dtype], (k, tokens)


@pytest.mark.parametrize(
    ("kind", "activation", "biased"),
    [
        ("nvfp4", "silu", False),
        ("mxfp4", "clamped_swiglu", True),
        ("nvfp4", "relu2", False),
        ("nvfp4", "gelu_tanh", False),
        ("nvfp4", "limited_silu", False),
    ],
)
def test_experts_are_right_under_skewed_routing_and_a_rerun_gives_the_same_bits(
    kind, activation, biased, block_m
):
    local, hidden, width = [e for e in range(90) if e % 7 != 3], 1088, 320
    gate, up, down = (
        random_weight(kind, len(local), *shape)
        for shape in ((width, hidden), (width, hidden), (hidden, width))
    )
    biases = [torch.randn(len(local), n, device=DEVICE).to(BF16) for n in (width, width, hidden)]
    gate = None if activation == "relu2" else gate
    spec = FeedForward(gate, up, down, Activation(activation, 1.5), *biases * biased)
    experts, twin = (
        layers.Experts(spec, local, 90, BF16, WORKSPACE),
        twins.Experts(spec, local, torch.float32),
    )
    odds = torch.arange(90, 0, -1, device=DEVICE) ** -1.5
    for tokens, options in [
        (3, {}),
        (700, {"block_m": block_m // 2 + 32, "num_stages": 2, "group_m": 2}),
        (3001, {}),
    ]:
        x = torch.randn(tokens, hidden, device=DEVICE).to(BF16)
        ids = torch.multinomial(odds.expand(tokens, -1), 3).int()
        topk_weights = torch.rand(tokens, 3, device=DEVICE)
        got = forced(experts, BF16, **{"block_m": block_m} | options)(x, ids, topk_weights)
        assert distance(got, twin(x.float(), ids, topk_weights)) < LIMITS[BF16] * 1.5
        for experts.down.can_fuse in (False, True):
            assert experts(x, ids, topk_weights).equal(got)
    assert not experts(
        x[:5], torch.full_like(ids[:5], 3), topk_weights[:5]
    ).any()  # on another rank
    assert not WORKSPACE.counters.any()


@pytest.mark.parametrize(
    ("num_experts", "top_k", "hidden", "width"),
    [(8, 2, 512, 1344), (385, 8, 2112, 64), (1024, 10, 320, 192)],
)
def test_a_fused_launch_gives_the_bits_of_two_launches_on_every_replay(
    num_experts, top_k, hidden, width
):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    weights = [random_weight("int4", num_experts, *shape, dtype=BF16) for shape in shapes]
    spec, local = FeedForward(*weights, Activation()), range(num_experts)
    experts = forced(
        layers.Experts(spec, local, num_experts, BF16, WORKSPACE),
        BF16,
        block_m=sm90_build.SMALL_M,
    )
    assert experts.down.can_fuse
    max_tokens = min(sm90_build.MAX_UNSORTED // top_k, sm90_build.SMALL_M)
    batches = []
    for tokens, among in [
        (1, num_experts),
        (max_tokens, top_k),
        *((max_tokens + i, num_experts) for i in (0, 1, 300)),
    ]:
        topk_weights, ids = torch.rand(tokens, among, device=DEVICE).topk(top_k)
        x = torch.randn(tokens, hidden, device=DEVICE).to(BF16)
        batches.append((x, num_experts - 1 - ids.int(), topk_weights))
    experts(*batches[-1])  # compiles
    experts(*batches[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [experts(*batch) for batch in batches]
    experts.down.can_fuse = False
    for _ in range(20):
        for x, _, _ in batches:  # Otherwise an output of up that is read too early would be right.
            x.normal_()
        graph.replay()
        assert not WORKSPACE.counters.any()
        assert all(experts(*batch).equal(got) for batch, got in zip(batches, outputs, strict=True))
    x, ids, topk_weights = (part[:4] for part in batches[2])
    expected = twins.Experts(spec, local, torch.float32)(x.float(), ids, topk_weights)
    assert distance(outputs[2][:4], expected) < LIMITS[BF16] * 1.5


@pytest.mark.parametrize("tokens", [8, 64])
@pytest.mark.parametrize("largest", [-120, -10, 2, 100])
def test_every_int4_code_is_rounded_once_at_any_scale(largest, tokens):
    mantissas = torch.arange(-256, 256, device=DEVICE) / 256  # the smallest are subnormal at -120
    scales = (mantissas * 2.0**largest).to(BF16)[:, None]
    codes = (torch.arange(32, device=DEVICE) % 16 * 0x11 ^ 0x50).byte().repeat(512, 1)
    weight = QuantWeight(Format.INT4, codes, scales, 64)
    linear = forced(layers.Linear([weight], [None], BF16, WORKSPACE), BF16, block_m=tokens)
    got = linear(torch.eye(64, device=DEVICE, dtype=BF16))
    assert got.equal(weight.dequantize().T.to(BF16))


@pytest.mark.parametrize(
    ("kind", "dtype", "split_k"),
    [("mxfp4", BF16, 4), ("mxfp4", BF16, 99), ("int4-asymmetric-128", F16, 4)],
)
def test_down_may_use_split_k_and_adds_its_bias_once(kind, dtype, split_k, block_m):
    local, hidden, width = [0, 1, 3, 4], 320, 960
    shapes = (width, hidden), (width, hidden), (hidden, width)
    weights = [random_weight(kind, len(local), *shape, dtype=dtype) for shape in shapes]
    biases = [torch.randn(len(local), n, device=DEVICE).to(dtype) for n, _ in shapes]
    spec = FeedForward(*weights, Activation("clamped_swiglu", 1.5), *biases)
    experts = forced(
        layers.Experts(spec, local, 5, dtype, WORKSPACE), dtype, block_m=block_m, split_k=split_k
    )
    for tokens in (3, 50, 900):
        x = torch.randn(tokens, hidden, device=DEVICE).to(dtype)
        topk_weights, ids = torch.rand(tokens, 5, device=DEVICE).topk(2)
        got = experts(x, ids.int(), topk_weights)
        expected = twins.Experts(spec, local, torch.float32)(x.float(), ids.int(), topk_weights)
        assert distance(got, expected) < LIMITS[dtype] * 1.5
        assert experts(x, ids.int(), topk_weights).equal(got)


def test_every_nvfp4_code_and_scale_dequantizes_exactly():
    scales = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    scales = torch.where(scales & 127 == 127, 0, scales).view(torch.float8_e4m3fn)
    codes = (torch.arange(32, device=DEVICE) % 16 * 0x11 ^ 0x50).byte().repeat(256, 1)
    weight = QuantWeight(Format.NVFP4, codes, scales[:, None].repeat(1, 4), 16)
    linear = forced(layers.Linear([weight], [None], BF16, WORKSPACE), BF16)
    assert linear(torch.eye(64, device=DEVICE, dtype=BF16)).float().equal(weight.dequantize().T)


def test_the_last_expert_past_two_gibibytes_of_weights():
    two = FeedForward(*(random_weight("nvfp4", 2, 4096, 4096) for _ in range(3)), Activation())
    many = [
        weight.map(lambda t: torch.cat([t[:1].expand(299, *t.shape[1:]), t[1:]]))
        for weight in (two.gate, two.up, two.down)
    ]
    experts = forced(
        layers.Experts(FeedForward(*many, Activation()), range(300), 300, BF16, WORKSPACE), BF16
    )
    x, topk_weights = (
        torch.randn(40, 4096, device=DEVICE).to(BF16),
        torch.rand(40, 2, device=DEVICE),
    )
    ids = topk_weights.topk(2).indices.int()
    expected = twins.Experts(two, range(2), torch.float32)(x.float(), ids, topk_weights)
    assert distance(experts(x, ids * 299, topk_weights), expected) < LIMITS[BF16]
