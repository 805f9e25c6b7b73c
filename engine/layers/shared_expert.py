"""Shared expert fusion: it runs as extra routed experts, which saves three kernel launches."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import QuantWeight


def fuse_shared_expert(experts: FeedForward, shared: FeedForward) -> FeedForward | None:
    """Append the shared expert to the stacked `experts`, in pieces as wide as one of them.

    An MLP's output is the sum of its pieces' outputs, so no value changes. Return None if the two
    cannot share a kernel.
    """
    width, fields = experts.up.n, (*vars(experts).values(), *vars(shared).values())
    biased = any(isinstance(field, Tensor) for field in fields)
    if biased or shared.up.n % width or experts.down.format is not shared.down.format:
        return None
    if experts.activation != shared.activation:
        return None
    slices = [slice(start, start + width) for start in range(0, shared.up.n, width)]
    pieces = {
        "gate": [shared.gate.rows(part) for part in slices] if shared.gate else [],
        "up": [shared.up.rows(part) for part in slices],
        "down": [shared.down.columns(part.start, part.stop) for part in slices],
    }
    stacks = {name: getattr(experts, name) for name in pieces if pieces[name]}
    if not all(
        _same_layout(stacks[name].expert(0), piece) for name in stacks for piece in pieces[name]
    ):
        return None
    extended: dict[str, Any] = {name: _appended(stacks[name], pieces[name]) for name in stacks}
    return replace(experts, **extended)


def _same_layout(a: QuantWeight, b: QuantWeight) -> bool:
    pairs = zip(a.tensors().values(), b.tensors().values(), strict=True)
    return a.kind == b.kind and all(x.shape == y.shape for x, y in pairs)


def _appended(stack: QuantWeight, matrices: list[QuantWeight]) -> QuantWeight:
    extended: dict[str, Any] = {
        name: torch.cat([tensor, *(getattr(matrix, name)[None] for matrix in matrices)])
        for name, tensor in stack.tensors().items()
    }
    return replace(stack, **extended)
