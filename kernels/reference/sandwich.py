"""Sandwich norms in plain torch."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def sandwich_inputs(
    x: Tensor, x_weight: Tensor, stream: Tensor, weights: Tensor, eps: float
) -> Tensor:
    stream.copy_(stream + _normalize(x, eps) * x_weight)
    return (_normalize(stream, eps) * weights[:, None]).to(x.dtype)


def sandwich_output(
    branches: Sequence[Tensor], weights: Tensor, stream: Tensor, scale: Tensor, eps: float
) -> Tensor:
    total = branches[0]
    if len(branches) == 2:
        total = _normalize(total, eps) * weights[1] + _normalize(branches[1], eps) * weights[2]
    stream.mul_(scale)
    return (_normalize(total, eps) * weights[0] * scale).to(stream.dtype)


def _normalize(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[1:], eps=eps)
