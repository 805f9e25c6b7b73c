"""A shared expert as a few more routed ones that every token picks, which saves three launches."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import QuantWeight


def absorb(experts: FeedForward, shared: FeedForward) -> FeedForward | None:
    """The stack, and after it the MLP in pieces of an expert's width. None if they are unalike.

    An MLP is the sum of its pieces, so no value changes.
    """
    width, fields = experts.up.n, (*vars(experts).values(), *vars(shared).values())
    biased = any(isinstance(field, Tensor) for field in fields)
    if biased or shared.up.n % width or experts.down.format is not shared.down.format:
        return None
    cuts = [slice(start, start + width) for start in range(0, shared.up.n, width)]
    pieces = {
        "gate": [shared.gate.rows(cut) for cut in cuts] if shared.gate else [],
        "up": [shared.up.rows(cut) for cut in cuts],
        "down": [shared.down.columns(cut.start, cut.stop) for cut in cuts],
    }
    stacks = {name: getattr(experts, name) for name in pieces if pieces[name]}
    if not all(_alike(stacks[name].expert(0), piece) for name in stacks for piece in pieces[name]):
        return None
    longer: dict[str, Any] = {name: _appended(stacks[name], pieces[name]) for name in stacks}
    return replace(experts, **longer)


def _alike(a: QuantWeight, b: QuantWeight) -> bool:
    pairs = zip(a.tensors().values(), b.tensors().values(), strict=True)
    return a.kind == b.kind and all(x.shape == y.shape for x, y in pairs)


def _appended(stack: QuantWeight, matrices: list[QuantWeight]) -> QuantWeight:
    longer: dict[str, Any] = {
        name: torch.cat([tensor, *(getattr(matrix, name)[None] for matrix in matrices)])
        for name, tensor in stack.tensors().items()
    }
    return replace(stack, **longer)
