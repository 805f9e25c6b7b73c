"""The gated RMS norm of recurrent layers in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.specs import GatedNorm


def gated_squares(x: Tensor, z: Tensor, spec: GatedNorm) -> Tensor:
    return _squares(x.float() * _gate(z, spec) if spec.gate_first else x.float(), spec)


def gated_norm(x: Tensor, z: Tensor, spec: GatedNorm, squares: Tensor | None = None) -> Tensor:
    gated = x.float() * _gate(z, spec)
    if squares is None:
        squares = _squares(gated if spec.gate_first else x.float(), spec)
    groups = (torch.arange(x.shape[1], device=x.device) + spec.start) // spec.group_size
    factors = torch.rsqrt(squares / spec.group_size + spec.eps)
    return gated.mul_(factors[:, groups]).mul_(spec.weight).to(z.dtype)


def _gate(z: Tensor, spec: GatedNorm) -> Tensor:
    return z.float().sigmoid() if spec.sigmoid else F.silu(z.float())


def _squares(values: Tensor, spec: GatedNorm) -> Tensor:
    after = spec.num_groups * spec.group_size - spec.start - values.shape[1]
    whole = F.pad(values.square(), (spec.start, after))
    return whole.unflatten(1, (spec.num_groups, spec.group_size)).sum(2)
