"""Finds the experts' gate, up and down projections, whether they are separate or fused."""

from dataclasses import dataclass
from typing import Literal

from nibble.engine.checkpoint.header import DTYPES, Entry
from nibble.engine.checkpoint.safetensors import Checkpoint, Module

ProjectionNames = tuple[str | None, str, str]  # gate, up, down

# Maps the suffix of a fused parameter's name to a linear layer's name for the same tensor.
_FUSED_SUFFIXES = {"": "weight", "scale_inv": "weight_scale_inv", "scale": "weight_scale"}


@dataclass(frozen=True)
class Projection:
    """The gate, up or down projection, as one module for each expert."""

    modules: list[Module]
    half: Literal[0, 1] | None = None  # where gate and up are fused, 0 is gate and 1 is up
    interleaved: bool = False  # the rows of gate and up alternate
    transposed: bool = False  # stored as [K, N]

    def stored_rows(self, rows: slice, n: int) -> tuple[slice, slice]:
        """Map some of this projection's `n` rows to the stored rows to read, and those to keep."""
        if self.half is None:
            return rows, slice(None)
        if self.interleaved:
            return slice(2 * rows.start, 2 * rows.stop), slice(self.half, None, 2)
        return slice(self.half * n + rows.start, self.half * n + rows.stop), slice(None)


def find_experts(
    checkpoint: Checkpoint, prefix: str, names: ProjectionNames, count: int, model_type: str
) -> tuple[Projection | None, Projection, Projection]:
    """The gate (if any), up and down projections. An absent module has no tensors."""
    gpt_oss = model_type == "gpt_oss"

    def separate(name: str) -> list[Module]:
        return [checkpoint.module(f"{prefix}.{expert}.{name}") for expert in range(count)]

    def fused(module: Module, half: Literal[0, 1] | None = None) -> Projection:
        transposed = "weight" in module.tensors and (gpt_oss or _are_transposed(gate_up, down))
        return Projection(_split(module, count), half, gpt_oss, transposed)

    gate_up, down = fused_modules(checkpoint, prefix)
    if stacked_gate := _stacked(checkpoint, prefix, "gate_proj"):
        return fused(stacked_gate), fused(gate_up), fused(down)
    if gate_up.tensors or down.tensors:
        if names[0] is None:
            return None, fused(gate_up), fused(down)
        return fused(gate_up, 0), fused(gate_up, 1), fused(down)
    if checkpoint.module(f"{prefix}.0.gate_up_proj").tensors:
        both = separate("gate_up_proj")
        gate, up = Projection(both, 0, gpt_oss), Projection(both, 1, gpt_oss)
        return gate, up, Projection(separate("down_proj"))
    if checkpoint.module(f"{prefix}.0.down_proj").tensors:
        # Exporters that split fused experts use these names, whatever the family.
        names = names[0] and "gate_proj", "up_proj", "down_proj"
    gate_name, up_name, down_name = names
    return (
        Projection(separate(gate_name)) if gate_name else None,
        Projection(separate(up_name)),
        Projection(separate(down_name)),
    )


def fused_modules(checkpoint: Checkpoint, prefix: str) -> tuple[Module, Module]:
    """The gate_up (or up) and down modules if one tensor holds all experts, or else empty ones."""
    if up := _stacked(checkpoint, prefix, "up_proj"):
        return up, checkpoint.module(up.name.removesuffix("up_proj") + "down_proj")
    block = prefix.removesuffix(".experts")
    granite = (
        checkpoint.module(f"{block}.input_linear"),
        checkpoint.module(f"{block}.output_linear"),
    )
    if granite[0].tensors or granite[1].tensors:
        return granite

    def parameter(name: str) -> Module:
        tensors = dict(checkpoint.module(f"{prefix}.{name}").tensors)
        for key, entry in checkpoint.module(prefix).tensors.items():
            if key.startswith(name):
                suffix = key.removeprefix(name).removeprefix("_")
                tensors[_FUSED_SUFFIXES.get(suffix, suffix)] = entry
        return Module(f"{prefix}.{name}", tensors)

    ungated = parameter("up_proj")
    return ungated if ungated.tensors else parameter("gate_up_proj"), parameter("down_proj")


def _stacked(checkpoint: Checkpoint, prefix: str, name: str) -> Module | None:
    """A projection of all experts that lies directly in the MoE block, as Step's do."""
    module = checkpoint.module(f"{prefix.removesuffix('.experts')}.{name}")
    return module if any(len(entry.shape) == 3 for entry in module.tensors.values()) else None


def _are_transposed(gate_up: Module, down: Module) -> bool:
    """Whether fused experts are [E, K, N], as Qwen3-VL's are. Only one order fits both shapes."""
    match [
        module.tensors["weight"].shape for module in (gate_up, down) if "weight" in module.tensors
    ]:
        case [(_, hidden, both_widths), (_, width, outputs)]:
            return hidden == outputs and both_widths == 2 * width
    return False


def _split(module: Module, count: int) -> list[Module]:
    """Split a fused module into one module for each expert."""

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
