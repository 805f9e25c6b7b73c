"""The steps around the experts' GEMMs: sorting routes by expert, and the weighted sum per token.

A route is a pair of a token and one of its top-k experts: route r is element r of the flattened
`topk_ids`, and belongs to token r // top_k. Only route numbers are sorted; the GEMMs gather the
activations themselves.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.runtime.launch import cdiv, launch_kernel, pdl_options, pdl_wait


@dataclass(slots=True)
class Routes:
    """A batch's routing, as the experts' GEMMs take it."""

    topk_ids: Tensor  # int32 [T, top_k]: global expert ids, distinct in a row; -1 is padding
    topk_weights: Tensor  # float32 [T, top_k]
    expert_map: Tensor | None  # see `LocalExperts`
    sorted_routes: Tensor | None = None  # from `sort_routes`, if a kernel needs them
    expert_counts: Tensor | None = None


class LocalExperts:
    """The experts that this rank holds, out of a layer's `num_experts`.

    global_ids  int32 [local experts], in the order of the stacked weights
    expert_map  int32 [num_experts]: each expert's local index, or -1. None for the identity
    """

    def __init__(self, global_ids: Sequence[int], num_experts: int, device: torch.device) -> None:
        self.global_ids = torch.tensor(global_ids, dtype=torch.int32, device=device)
        self.expert_map: Tensor | None = None
        if list(global_ids) != list(range(num_experts)):
            local = {expert: index for index, expert in enumerate(global_ids)}
            indices = [local.get(expert, -1) for expert in range(num_experts)]
            self.expert_map = self.global_ids.new_tensor(indices)

    def routes(self, topk_ids: Tensor, topk_weights: Tensor, sort: bool) -> Routes:
        """Describe a batch's routing. With `sort`, this launches the sort by expert."""
        routes = Routes(topk_ids.contiguous(), topk_weights.contiguous(), self.expert_map)
        if sort:
            routes.sorted_routes, routes.expert_counts = sort_routes(
                routes.topk_ids, self.global_ids
            )
        return routes


def sort_routes(topk_ids: Tensor, global_ids: Tensor) -> tuple[Tensor, Tensor]:
    """List each local expert's routes in ascending order, int32 [E, T], and count them, [E]."""
    (num_tokens, top_k), num_local = topk_ids.shape, len(global_ids)
    sorted_routes, counts = topk_ids.new_empty(num_local, num_tokens), topk_ids.new_empty(num_local)
    block, num_warps = (256, 4) if num_tokens <= 512 else (2048, 16)
    launch_kernel(
        moe_sort,
        (num_local,),
        *(topk_ids, global_ids, sorted_routes, counts, num_tokens, top_k, block),
        num_warps=num_warps,
        **pdl_options(topk_ids.device),
    )
    return sorted_routes, counts


def sum_routes(outputs: Tensor, routes: Routes) -> Tensor:
    """Sum each token's routes by their weights: [k_splits * T * top_k, N] to [T, N].

    A route to an expert on another rank adds nothing, and neither does a padding id of -1.
    """
    (num_tokens, top_k), n = routes.topk_ids.shape, outputs.shape[1]
    out, block = outputs.new_empty(num_tokens, n), 1024
    k_splits = len(outputs) // max(num_tokens * top_k, 1) or 1
    launch_kernel(
        moe_sum,
        (num_tokens, cdiv(n, block)),
        *(outputs, routes.topk_ids, routes.topk_weights, routes.expert_map, out),
        *(n, top_k, k_splits, block),
        **pdl_options(outputs.device),
    )
    return out


def max_m_tiles(num_tokens: int, top_k: int, num_local_experts: int, block_m: int) -> int:
    """An upper bound on a grouped GEMM's tiles of M, whatever the routing. It sizes the grid."""
    num_routes = num_tokens * top_k
    # Each expert with a route may leave one tile almost empty, and has a token at most once.
    padded = num_routes + min(num_local_experts, num_routes) * (block_m - 1)
    return min(padded // block_m, num_local_experts * cdiv(num_tokens, block_m))


@triton.jit
def find_m_tile(
    EXPERT_COUNTS: tl.tensor, m_tile: tl.tensor, NUM_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Locate a tile of M: its expert, its offset in the expert's routes, and their count.

    The count is 0 for a tile past the last. The three are packed so that one reduction finds all.
    """
    experts = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    counts = tl.load(EXPERT_COUNTS + experts, experts < NUM_EXPERTS, 0)
    tiles = tl.cdiv(counts, BLOCK_M)
    within = m_tile - (tl.cumsum(tiles, 0) - tiles)
    found = experts.to(tl.int64) << 48 | (within * BLOCK_M).to(tl.int64) << 24 | counts
    found = tl.sum(tl.where((within >= 0) & (within < tiles), found, 0), 0)
    return (
        (found >> 48).to(tl.int32),
        (found >> 24).to(tl.int32) & 0xFFFFFF,
        found.to(tl.int32) & 0xFFFFFF,
    )


@triton.jit
def _find_routes(
    TOPK_IDS: tl.tensor,
    expert: tl.tensor,
    tokens: tl.tensor,
    num_tokens: tl.int32,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """Each token's route to `expert`, or -1."""
    if TOP_K & (TOP_K - 1) == 0:
        routes = tokens[:, None] * TOP_K + tl.arange(0, TOP_K)[None, :]
        ids = tl.load(TOPK_IDS + routes, tokens[:, None] < num_tokens, -1)
        found = tl.max(tl.where(ids == expert, routes, -1), 1)
    else:  # Loads of such rows are not vectorized, and a row would be spread over many threads.
        found = tl.full(tokens.shape, -1, tl.int32)
        for choice in tl.static_range(TOP_K):
            route = tokens * TOP_K + choice
            chosen = tl.load(TOPK_IDS + route, tokens < num_tokens, -1)
            found = tl.where(chosen == expert, route, found)
    return found


@triton.jit(do_not_specialize=["num_tokens"])
def moe_sort(
    TOPK_IDS: tl.tensor,
    GLOBAL_IDS: tl.tensor,
    SORTED_ROUTES: tl.tensor,
    EXPERT_COUNTS: tl.tensor,
    num_tokens: tl.int32,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sort the routes by expert, with one program for each local expert.

    A program scans the tokens for its expert, which a token selects at most once.
    """
    local = tl.program_id(0)
    expert = tl.load(GLOBAL_IDS + local)
    pdl_wait(PDL)
    count = 0
    for start in range(0, num_tokens, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        route = _find_routes(TOPK_IDS, expert, tokens, num_tokens, TOP_K)
        found = (route >= 0).to(tl.int32)
        pointers = SORTED_ROUTES + local * num_tokens + count + tl.cumsum(found, 0) - 1
        tl.store(pointers, route, route >= 0)
        count += tl.sum(found, 0)
    tl.store(EXPERT_COUNTS + local, count)


@triton.jit
def moe_sum(
    OUTPUTS: tl.tensor,
    TOPK_IDS: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    EXPERT_MAP: tl.tensor,
    OUT: tl.tensor,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    K_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sum each token's routes by their weights, in float32 and in a fixed order.

    A program takes BLOCK columns of one token.
    """
    token = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        route = token * TOP_K + choice
        expert, mask = tl.load(TOPK_IDS + route), n < N
        # Padding is rare, so its rows are loaded and dropped: then no load has to wait for an id.
        if EXPERT_MAP is not None:
            expert = tl.load(EXPERT_MAP + expert, expert >= 0, -1)
            mask &= expert >= 0
        for split in tl.static_range(K_SPLITS):
            row = split * TOP_K * tl.num_programs(0) + route
            term = tl.load(OUTPUTS + row * N + n, mask, 0.0) * tl.load(TOPK_WEIGHTS + route)
            total = tl.where(expert >= 0, total + term, total)
    tl.store(OUT + token * N + n, total, n < N)
