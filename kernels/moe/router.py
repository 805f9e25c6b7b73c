"""The router: logits, scores and the choice of experts.

A few tokens take one launch, with a program for each token and expert. More take a matrix product
and then a warp for each token.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import (
    launch_kernel,
    next_power_of_2,
    num_sms,
    pdl_options,
    pdl_wait,
)
from nibble.kernels.runtime.workspace import Workspace, is_last_block
from nibble.kernels.specs import Router

# The single launch reads the weight again for every token, from the L2 cache.
FEW_TOKENS = 8
FEW_TOKENS_BYTES = 8 << 20
MAX_SPLITS = 8
BLOCK_TOKENS = 64
TAKEN = tl.constexpr(-(2**31))  # below every key


@dataclass(frozen=True)
class RouterConfig:
    """What the kernels know of a `Router` when they are compiled."""

    experts: int
    top_k: int
    softmax: bool
    renormalize: bool
    groups: int
    top_groups: int
    scale: float
    shared: int
    shared_gate: bool

    @property
    def rows(self) -> int:
        """Of the weight, and so a token's logits."""
        return self.experts + self.shared_gate

    @property
    def block(self) -> int:
        return triton.next_power_of_2(self.experts)

    @property
    def block_groups(self) -> int:
        return triton.next_power_of_2(self.groups)


@triton.jit
def _keys(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats. NaN gets a place too, and a warp's max is one step."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), TAKEN + 2)


@triton.jit
def _places(keys: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """0 to COUNT - 1 for the largest keys and COUNT for the rest. The first of equals wins."""
    index = tl.arange(0, keys.shape[0])
    places = tl.full(keys.shape, COUNT, tl.int32)
    for place in tl.static_range(COUNT):
        best = index == tl.min(tl.where(keys == tl.max(keys), index, keys.shape[0]))
        places = tl.where(best, place, places)
        keys = tl.where(best, TAKEN, keys)
    return places


@triton.jit
def _in_best_groups(merits: tl.tensor, C: tl.constexpr) -> tl.tensor:
    experts, groups = tl.arange(0, C.block)[None, :], tl.arange(0, C.block_groups)
    member = experts // (C.experts // C.groups) == groups[:, None]
    table = tl.where(member, merits[None, :], -float("inf"))
    worth = tl.max(table, 1)
    if C.experts > C.groups:
        best = tl.min(tl.where(table == worth[:, None], experts, C.block), 1)
        worth += tl.max(tl.where(experts == best[:, None], -float("inf"), table), 1)
    places = _places(tl.where(groups < C.groups, _keys(worth), TAKEN), C.top_groups)
    return tl.max(tl.where(member & (places < C.top_groups)[:, None], 1, 0), 0) > 0


@triton.jit
def _load_biases(bias: tl.tensor, C: tl.constexpr) -> tl.tensor:
    experts = tl.arange(0, C.block)
    values = tl.full([C.block], 0, tl.float32)
    if bias is not None:
        values = tl.load(bias + experts, experts < C.experts, 0.0).to(tl.float32)
    return values


@triton.jit
def _choose(
    logits: tl.tensor,
    preferences: tl.tensor,
    gate: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    BY_SCORE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Writes one token's ids and weights, the best first, and then those of shared experts."""
    experts = tl.arange(0, C.block)
    real = experts < C.experts
    logits = tl.where(real, logits, -float("inf"))
    if C.softmax:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(logits)
    # Logits rank as scores do, and still differ where those have rounded to 0 or 1.
    merits = scores + preferences if BY_SCORE or C.groups > 1 else logits
    keys = _keys(merits)
    if C.groups > 1:
        keys = tl.where(_in_best_groups(merits, C), keys, TAKEN + 1)
    places = _places(tl.where(real, keys, TAKEN), C.top_k)
    picked = places < C.top_k
    if C.renormalize:
        scores /= tl.maximum(tl.sum(tl.where(picked, scores, 0.0)), 1e-20)
    tl.store(ids + places, experts, picked)
    tl.store(weights + places, scores * C.scale, picked)
    for shared in tl.static_range(tl.constexpr(C.shared)):
        tl.store(ids + C.top_k + shared, C.experts + shared)
        tl.store(weights + C.top_k + shared, tl.sigmoid(gate) if C.shared_gate else 1.0)


@triton.jit
def _route_few(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    choice_bias: tl.tensor,
    logits: tl.tensor,
    counters: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    x_stride: int,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program (e, t) makes one logit, and the last one of token t chooses its experts.

    x [T, HIDDEN]; weight [rows, HIDDEN]; logits float32 [T, rows], scratch;
    ids, weights [T, top_k + shared]
    """
    expert, token = tl.program_id(0), tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    row = tl.load(weight + expert * HIDDEN + columns, columns < HIDDEN, 0.0)
    offsets, preferences = _load_biases(bias, C), _load_biases(choice_bias, C)
    pdl_wait(PDL)
    values = tl.load(x + token * x_stride + columns, columns < HIDDEN, 0.0)
    logits += token * C.rows
    tl.store(logits + expert, tl.sum(values.to(tl.float32) * row.to(tl.float32)))
    if is_last_block(counters + token, C.rows):
        experts = tl.arange(0, C.block)
        whole = tl.load(logits + experts, experts < C.experts, 0.0, cache_modifier=".cg") + offsets
        gate = tl.load(logits + C.experts, cache_modifier=".cg") if C.shared_gate else 0.0
        first = token * (C.top_k + C.shared)
        _choose(whole, preferences, gate, ids + first, weights + first, choice_bias is not None, C)


@triton.jit(do_not_specialize=["num_tokens", "steps"])
def _router_logits(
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
    """logits[t, s] = x[t] @ weight.T over the s-th run of `steps` blocks of columns, in float32."""
    experts = tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E)[None, :]
    tokens = tl.program_id(1).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    split = tl.program_id(2)
    total = tl.zeros([BLOCK_T, BLOCK_E], tl.float32)
    pdl_wait(PDL)
    for step in range(split * steps, split * steps + steps):
        columns = step * BLOCK_K + tl.arange(0, BLOCK_K)
        across, down = columns[None, :], columns[:, None]
        a = tl.load(x + tokens * x_stride + across, (tokens < num_tokens) & (across < HIDDEN), 0.0)
        b = tl.load(weight + experts * HIDDEN + down, (experts < EXPERTS) & (down < HIDDEN), 0.0)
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
    place = logits + (tokens * tl.num_programs(2) + split) * EXPERTS + experts
    tl.store(place, total, (tokens < num_tokens) & (experts < EXPERTS))


@triton.jit(do_not_specialize=["splits"])
def _route_many(
    logits: tl.tensor,
    bias: tl.tensor,
    choice_bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    splits: int,
    MAX_SPLITS: tl.constexpr,
    C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program a token: sums logits [T, splits, rows] in order, and chooses its experts."""
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, C.block)
    whole, preferences = _load_biases(bias, C), _load_biases(choice_bias, C)
    pdl_wait(PDL)
    gate = 0.0
    for split in tl.static_range(MAX_SPLITS):
        place = logits + (token * splits + split) * C.rows
        whole += tl.load(place + experts, (experts < C.experts) & (split < splits), 0.0)
        if C.shared_gate:
            gate += tl.load(place + C.experts, split < splits, 0.0)
    first = token * (C.top_k + C.shared)
    _choose(whole, preferences, gate, ids + first, weights + first, choice_bias is not None, C)


def route(x: Tensor, router: Router, workspace: Workspace) -> tuple[Tensor, Tensor]:
    (num_tokens, hidden), weight = x.shape, router.weight.contiguous()
    ids = x.new_empty((num_tokens, router.top_k + router.num_shared), dtype=torch.int32)
    weights = x.new_empty(ids.shape, dtype=torch.float32)
    if num_tokens == 0:
        return ids, weights
    if x.stride(1) != 1:
        x = x.contiguous()
    choice = RouterConfig(
        router.num_experts,
        router.top_k,
        router.scoring == "softmax",
        router.renormalize,
        router.num_groups,
        router.top_groups,
        float(router.scale),
        router.num_shared,
        router.shared_gate,
    )
    biases = router.bias, router.choice_bias
    if num_tokens <= min(FEW_TOKENS, max(1, FEW_TOKENS_BYTES // weight.nbytes)):
        block = next_power_of_2(hidden)
        launch_kernel(
            _route_few,
            (choice.rows, num_tokens),
            x,
            weight,
            *biases,
            weights.new_empty((num_tokens, choice.rows)),
            workspace.counters,
            ids,
            weights,
            x.stride(0),
            HIDDEN=hidden,
            BLOCK=block,
            C=choice,
            # One warp needs no barriers; more only where a row would not fit its registers.
            num_warps=min(max(block * weight.itemsize // 8192, 1), 16),
            **pdl_options(x.device),
        )
    else:
        logits = _split_logits(x, weight)
        launch_kernel(
            _route_many,
            (num_tokens,),
            logits,
            *biases,
            ids,
            weights,
            logits.shape[1],
            MAX_SPLITS=MAX_SPLITS,
            C=choice,
            num_warps=1,
            **pdl_options(x.device),
        )
    return ids, weights


def _split_logits(x: Tensor, weight: Tensor) -> Tensor:
    """[T, splits, rows]. The columns are split until the GPU is busy; the tile never changes."""
    (num_tokens, hidden), num_experts = x.shape, len(weight)
    block_e = 32 if num_experts <= 32 else 64
    block_k = 64 if x.dtype == torch.bfloat16 else 32
    if x.dtype == weight.dtype != torch.float32:
        block_k = 128
    tiles = -(-num_experts // block_e), -(-num_tokens // BLOCK_TOKENS)
    blocks = -(-hidden // block_k)
    wanted = min(max(num_sms(x.device) // (tiles[0] * tiles[1]), 1), MAX_SPLITS)
    steps = -(-blocks // wanted)
    splits = -(-blocks // steps)
    logits = x.new_empty((num_tokens, splits, num_experts), dtype=torch.float32)
    launch_kernel(
        _router_logits,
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
