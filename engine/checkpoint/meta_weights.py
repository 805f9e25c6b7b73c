"""Weights on the meta device, for `nibble explain`. At most the files' headers are read."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibble.engine.checkpoint.dummy import DummyWeights, random_weight
from nibble.engine.checkpoint.experts import ProjectionNames, find_experts
from nibble.engine.checkpoint.file_weights import clamp_slice
from nibble.engine.checkpoint.host_table import HostTable, empty_part, table_format
from nibble.engine.checkpoint.integers import integer_scale_dtype
from nibble.engine.checkpoint.quant_config import QuantScheme
from nibble.engine.checkpoint.quant_methods import read_quant_config
from nibble.engine.checkpoint.readers import INPUT_SCALES, detect_format, possible_schemes
from nibble.engine.checkpoint.safetensors import Checkpoint, Module
from nibble.engine.checkpoint.weights import format_on_load
from nibble.engine.config import EngineConfig
from nibble.engine.errors import CheckpointError
from nibble.kernels.gemm.quantize import group_size_for
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format, QuantWeight

META = torch.device("meta")
# The schemes of gate (if there is one), up and down. None means unquantized.
ExpertSchemes = tuple[QuantScheme | None, ...]


class MetaWeights(DummyWeights):
    """Implements `Weights`. As in loading, the tensors overrule the config if they are there."""

    def __init__(
        self,
        config: EngineConfig,
        folder: Path,
        hf_config: Mapping[str, Any],
        dtype: torch.dtype,
        mtp: bool = False,
        target: Format | None = None,
    ) -> None:
        quant_config = read_quant_config(folder, hf_config)
        target = target or format_on_load(config.quantization, quant_config)
        super().__init__(quant_config, hf_config, target, dtype, META, 0)
        self.model_type = str(hf_config.get("model_type"))
        self._cache: dict[tuple[Any, ...], QuantWeight] = {}
        try:
            self.checkpoint: Checkpoint | None = Checkpoint(folder, mtp)
        except CheckpointError:  # not downloaded, or only in part
            self.checkpoint = None

    def has(self, name: str) -> bool:
        checkpoint = self.checkpoint
        return checkpoint is not None and (
            name in checkpoint.entries or bool(checkpoint.modules_under(name))
        )

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice = slice(None),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=META)[rows]

    def host_table(self, module: str, n: int, k: int, rows: range) -> HostTable:
        declared = self.quant_config.declared(module)
        format = declared.format if declared else Format.PLAIN
        for name in (f"{module}.weight", f"{module}.shard_0.weight"):
            if self.checkpoint and (entry := self.checkpoint.entries.get(name)):
                format = table_format(entry.dtype)
        widths = {Format.NVFP4: [k // 2, k // 16], Format.FP8: [k]}.get(format, [2 * k])
        return HostTable(format, torch.uint8, [empty_part(len(rows), w, META) for w in widths])

    def linear(self, module: str, n: int, k: int, rows: slice, columns: slice) -> QuantWeight:
        if self.checkpoint and (found := self.checkpoint.module(module)).tensors:
            return self._weight(module, self._stored_scheme([found]), (), n, k, rows, columns)
        return super().linear(module, n, k, rows, columns)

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
        whole, stacks = slice(None), []
        for schemes, ids in self.expert_schemes(prefix, names, num_experts, local_experts).items():
            *inner, down = schemes
            outer = (len(ids),)
            shards = [(scheme, width, hidden, channels, whole) for scheme in inner]
            weights = [
                self._weight(prefix, scheme or self._on_load(k), outer, n, k, rows, columns)
                for scheme, n, k, rows, columns in [*shards, (down, hidden, width, whole, channels)]
            ]
            spec = FeedForward(weights[0] if names[0] else None, weights[-2], weights[-1])
            if self.expert_biases:
                gate, up, out = (torch.empty(*outer, w.n, device=META) for w in weights)
                spec = replace(spec, gate_bias=gate, up_bias=up, down_bias=out)
            stacks.append((ids, spec))
        return stacks

    def expert_schemes(
        self, prefix: str, names: ProjectionNames, num_experts: int, local_experts: range
    ) -> dict[ExpertSchemes, list[int]]:
        """Group the local experts by their schemes. Without the files, the first stands for all."""
        found = self.checkpoint and find_experts(
            self.checkpoint, prefix, names, num_experts, self.model_type
        )
        if not found or not found[2].modules[0].tensors:
            modules = (f"{prefix}.{local_experts[0]}.{name}" for name in names if name)
            return {tuple(map(self.quant_config.declared, modules)): list(local_experts)}
        projections = [projection.modules for projection in found if projection]
        calibrated = [next(filter(_has_input_scale, ms), ms[0]) for ms in projections]
        by_schemes = defaultdict(list)
        for expert in local_experts:
            pairs = zip(projections, calibrated, strict=True)
            schemes = tuple(self._stored_scheme([ms[expert], other]) for ms, other in pairs)
            by_schemes[schemes].append(expert)
        return by_schemes

    def _stored_scheme(self, modules: list[Module]) -> QuantScheme | None:
        """The first module's scheme. That module may borrow its input scale from the others."""
        format = detect_format(modules[0])
        if format is Format.PLAIN:
            return None
        schemes = possible_schemes(modules[0], self.quant_config)
        scheme = schemes[0] if schemes else QuantScheme(format, 128)
        if format in (Format.INT4, Format.INT8):  # Hopper's kernels take only some types of scale.
            scheme = replace(scheme, scale_dtype=integer_scale_dtype(modules[0]))
        weight_only = scheme.static_input and not any(map(_has_input_scale, modules))
        return replace(scheme, activation_bits=16) if weight_only else scheme

    def _on_load(self, k: int) -> QuantScheme | None:
        try:
            return QuantScheme(self.target, group_size_for(self.target, k)) if self.target else None
        except ValueError as error:
            raise CheckpointError(f"the experts cannot be quantized: {error}") from None

    def _weight(
        self,
        module: str,
        scheme: QuantScheme | None,
        outer: tuple[int, ...],
        n: int,
        k: int,
        rows: slice,
        columns: slice,
    ) -> QuantWeight:
        rows, columns = clamp_slice(rows, n), clamp_slice(columns, k)
        key = scheme, outer, rows.stop - rows.start, k, columns.start, columns.stop
        if key not in self._cache:
            whole = self._whole(
                scheme or QuantScheme(Format.PLAIN), (*outer, rows.stop - rows.start, k)
            )
            self._cache[key] = whole.columns(columns.start, columns.stop)
        return self._cache[key]

    def _whole(self, scheme: QuantScheme, shape: tuple[int, ...]) -> QuantWeight:
        one_scale = scheme.format is Format.FP8 and scheme.group_size == 0
        weight = random_weight(
            scheme.format,
            shape,
            META,
            dtype=scheme.scale_dtype or self.dtype,
            group_size=scheme.group_size if one_scale or scheme.group_size > 0 else shape[-1],
            zero_points=scheme.zero_points,
            activation_bits=scheme.activation_bits,
        )
        if not scheme.act_order:
            return weight
        # The kernels' layouts compare group indices, so those cannot be meta tensors.
        index = torch.zeros((), dtype=torch.int32).expand(*shape[:-2], shape[-1])
        return replace(weight, group_index=index)


def _has_input_scale(module: Module) -> bool:
    return any(name in module.tensors for name in INPUT_SCALES)
