"""The MoE router in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.specs import Router


def route(
    x: Tensor, router: Router, num_real_tokens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if num_real_tokens is not None and len(x) > 1:
        x = x.where(torch.arange(len(x), device=x.device)[:, None] < num_real_tokens, x[0])
    logits, num_experts = F.linear(x.float(), router.weight.float()), router.num_experts
    ids, weights = _select_experts(logits[:, :num_experts], router)
    if not router.num_shared:
        return ids, weights
    shape = len(x), router.num_shared
    shared = torch.arange(num_experts, num_experts + shape[1], dtype=ids.dtype, device=x.device)
    shared_weight = logits[:, num_experts:].sigmoid() if router.shared_gate else weights.new_ones(1)
    return torch.cat([ids, shared.expand(shape)], 1), torch.cat(
        [weights, shared_weight.expand(shape)], 1
    )


def weigh(x: Tensor, router: Router, ids: Tensor, counts: Tensor) -> Tensor:
    """The routing weights of experts that were chosen by other means, each `counts` times."""
    logits = F.linear(x, router.weight.to(x.dtype)).float()
    weights = _scores(logits, router).gather(1, ids.long()) * counts
    if router.renormalize:
        weights /= weights.sum(-1, keepdim=True).clamp_(min=1e-20)
    return weights * router.scale


def _scores(logits: Tensor, router: Router) -> Tensor:
    if router.scoring == "sqrtsoftplus":
        return F.softplus(logits).sqrt()
    return logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()


def _select_experts(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    if router.bias is not None:
        logits = logits + router.bias
    scores = _scores(logits, router)
    if router.choice_bias is not None:
        choice_scores = scores + router.choice_bias
    else:  # Logits give the same order, and still differ where scores have rounded to 0 or 1.
        choice_scores = scores if router.num_groups > 1 else logits
    if router.num_groups > 1:
        choice_scores = _mask_other_groups(choice_scores, router)
    ids = choice_scores.topk(router.top_k).indices
    weights = scores.gather(1, ids)
    if router.renormalize:
        weights /= weights.sum(-1, keepdim=True).clamp_(min=1e-20)
    if router.expert_scales is not None:
        weights *= router.expert_scales[ids]
    return ids.int(), weights if router.scale == 1.0 else weights * router.scale


def _mask_other_groups(choice_scores: Tensor, router: Router) -> Tensor:
    """Grouped top-k: give -inf to the experts outside each token's best groups."""
    groups = choice_scores.unflatten(1, (router.num_groups, -1))
    group_scores = groups.topk(min(2, groups.shape[2])).values.sum(-1)
    dropped = torch.ones_like(group_scores, dtype=torch.bool)
    dropped.scatter_(1, group_scores.topk(router.top_groups).indices, False)
    return groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
