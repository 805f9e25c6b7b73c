"""Gates and the soft cap in plain torch."""

import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.specs import HUGE_LOGIT


def output_gate(x: Tensor, gate: Tensor, softplus: bool = False) -> Tensor:
    factors = F.softplus(gate.float()) if softplus else gate.float().sigmoid()
    channels_per_gate = x.shape[1] // max(gate.shape[1], 1)
    return (x.float() * factors.repeat_interleave(channels_per_gate, dim=1)).to(x.dtype)


def add_shared(routed: Tensor, shared: Tensor, x: Tensor, gate_weight: Tensor | None) -> Tensor:
    if gate_weight is None:
        return routed + shared
    gate = (x.float() @ gate_weight.float()).sigmoid()
    return (routed.float() + gate[:, None] * shared.float()).to(routed.dtype)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    exact = logits.float()
    return (cap * (exact / cap).tanh()).where(exact.abs() < HUGE_LOGIT, exact).to(logits.dtype)
