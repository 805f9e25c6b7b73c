"""The mixers of several residual streams, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.stream_specs import GatedResidual, HyperConnection


def hyper_connect(
    streams: Tensor, output: Tensor | None, mix: Tensor | None, spec: HyperConnection
) -> tuple[Tensor, Tensor, Tensor]:
    _, count, hidden = streams.shape
    if output is not None and mix is not None:
        post, comb = mix[:, :count, None], mix[:, count:].unflatten(1, (count, count))
        streams = (post * output[:, None] + comb.mT @ streams.float()).to(streams.dtype)
    normed = F.rms_norm(streams.flatten(1).float(), [count * hidden], eps=spec.norm_eps)
    logits = normed @ spec.weight.T * spec.scale + spec.base
    pre, post, comb = logits.tensor_split([count, 2 * count], dim=1)
    x = ((pre.sigmoid() + spec.eps)[..., None] * streams).sum(1)
    x = F.rms_norm(x, [hidden], spec.norm.float(), spec.norm_eps).to(streams.dtype)
    if not post.shape[1]:
        return x, streams, post
    comb = comb.unflatten(1, (count, count)).softmax(2) + spec.eps
    for iteration in range(spec.sinkhorn_iterations):
        if iteration:
            comb = comb / (comb.sum(2, keepdim=True) + spec.eps)
        comb = comb / (comb.sum(1, keepdim=True) + spec.eps)
    return x, streams, torch.cat([2 * post.sigmoid(), comb.flatten(1)], 1)


def inject_and_norm(
    streams: Tensor, output: Tensor | None, logits: Tensor | None, spec: GatedResidual
) -> tuple[Tensor, Tensor]:
    _, count, hidden = streams.shape
    if output is not None and logits is not None:
        gains = 2 * (logits.float() / count).sigmoid()
        streams = (streams + gains[..., None] * output[:, None]).to(streams.dtype)
    normed = F.rms_norm(streams.float(), [hidden], eps=spec.norm_eps) * spec.norm
    return normed.to(streams.dtype), streams


def gate_streams(normed: Tensor, low_rank: Tensor, spec: GatedResidual) -> Tensor:
    gates = (F.silu(low_rank.float() / normed.shape[1]) @ spec.up.float().T).sigmoid()
    return (gates.view(normed.shape) * normed).mean(1).to(normed.dtype)


def gather_rows(table: Tensor, ids: Tensor) -> Tensor:
    return table[ids.cpu()].to(ids.device)
