"""Sigmoid gates in plain torch."""

from torch import Tensor


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return (x.float() * gate.float().sigmoid()).to(x.dtype)


def add_shared(routed: Tensor, shared: Tensor, x: Tensor, gate_weight: Tensor | None) -> Tensor:
    if gate_weight is None:
        return routed + shared
    gate = (x.float() @ gate_weight.float()).sigmoid()
    return (routed.float() + gate[:, None] * shared.float()).to(routed.dtype)
