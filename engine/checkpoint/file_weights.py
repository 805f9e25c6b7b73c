"""`FileWeights`, which reads a rank's shards from a checkpoint's files."""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibble.engine.checkpoint import irregular_fp8, readers
from nibble.engine.checkpoint.experts import (
    Projection,
    ProjectionNames,
    find_experts,
    fused_modules,
)
from nibble.engine.checkpoint.header import FLOATS, Entry
from nibble.engine.checkpoint.host_table import HostTable, read_host_table
from nibble.engine.checkpoint.module_group import ModuleGroup, aligned_columns, not_finite
from nibble.engine.checkpoint.quant_config import QuantConfig
from nibble.engine.checkpoint.readers import INPUT_SCALES, declared_schemes, detect_format
from nibble.engine.checkpoint.safetensors import ALL, Checkpoint, Module, read
from nibble.kernels.gemm.quantize import GROUP_SIZES, group_size_for, quantize
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format, QuantWeight

logger = logging.getLogger(__name__)

# Columns may be sharded at these multiples: an FP4 block, or the two int4 values of a byte.
SHARD_ALIGNMENTS = {Format.NVFP4: 16, Format.MXFP4: 32, Format.INT4: 2}
# Plain experts are converted or quantized in batches of about this many values.
_BATCH_VALUES = 1 << 25
_MATRIX_TENSORS = {
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("weight_scale", "weight_scale_2", "weight_scale_inv", "weight_global_scale"),
    *("qweight", "qzeros", "g_idx", "blocks", "scales", "scale", "weight_zero_point_2"),
}
# These may go unused: scales for activations and the KV cache, RoPE's precomputed tables, and
# rotations that are already in the weights.
_OPTIONAL = re.compile(
    r"\.((input|output|[qkv]|kv|prob)_(global_scale|scale|scale_2|zero_point)|rotary_emb\.\w+)$"
    r"|[._]activation_scale$|^spinquant_R"
)


class FileWeights:
    """Implements `Weights`. `target` is the format that plain experts are quantized to."""

    def __init__(
        self,
        folder: Path,
        quant_config: QuantConfig,
        hf_config: Mapping[str, Any],
        target: Format | None,
        dtype: torch.dtype,
        device: torch.device,
        mtp: bool = False,
    ) -> None:
        self.checkpoint = Checkpoint(folder, mtp)
        self.quant_config, self.target = quant_config, target
        self.dtype, self.device = dtype, device
        self.model_type = str(hf_config.get("model_type"))
        self.used: set[str] = set()  # tensor names, as the files have them
        self.has_experts = False
        self._known_formats: dict[str, set[tuple[Format, int]]] = {}

    def has(self, name: str) -> bool:
        return name in self.checkpoint.entries or bool(self.checkpoint.modules_under(name))

    def tensor(
        self, name: str, shape: tuple[int, ...], rows: slice = ALL, dtype: torch.dtype | None = None
    ) -> Tensor:
        module = self.checkpoint.module(name.removesuffix(".weight"))
        if len(shape) == 2 and detect_format(module) is not Format.PLAIN:  # a quantized router
            return self.linear(module.name, *shape, rows, ALL).dequantize(dtype or self.dtype)
        entry = self.checkpoint.entry(name)
        entry.expect(FLOATS, tuple(shape))
        self.used.add(entry.name)
        return read([entry], rows, ALL, self.device)[0].to(dtype or self.dtype)

    def optional(self, name: str) -> Tensor | None:
        if entry := self.checkpoint.entries.get(name):
            entry.expect(FLOATS, entry.shape)
            self.used.add(entry.name)
            return read([entry]).flatten().float()
        return None

    def integers(self, name: str, *shape: int) -> Tensor:
        entry = self.checkpoint.entry(name)
        entry.expect(("I64", "I32"), shape)
        self.used.add(entry.name)
        return read([entry])[0].long()

    def host_table(self, module: str, n: int, k: int, rows: range) -> HostTable:
        self.skip(module)
        return read_host_table(self.checkpoint, module, n, k, rows, self.device)

    def linear(self, module: str, n: int, k: int, rows: slice, columns: slice) -> QuantWeight:
        found = self.checkpoint.module(module)
        self._use([found], _MATRIX_TENSORS)
        source = self._module_group([found], n, k)
        rows, columns = clamp_slice(rows, n), clamp_slice(columns, k)
        if self.model_type == "mimo_v2_flash" and (
            joined := self._joined_kv(source, rows, columns)
        ):
            return joined
        weight = readers.read_weight(source, rows, columns).expert(0)
        return weight.map(lambda t: t.to(self.dtype)) if weight.format is Format.PLAIN else weight

    def experts(
        self,
        prefix: str,
        names: ProjectionNames,
        num_experts: int,
        hidden: int,
        width: int,
        local_experts: range,
        channels: slice,
    ) -> list[tuple[list[int], FeedForward]]:
        self.has_experts = True
        gate, up, down = find_experts(self.checkpoint, prefix, names, num_experts, self.model_type)
        projections = [projection for projection in (gate, up, down) if projection]
        for projection in projections:
            self._use(projection.modules, {*_MATRIX_TENSORS, "bias"})
        by_signature: dict[tuple[Any, ...], list[int]] = {}
        for expert in local_experts:
            signature = tuple(
                self._signature(projection.modules[expert]) for projection in projections
            )
            by_signature.setdefault(signature, []).append(expert)
        channels, whole = clamp_slice(channels, width), slice(0, hidden)
        stacks = []
        for ids in by_signature.values():
            gates = (
                self._read_projection(gate, ids, width, hidden, channels, whole) if gate else None
            )
            ups = self._read_projection(up, ids, width, hidden, channels, whole)
            downs = self._read_projection(down, ids, hidden, width, whole, channels)
            spec = FeedForward(None, ups[0], downs[0], up_bias=ups[1], down_bias=downs[1])
            stacks.append(
                (ids, replace(spec, gate=gates[0], gate_bias=gates[1]) if gates else spec)
            )
        return stacks

    def shard_alignment(self, name: str) -> int:
        return math.lcm(*(SHARD_ALIGNMENTS.get(format, 1) for format, _ in self._formats(name)))

    def group_size(self, name: str) -> int:
        return math.lcm(
            self.shard_alignment(name), *(max(size, 1) for _, size in self._formats(name))
        )

    def skip(self, prefix: str) -> None:
        prefix = prefix.removesuffix(".")
        if prefix in self.checkpoint.entries:
            self.used.add(self.checkpoint.entries[prefix].name)
        for module in self.checkpoint.modules_under(prefix):
            self.used.update(entry.name for entry in module.tensors.values())

    def finish(self) -> None:
        if self.target and not self.has_experts:
            logger.warning("--quantization %s has no effect: the model has no experts", self.target)
        entries = (
            entry for entry in self.checkpoint.entries.values() if entry.name not in self.used
        )
        unused = [e for e in entries if not (_OPTIONAL.search(e.name) or _is_zero_bias(e))]
        if not unused:
            return
        patterns = [re.sub(r"\.\d+\.", ".*.", entry.name) for entry in unused]
        examples = dict(zip(reversed(patterns), reversed(unused), strict=True))
        listing = ", ".join(
            f"{examples[pattern].name!r} in {examples[pattern].path.name}"
            + (f" and {count - 1} like it" if count > 1 else "")
            for pattern, count in Counter(patterns).items()
        )
        logger.warning("%d unused tensor(s) in the checkpoint: %s", len(unused), listing)

    def _use(self, modules: Sequence[Module], names: set[str]) -> None:
        self.used.update(e.name for m in modules for name, e in m.tensors.items() if name in names)

    def _module_group(self, modules: Sequence[Module], n: int, k: int) -> ModuleGroup:
        return ModuleGroup(modules, n, k, self.checkpoint, self.quant_config, self.device)

    def _joined_kv(self, source: ModuleGroup, rows: slice, columns: slice) -> QuantWeight | None:
        block, _, name = source.modules[0].name.rpartition(".")
        pair = [self.checkpoint.module(f"{block}.{part}_proj") for part in "kv"]
        if name not in ("k_proj", "v_proj") or not all("weight" in m.tensors for m in pair):
            return None
        keys, values = (replace(source, modules=[m], n=m.tensors["weight"].shape[0]) for m in pair)
        keys, values = (keys, source) if name == "v_proj" else (source, values)
        return irregular_fp8.read_joined_kv(keys, values, name == "v_proj", rows, columns)

    def _signature(self, module: Module) -> tuple[Any, ...]:
        """A key that is equal for modules that can be read as one `ModuleGroup`."""
        tensors = module.tensors.items()
        layout = frozenset((n, e.dtype, e.shape) for n, e in tensors if n not in INPUT_SCALES)
        return layout, *declared_schemes(module, self.quant_config)[:1]

    def _formats(self, name: str) -> set[tuple[Format, int]]:
        """The formats and group sizes of a module and all under it, as they will be served."""
        if name in self._known_formats:
            return self._known_formats[name]
        fused = [module for module in fused_modules(self.checkpoint, name) if module.tensors]
        are_experts = name.endswith(".experts") or any("_linear" in m.name for m in fused)
        found = set()
        for module in fused + self.checkpoint.modules_under(name):
            format = detect_format(module)
            if format is Format.PLAIN and self.target and are_experts:
                found.add((self.target, GROUP_SIZES[self.target]))
            else:
                schemes = declared_schemes(module, self.quant_config)
                found.add((format, schemes[0].group_size if schemes else 0))
        return self._known_formats.setdefault(name, found)

    def _read_projection(
        self, projection: Projection, ids: list[int], n: int, k: int, rows: slice, columns: slice
    ) -> tuple[QuantWeight, Tensor | None]:
        """Read one projection, and its bias, of experts that have the same signature."""
        modules = [projection.modules[expert] for expert in ids]
        source = self._module_group(modules, n if projection.half is None else 2 * n, k)
        if "weight" in source.tensors and source.tensors["weight"].dtype in FLOATS:
            weight = self._plain_experts(source, projection, n, rows, columns)
        else:
            stored, keep = projection.stored_rows(rows, n)
            reader = irregular_fp8.read_transposed if projection.transposed else readers.read_weight
            weight = reader(source, stored, columns).rows(keep).map(Tensor.contiguous)
        biases = [module.tensors["bias"] for module in modules if "bias" in module.tensors]
        if self.model_type != "gpt_oss" and all(map(_is_zero_bias, biases)):
            return weight, None
        return weight, read_bias(source, projection, n, rows).to(self.device, self.dtype)

    def _plain_experts(
        self, source: ModuleGroup, projection: Projection, n: int, rows: slice, columns: slice
    ) -> QuantWeight:
        """Convert or quantize plain experts in batches, so that no second copy is ever held."""
        count, size = len(source.modules), max(1, _BATCH_VALUES // (source.n * source.k))
        out = None
        for first in range(0, count, size):
            batch = replace(source, modules=source.modules[first : first + size])
            if self.target:
                part = quantized_experts(batch, projection, n, rows, columns, self.target)
            else:
                matrices = read_plain(batch, projection, n, rows, columns)
                part = QuantWeight(Format.PLAIN, matrices.to(self.dtype))
            if out is None:
                out = part.map(lambda tensor: tensor.new_empty(count, *tensor.shape[1:]))
            for name in ("codes", "scales", "global_scale"):
                if getattr(part, name) is not None:
                    getattr(out, name)[first : first + size] = getattr(part, name)
        assert out is not None
        return out


def read_plain(
    source: ModuleGroup, projection: Projection, n: int, rows: slice, columns: slice
) -> Tensor:
    """Read [E, rows, columns] of an unquantized projection of `n` outputs, in its stored dtype."""
    stored, keep = projection.stored_rows(rows, n)
    if projection.transposed:
        readers.check_plain(source, (source.k, source.n))
        return source.read_to_device("weight", columns, stored).mT[:, keep]
    readers.check_plain(source, (source.n, source.k))
    return source.read_to_device("weight", stored, columns)[:, keep]


def read_bias(source: ModuleGroup, projection: Projection, n: int, rows: slice) -> Tensor:
    source.entry("bias").expect(FLOATS, (source.n,))
    stored, keep = projection.stored_rows(rows, n)
    return source.read("bias", stored)[:, keep].contiguous()


def checked_group_size(source: ModuleGroup, format: Format) -> int:
    try:
        return group_size_for(format, source.k)
    except ValueError as error:
        raise source.entry("weight").error(f"cannot be quantized: {error}") from None


def quantized_experts(
    source: ModuleGroup, projection: Projection, n: int, rows: slice, columns: slice, format: Format
) -> QuantWeight:
    """Quantize a shard to what quantizing the whole matrix gives, whatever the TP size."""
    size = checked_group_size(source, format)
    whole = slice(0, source.k)
    aligned = aligned_columns(columns, size, source.k) if size < source.k else whole
    amax: Tensor | None
    if format is Format.NVFP4:  # its global scale needs the largest value of the whole matrix
        matrices = read_plain(source, projection, n, slice(0, n), whole)
        amax = checked_amax(source, matrices)
        matrices = matrices[:, rows, aligned]
    else:
        matrices = read_plain(source, projection, n, rows, aligned)
        amax = checked_amax(source, matrices) if matrices.numel() else None
    weight = quantize(matrices, format, size, amax)
    return weight.columns(columns.start - aligned.start, columns.stop - aligned.start)


def checked_amax(source: ModuleGroup, matrices: Tensor) -> Tensor:
    """The largest absolute value of each matrix. It raises if one is not finite."""
    amax = torch.maximum(matrices.amax((1, 2)), -matrices.amin((1, 2)))
    return source.checked("weight", amax, not_finite, "a NaN or infinity")


def clamp_slice(span: slice, size: int) -> slice:
    start, stop, _ = span.indices(size)
    return slice(start, max(start, stop))


def _is_zero_bias(entry: Entry) -> bool:
    """Whether this is a bias of zeros, which AutoGPTQ gave to every module that had none."""
    return entry.name.endswith(".bias") and entry.dtype in FLOATS and not read([entry]).any()
