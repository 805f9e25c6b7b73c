"""RMS norm in plain torch."""

import torch.nn.functional as F
from torch import Tensor


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    source = x if residual is None else residual.add_(x, alpha=scale)
    return F.rms_norm(source.float(), weight.shape, weight.float(), eps).to(x.dtype)
