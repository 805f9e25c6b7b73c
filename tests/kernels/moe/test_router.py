from functools import partial

import pytest
import torch

from nibble.kernels.moe import router as routing
from nibble.kernels.reference import routing as twin
from nibble.kernels.specs import Router
from tests.support import DEVICE, HALF_DTYPES, WORKSPACE, distance

HALF = HALF_DTYPES[0]
# experts, hidden, activation dtype, weight dtype, options
ROUTERS = {
    "qwen": (16, 256, HALF, HALF, {"top_k": 8}),
    "unnormalized": (6, 40, torch.float32, torch.float32, {"top_k": 2, "renormalize": False}),
    "gemma": (6, 32, HALF, HALF, {"top_k": 2, "expert_scales": 1 + torch.arange(6.0).to(DEVICE)}),
    "gpt-oss": (32, 360, HALF, HALF, {"top_k": 4, "bias": True}),
    "every-expert": (3, 32, HALF, HALF, {"top_k": 3, "scoring": "sigmoid"}),
    "shared": (8, 32, HALF, HALF, {"top_k": 3, "scoring": "sigmoid", "num_shared": 2}),
    "gated-shared": (33, 32, HALF, HALF, {"top_k": 3, "num_shared": 1, "shared_gate": True}),
    "deepseek": (
        24,
        72,
        HALF,
        torch.float32,
        {
            "top_k": 5,
            "scoring": "sigmoid",
            "choice_bias": True,
            "num_groups": 6,
            "top_groups": 2,
            "scale": 2.5,
        },
    ),
}


def make(experts, hidden, dtype, weight_dtype, options, tokens):
    options = dict(options)
    if options.get("bias"):
        options["bias"] = torch.randn(experts).to(DEVICE, dtype)
    if options.get("choice_bias"):  # negative merits must still beat the dropped groups
        options["choice_bias"] = 0.3 * torch.randn(experts).to(DEVICE) - 1
    weight = (torch.randn(experts, hidden) / hidden**0.5).to(DEVICE, weight_dtype)
    x = torch.randn(tokens, hidden + 16).to(DEVICE, dtype)[:, :hidden]
    return x, Router(weight, **options)


def assert_matches_twin(x, router):
    ids, weights = routing.route(x, router, WORKSPACE)
    expected_ids, expected_weights = twin.route(x, router)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert torch.equal(ids, expected_ids)
    assert distance(weights, expected_weights) < 1e-5
    assert not WORKSPACE.counters.any()


@pytest.mark.parametrize("tokens", [2, routing.FUSED_MAX_TOKENS + 1])
@pytest.mark.parametrize("name", ROUTERS)
def test_routing_matches_its_twin(name, tokens):
    assert_matches_twin(*make(*ROUTERS[name], tokens))


@pytest.mark.parametrize(("experts", "tokens"), [(130, 1), (512, 9), (6, routing.BLOCK_TOKENS + 1)])
def test_experts_and_tokens_may_pass_a_tile(experts, tokens):
    assert_matches_twin(*make(experts, 64, HALF, HALF, {"top_k": 2}, tokens))


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (257, {"top_k": 8, "num_shared": 1, "shared_gate": True}),
        (512, {"top_k": 10}),
        (512, {"top_k": 22, "scoring": "sigmoid", "choice_bias": True, "scale": 5.0}),
    ],
    ids=["qwen3.6", "qwen3-next", "nemotron-super"],
)
def test_many_experts_are_picked_of_hundreds(rows, options):
    assert_matches_twin(*make(rows, 64, HALF, HALF, options, routing.FUSED_MAX_TOKENS + 1))


@pytest.mark.gpu
def test_logits_from_cublas_give_the_twin_s_routing(monkeypatch):
    monkeypatch.setattr(routing, "CUBLAS_MIN_WORK", 0)
    assert_matches_twin(*make(*ROUTERS["gpt-oss"], tokens=20))


@pytest.mark.parametrize("tokens", [4, routing.FUSED_MAX_TOKENS + 1])
@pytest.mark.parametrize(
    "route", [partial(routing.route, workspace=WORKSPACE), twin.route], ids=["triton", "twin"]
)
def test_padding_tokens_go_to_the_experts_of_the_first_token(route, tokens):
    x, router = make(*ROUTERS["gated-shared"], tokens)
    query_start_loc = torch.tensor([0, 2], dtype=torch.int32, device=DEVICE)
    ids, weights = route(x, router, num_real_tokens=query_start_loc[-1:])
    expected_ids, expected_weights = twin.route(x[[0, 1] + [0] * (tokens - 2)], router)
    assert torch.equal(ids, expected_ids)
    assert distance(weights, expected_weights) < 1e-5


def test_shared_experts_follow_the_picks_with_their_own_weight():
    x = torch.tensor([[0.2, 0.6, 0.4, 0.9]]).logit()
    router = Router(torch.eye(4), 2, "sigmoid", scale=2.0, num_shared=2, shared_gate=True)
    ids, weights = twin.route(x, router)
    assert ids.tolist() == [[1, 2, 3, 4]]
    assert weights[0].tolist() == pytest.approx([1.2, 0.8, 0.9, 0.9])
    ids, weights = twin.route(x, Router(torch.eye(4), 1, scale=2.0, num_shared=1))
    assert (ids.tolist(), weights.tolist()) == ([[3, 4]], [[2.0, 1.0]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tokens", [3, routing.FUSED_MAX_TOKENS + 1])
@pytest.mark.parametrize("name", ["unnormalized", "deepseek"])
@pytest.mark.parametrize(
    "route", [partial(routing.route, workspace=WORKSPACE), twin.route], ids=["triton", "twin"]
)
def test_ids_are_distinct_and_in_range_whatever_the_input(route, name, tokens):
    x, router = make(*ROUTERS[name], tokens)
    x[0], x[1, 0], x[2] = torch.nan, torch.inf, 0
    for row in route(x, router)[0].tolist():
        assert len(set(row) & set(range(len(router.weight)))) == router.top_k


def test_the_twin_picks_by_bias_within_the_best_groups_and_weighs_by_score():
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.5, 0.3, 0.2]])
    choice_bias = torch.tensor([0, 0, 0, 0, 0.5, 0.5])  # the groups are worth 1.0, 1.1 and 1.5
    router = Router(torch.eye(6), 3, "sigmoid", True, None, choice_bias, 3, 2, scale=2.2)
    ids, weights = twin.route(scores.logit(), router)
    assert ids.tolist() == [[4, 5, 2]]
    assert weights[0].tolist() == pytest.approx([0.6, 0.4, 1.2])
