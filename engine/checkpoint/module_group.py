"""`ModuleGroup`, the input of every reader, and helpers that align slices to blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibble.engine.checkpoint.header import FLOATS, Entry
from nibble.engine.checkpoint.quant_config import PER_CHANNEL, QuantConfig, QuantScheme
from nibble.engine.checkpoint.safetensors import ALL, Checkpoint, Module, read
from nibble.engine.errors import CheckpointError

# The shapes in which a scalar may be stored.
SCALAR = ((), (1,), (1, 1))


@dataclass(frozen=True)
class ModuleGroup:
    """Linear modules [n, k] that are read together, such as one projection of many experts.

    Their tensors agree in dtype and shape, so checks of those look at the first module alone.
    """

    modules: Sequence[Module]
    n: int
    k: int
    checkpoint: Checkpoint
    quant_config: QuantConfig
    device: torch.device

    @property
    def tensors(self) -> dict[str, Entry]:
        return self.modules[0].tensors

    def entry(self, *names: str) -> Entry:
        """The first module's tensor that has one of these names."""
        return self.tensors[self.key(*names)]

    def key(self, *names: str) -> str:
        """The first of these names that the modules have."""
        if found := [name for name in names if name in self.tensors]:
            return found[0]
        raise self.missing(names[0])

    def missing(self, name: str) -> CheckpointError:
        """The error for an absent tensor, named as in `up_proj.scales` or `gate_up_proj_scales`."""
        stems = (
            e.name.removesuffix(key) for key, e in self.tensors.items() if e.name.endswith(key)
        )
        stem = next(stems, f"{self.modules[0].name}.")
        return self.checkpoint.missing((stem + name).removesuffix("_weight"))

    def reshaped(self, name: str, shape: tuple[int, ...]) -> "ModuleGroup":
        """The same modules, with one tensor viewed in another shape of the same size."""
        modules = [
            Module(module.name, module.tensors | {name: module.tensors[name]._replace(shape=shape)})
            for module in self.modules
        ]
        return replace(self, modules=modules)

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """Read a slice of one tensor of every module into host memory, stacked."""
        return read([module.tensors[name] for module in self.modules], rows, columns)

    def read_to_device(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """Like `read`, but straight to the device. It is for large tensors."""
        return read([module.tensors[name] for module in self.modules], rows, columns, self.device)

    def checked(
        self, name: str, values: Tensor, faulty: Callable[[Tensor], bool], what: str
    ) -> Tensor:
        """Return the stacked `values`, or raise with the first module whose part is `faulty`."""
        if values.numel() and faulty(values):
            culprit = next(m for m, part in zip(self.modules, values, strict=True) if faulty(part))
            raise culprit.tensors[name].error(f"holds {what}; the checkpoint is damaged")
        return values

    def scales(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        return self.checked(name, self.read(name, rows, columns), not_finite, "a NaN or infinity")

    def scalars(self, name: str) -> Tensor:
        self.entry(name).expect(FLOATS, *SCALAR)
        return self.scales(name).float().flatten()


def not_finite(values: Tensor) -> bool:
    return not all(bound.isfinite() for bound in values.aminmax())


def aligned_columns(columns: slice, group_size: int, k: int) -> slice:
    """Widen a slice of columns to whole packed words and whole quantization groups."""
    block = math.lcm(8, group_size) if 0 < group_size < k else 8
    return slice(columns.start // block * block, min(k, -(-columns.stop // block) * block))


def num_blocks(size: int, block: int) -> int:
    """The number of blocks that cover `size`. A block size of 0 or less means one block."""
    return -(-size // block) if block > 0 else 1


def block_range(span: slice, block: int) -> slice:
    """The indices of the blocks that cover a slice."""
    return slice(span.start // block, num_blocks(span.stop, block)) if block > 0 else ALL


def scale_shapes(source: ModuleGroup, scheme: QuantScheme) -> tuple[tuple[int, ...], ...]:
    """The shapes that a scheme's scales may have."""
    if scheme.group_size == 0:
        return SCALAR
    shape = num_blocks(source.n, scheme.block_rows), num_blocks(source.k, scheme.group_size)
    return (shape, shape[:1]) if scheme.group_size == PER_CHANNEL else (shape,)


def row_group_size(source: ModuleGroup, scheme: QuantScheme) -> int:
    return scheme.group_size if scheme.group_size > 0 else source.k
