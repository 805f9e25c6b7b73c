"""Reads and writes the slots of a recurrent state cache, in plain torch."""

from torch import Tensor


def gather_states(cache: Tensor, slots: Tensor) -> Tensor:
    """Copy cache[slots], with zeros for slot -1."""
    states = cache[slots.clamp(min=0).long()]
    states[slots < 0] = 0.0
    return states


def scatter_states(cache: Tensor, slots: Tensor, states: Tensor) -> None:
    """Set cache[slots] = states, skipping slot -1."""
    valid = slots >= 0
    cache[slots[valid].long()] = states if valid.all() else states[valid]
