"""Finds each expert's projections among the ways in which checkpoints arrange them."""

from dataclasses import dataclass
from typing import Literal

from nibble.engine.checkpoint.safetensors import DTYPES, Checkpoint, Entry, Module

ProjectionNames = tuple[str | None, str, str]  # gate, up, down

# What follows a fused parameter's name, and what a linear layer would call the same tensor.
_FUSED_SUFFIXES = {"": "weight", "scale_inv": "weight_scale_inv", "scale": "weight_scale"}


@dataclass(frozen=True)
class Projection:
    """Gate, up or down of every expert."""

    modules: list[Module]
    half: Literal[0, 1] | None = None  # gate and up share the modules: which of the two this is
    interleaved: bool = False  # the halves alternate by rows
    transposed: bool = False  # stored as [K, N]

    def stored_rows(self, rows: slice, n: int) -> tuple[slice, slice]:
        """The stored rows to read for some of this projection's `n`, and which of those to keep."""
        if self.half is None:
            return rows, slice(None)
        if self.interleaved:
            return slice(2 * rows.start, 2 * rows.stop), slice(self.half, None, 2)
        return slice(self.half * n + rows.start, self.half * n + rows.stop), slice(None)


def find_experts(
    checkpoint: Checkpoint, container: str, names: ProjectionNames, count: int, model_type: str
) -> tuple[Projection | None, Projection, Projection]:
    """A module that is absent comes back without tensors."""
    gpt_oss = model_type == "gpt_oss"

    def separate(name: str) -> list[Module]:
        return [checkpoint.module(f"{container}.{expert}.{name}") for expert in range(count)]

    def fused(module: Module, half: Literal[0, 1] | None = None) -> Projection:
        transposed = gpt_oss and "weight" in module.tensors
        return Projection(_split(module, count), half, gpt_oss, transposed)

    gate_up, down = fused_modules(checkpoint, container)
    if gate_up.tensors or down.tensors:
        if names[0] is None:
            return None, fused(gate_up), fused(down)
        return fused(gate_up, 0), fused(gate_up, 1), fused(down)
    if checkpoint.module(f"{container}.0.gate_up_proj").tensors:
        both = separate("gate_up_proj")
        gate, up = Projection(both, 0, gpt_oss), Projection(both, 1, gpt_oss)
        return gate, up, Projection(separate("down_proj"))
    if checkpoint.module(f"{container}.0.down_proj").tensors:
        # Exporters that split fused experts use these names, whatever the family.
        names = names[0] and "gate_proj", "up_proj", "down_proj"
    gate_name, up_name, down_name = names
    return (
        Projection(separate(gate_name)) if gate_name else None,
        Projection(separate(up_name)),
        Projection(separate(down_name)),
    )


def fused_modules(checkpoint: Checkpoint, container: str) -> tuple[Module, Module]:
    """Gate with up, and down, where one tensor holds all experts. Otherwise they are empty."""
    block = container.removesuffix(".experts")
    granite = (
        checkpoint.module(f"{block}.input_linear"),
        checkpoint.module(f"{block}.output_linear"),
    )
    if granite[0].tensors or granite[1].tensors:
        return granite

    def parameter(name: str) -> Module:
        tensors = dict(checkpoint.module(f"{container}.{name}").tensors)
        for key, entry in checkpoint.module(container).tensors.items():
            if key.startswith(name):
                suffix = key.removeprefix(name).removeprefix("_")
                tensors[_FUSED_SUFFIXES.get(suffix, suffix)] = entry
        return Module(f"{container}.{name}", tensors)

    ungated = parameter("up_proj")
    return ungated if ungated.tensors else parameter("gate_up_proj"), parameter("down_proj")


def _split(module: Module, count: int) -> list[Module]:
    def part(entry: Entry, expert: int) -> Entry:
        if entry.shape in ((), (1,)) or entry.dtype not in DTYPES:
            return entry
        if entry.shape[0] != count:
            raise entry.error(f"has shape {list(entry.shape)}, but the config has {count} experts")
        return entry.part(expert)

    tensors = {name: entry for name, entry in module.tensors.items() if name != "weight_shape"}
    return [
        Module(module.name, {name: part(entry, expert) for name, entry in tensors.items()})
        for expert in range(count)
    ]
