"""The MoE router: logits, scores and the (grouped) top-k selection of experts.

A small batch takes one fused launch, with a program for each token and expert. A larger one takes
a split-K GEMM for the logits, and then a top-k kernel with one warp for each token.

A padded step gives `num_real_tokens`, int32 [1]. Later tokens are routed as the first is, so that
no expert's weights are read for padding alone. It is loaded before the PDL wait.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    num_sms,
    nvidia_arch,
    pdl_options,
    pdl_wait,
)
from nibble.kernels.runtime.workspace import Workspace, is_last_block
from nibble.kernels.specs import Router

# The limits of the fused launch, which reads the weight again for every token, from L2.
FUSED_MAX_TOKENS = 8
FUSED_MAX_BYTES = 8 << 20
MAX_SPLITS = 8
BLOCK_TOKENS = 64
CUBLAS_MIN_WORK = 2**31  # multiply-adds. On an H100, it wins from about here on.
SELECTED = tl.constexpr(-(2**31))  # below every sort key; marks an expert that is already selected


@dataclass(frozen=True)
class RouterConfig:
    """The compile-time constants of a `Router`."""

    num_experts: int
    top_k: int
    scoring: str
    renormalize: bool
    num_groups: int
    top_groups: int
    scale: float
    num_shared: int
    shared_gate: bool

    @property
    def num_logits(self) -> int:
        """The number of rows of the weight, and so of logits for each token."""
        return self.num_experts + self.shared_gate

    @property
    def block(self) -> int:
        return triton.next_power_of_2(self.num_experts)

    @property
    def block_groups(self) -> int:
        return triton.next_power_of_2(self.num_groups)


@triton.jit
def _sort_keys(values: tl.tensor) -> tl.tensor:
    """Map floats to integers of the same order. NaN is ordered too, and a warp's max is faster."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), SELECTED + 2)


@triton.jit
def _topk_ranks(keys: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Rank the COUNT largest keys from 0, and give the rest COUNT. Ties go to the lower index."""
    index = tl.arange(0, keys.shape[0])
    ranks = tl.full(keys.shape, COUNT, tl.int32)
    for rank in tl.static_range(COUNT):
        best = index == tl.min(tl.where(keys == tl.max(keys), index, keys.shape[0]))
        ranks = tl.where(best, rank, ranks)
        keys = tl.where(best, SELECTED, keys)
    return ranks


@triton.jit
def _in_top_groups(choice_scores: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether each expert is in a top group. A group scores the sum of its two best experts."""
    experts, groups = tl.arange(0, C.block)[None, :], tl.arange(0, C.block_groups)
    member = experts // (C.num_experts // C.num_groups) == groups[:, None]
    table = tl.where(member, choice_scores[None, :], -float("inf"))
    group_scores = tl.max(table, 1)
    if C.num_experts > C.num_groups:
        best = tl.min(tl.where(table == group_scores[:, None], experts, C.block), 1)
        group_scores += tl.max(tl.where(experts == best[:, None], -float("inf"), table), 1)
    ranks = _topk_ranks(
        tl.where(groups < C.num_groups, _sort_keys(group_scores), SELECTED), C.top_groups
    )
    return tl.max(tl.where(member & (ranks < C.top_groups)[:, None], 1, 0), 0) > 0


@triton.jit
def _load_biases(bias: tl.tensor, C: tl.constexpr) -> tl.tensor:
    experts = tl.arange(0, C.block)
    values = tl.full([C.block], 0, tl.float32)
    if bias is not None:
        values = tl.load(bias + experts, experts < C.num_experts, 0.0).to(tl.float32)
    return values


@triton.jit
def _routed_as(token: tl.tensor, num_real_tokens: tl.tensor) -> tl.tensor:
    """The token whose logits choose this one's experts."""
    if num_real_tokens is not None:
        token = tl.where(token < tl.load(num_real_tokens), token, 0)
    return token


@triton.jit
def _select_experts(
    logits: tl.tensor,
    choice_biases: tl.tensor,
    expert_scales: tl.tensor,
    gate: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    HAS_CHOICE_BIAS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Store one token's top-k ids and weights, the best first, and then the shared experts'."""
    experts = tl.arange(0, C.block)
    valid = experts < C.num_experts
    if expert_scales is not None:
        factors = tl.load(expert_scales + experts, valid, 0.0)
    logits = tl.where(valid, logits, -float("inf"))
    if C.scoring == "softmax":
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    elif C.scoring == "sqrtsoftplus":
        small = tl.exp(-tl.abs(logits))  # Added to 1, a tiny one would be rounded away.
        scores = tl.sqrt(tl.maximum(logits, 0.0) + tl.where(small < 1e-4, small, tl.log(1 + small)))
    else:
        scores = tl.sigmoid(logits)
    # Logits rank as scores do, and still differ where those have rounded to 0 or 1.
    choice_scores = scores + choice_biases if HAS_CHOICE_BIAS or C.num_groups > 1 else logits
    keys = _sort_keys(choice_scores)
    if C.num_groups > 1:
        keys = tl.where(_in_top_groups(choice_scores, C), keys, SELECTED + 1)
    ranks = _topk_ranks(tl.where(valid, keys, SELECTED), C.top_k)
    selected = ranks < C.top_k
    if C.renormalize:
        scores /= tl.maximum(tl.sum(tl.where(selected, scores, 0.0)), 1e-20)
    if expert_scales is not None:
        scores *= factors
    tl.store(topk_ids + ranks, experts, selected)
    tl.store(topk_weights + ranks, scores * C.scale, selected)
    for shared in tl.static_range(tl.constexpr(C.num_shared)):
        tl.store(topk_ids + C.top_k + shared, C.num_experts + shared)
        tl.store(topk_weights + C.top_k + shared, tl.sigmoid(gate) if C.shared_gate else 1.0)


@triton.jit(do_not_specialize=["num_real_tokens"])
def router_fused(
    x: tl.tensor,
    num_real_tokens: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    logits: tl.tensor,
    counters: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    x_stride: int,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program (e, t) computes one logit, and the last of token t to arrive selects its experts.

    x [T, HIDDEN]; weight [rows, HIDDEN]; logits float32 [T, rows], scratch;
    topk_ids, topk_weights [T, top_k + shared]
    """
    expert, token = tl.program_id(0), tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    row = tl.load(weight + expert * HIDDEN + columns, columns < HIDDEN, 0.0)
    biases, choice_biases = _load_biases(bias, C), _load_biases(choice_bias, C)
    source = _routed_as(token, num_real_tokens)
    pdl_wait(PDL)
    values = tl.load(x + source * x_stride + columns, columns < HIDDEN, 0.0)
    logits += token * C.num_logits
    tl.store(logits + expert, tl.sum(values.to(tl.float32) * row.to(tl.float32)))
    if is_last_block(counters + token, C.num_logits):
        experts = tl.arange(0, C.block)
        biased = tl.load(logits + experts, experts < C.num_experts, 0.0, cache_modifier=".cg")
        biased += biases
        gate = tl.load(logits + C.num_experts, cache_modifier=".cg") if C.shared_gate else 0.0
        first = token * (C.top_k + C.num_shared)
        _select_experts(
            biased,
            choice_biases,
            expert_scales,
            gate,
            topk_ids + first,
            topk_weights + first,
            choice_bias is not None,
            C,
        )


@triton.jit(do_not_specialize=["num_tokens", "steps"])
def router_logits(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    x_stride: int,
    num_tokens: int,
    steps: int,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """logits[t, s] = x[t] @ weight.T over split s of K, which has `steps` tiles, in float32."""
    experts = tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E)[None, :]
    tokens = tl.program_id(1).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    split = tl.program_id(2)
    total = tl.zeros([BLOCK_T, BLOCK_E], tl.float32)
    pdl_wait(PDL)
    for step in range(split * steps, split * steps + steps):
        columns = step * BLOCK_K + tl.arange(0, BLOCK_K)
        k_row, k_column = columns[None, :], columns[:, None]
        a = tl.load(x + tokens * x_stride + k_row, (tokens < num_tokens) & (k_row < HIDDEN), 0.0)
        b = tl.load(
            weight + experts * HIDDEN + k_column, (experts < EXPERTS) & (k_column < HIDDEN), 0.0
        )
        if a.dtype == tl.bfloat16 and b.dtype == tl.float32:
            # Three bfloat16 terms hold every bit of a float32, and go to the tensor cores.
            for _ in tl.static_range(3):
                term = b.to(tl.bfloat16)
                total = tl.dot(a, term, total)
                b -= term.to(tl.float32)
        else:
            if a.dtype != b.dtype:
                a, b = a.to(tl.float32), b.to(tl.float32)
            total = tl.dot(a, b, total, input_precision="ieee")
    pointers = logits + (tokens * tl.num_programs(2) + split) * EXPERTS + experts
    tl.store(pointers, total, (tokens < num_tokens) & (experts < EXPERTS))


@triton.jit(do_not_specialize=["num_real_tokens", "splits"])
def router_topk(
    logits: tl.tensor,
    num_real_tokens: tl.tensor,
    bias: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    splits: int,
    MAX_SPLITS: tl.constexpr,
    C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program sums one token's logits [T, splits, rows] in order, and selects its experts."""
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, C.block)
    biased, choice_biases = _load_biases(bias, C), _load_biases(choice_bias, C)
    source = _routed_as(token, num_real_tokens)
    pdl_wait(PDL)
    gate = 0.0
    for split in tl.static_range(MAX_SPLITS):
        pointers = logits + (source * splits + split) * C.num_logits
        biased += tl.load(pointers + experts, (experts < C.num_experts) & (split < splits), 0.0)
        if C.shared_gate:
            gate += tl.load(pointers + C.num_experts, split < splits, 0.0)
    first = token * (C.top_k + C.num_shared)
    _select_experts(
        biased,
        choice_biases,
        expert_scales,
        gate,
        topk_ids + first,
        topk_weights + first,
        choice_bias is not None,
        C,
    )


def route(
    x: Tensor, router: Router, workspace: Workspace, num_real_tokens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Route x [T, hidden]: topk_ids, int32, and topk_weights, float32, both [T, top_k + shared]."""
    (num_tokens, hidden), weight = x.shape, router.weight.contiguous()
    if x.stride(1) != 1:
        x = x.contiguous()
    if num_tokens > min(FUSED_MAX_TOKENS, max(1, FUSED_MAX_BYTES // weight.nbytes)):
        return select_experts(_split_logits(x, weight), router, num_real_tokens)
    topk_ids, topk_weights = _outputs(x, router)
    if num_tokens:
        block = next_power_of_2(hidden)
        launch_kernel(
            router_fused,
            (len(weight), num_tokens),
            *(x, num_real_tokens, weight, router.bias, router.choice_bias, router.expert_scales),
            topk_weights.new_empty((num_tokens, len(weight))),
            *(workspace.counters, topk_ids, topk_weights, x.stride(0)),
            HIDDEN=hidden,
            BLOCK=block,
            C=_config(router),
            # One warp needs no barriers. Use more only if a row would not fit its registers.
            num_warps=min(max(block * weight.itemsize // 8192, 1), 16),
            **pdl_options(x.device),
        )
    return topk_ids, topk_weights


def select_experts(
    logits: Tensor, router: Router, num_real_tokens: Tensor | None, max_splits: int = MAX_SPLITS
) -> tuple[Tensor, Tensor]:
    """Sum partial logits [T, splits, rows], and return what `route` does."""
    topk_ids, topk_weights = _outputs(logits, router)
    launch_kernel(
        router_topk,
        (len(logits),),
        *(logits, num_real_tokens, router.bias, router.choice_bias, router.expert_scales),
        *(topk_ids, topk_weights, logits.shape[1]),
        MAX_SPLITS=max_splits,
        C=_config(router),
        num_warps=1,
        **pdl_options(logits.device),
    )
    return topk_ids, topk_weights


def _outputs(x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    shape = len(x), router.top_k + router.num_shared
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


def _config(router: Router) -> RouterConfig:
    return RouterConfig(
        router.num_experts,
        router.top_k,
        router.scoring,
        router.renormalize,
        router.num_groups,
        router.top_groups,
        float(router.scale),
        router.num_shared,
        router.shared_gate,
    )


def _split_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Compute partial logits [T, splits, rows], by split-K where that is needed to fill the GPU."""
    (num_tokens, hidden), num_experts = x.shape, len(weight)
    same_halves = x.dtype == weight.dtype != torch.float32
    suits_cublas = num_tokens * weight.numel() >= CUBLAS_MIN_WORK and num_experts % 8 == 0
    if same_halves and suits_cublas and x.is_cuda and nvidia_arch(x.device):
        return torch.mm(x, weight.T, out_dtype=torch.float32)[:, None]
    block_e = 32 if num_experts <= 32 else 64
    block_k = 64 if x.dtype == torch.bfloat16 else 32
    if same_halves:
        block_k = 128
    tiles = cdiv(num_experts, block_e), cdiv(num_tokens, BLOCK_TOKENS)
    k_tiles = cdiv(hidden, block_k)
    wanted = min(max(num_sms(x.device) // (tiles[0] * tiles[1]), 1), MAX_SPLITS)
    steps = cdiv(k_tiles, wanted)
    splits = cdiv(k_tiles, steps)
    logits = x.new_empty((num_tokens, splits, num_experts), dtype=torch.float32)
    launch_kernel(
        router_logits,
        (*tiles, splits),
        x,
        weight,
        logits,
        x.stride(0),
        num_tokens,
        steps,
        EXPERTS=num_experts,
        HIDDEN=hidden,
        BLOCK_T=BLOCK_TOKENS,
        BLOCK_E=block_e,
        BLOCK_K=block_k,
        **pdl_options(x.device),
    )
    return logits
