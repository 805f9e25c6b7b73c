"""Weights that have shapes and no values, for planning. At most the files' headers are read."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibble.engine.checkpoint.dialects import read_recipe
from nibble.engine.checkpoint.dummy import DummyWeights, random_weight
from nibble.engine.checkpoint.experts import ProjectionNames, find_experts
from nibble.engine.checkpoint.file_weights import bounded
from nibble.engine.checkpoint.readers import INPUT_SCALES, format_family
from nibble.engine.checkpoint.recipe import MXFP4, NVFP4, Spec
from nibble.engine.checkpoint.safetensors import Module, Store
from nibble.engine.checkpoint.weights import format_on_load
from nibble.engine.config import EngineConfig
from nibble.engine.errors import CheckpointError
from nibble.kernels.gemm.quantize import group_size_for
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format, QuantWeight

META = torch.device("meta")
Specs = tuple[Spec | None, ...]  # of gate, if there is one, up and down; None is unquantized
_UNDECLARED = {Format.NVFP4: NVFP4, Format.MXFP4: MXFP4, Format.FP8: Spec(Format.FP8, 128, 128)}


class MetaWeights(DummyWeights):
    """See `source.Weights`. As in loading, tensors overrule the config, if they are at hand."""

    def __init__(
        self, config: EngineConfig, folder: Path, hf_config: Mapping[str, Any], dtype: torch.dtype
    ) -> None:
        recipe = read_recipe(folder, hf_config)
        target = format_on_load(config.quantization, recipe)
        super().__init__(recipe, hf_config, target, dtype, META, 0)
        self.model_type = str(hf_config.get("model_type"))
        self._made: dict[tuple[Any, ...], QuantWeight] = {}
        try:
            self.store: Store | None = Store(folder)
        except CheckpointError:  # not downloaded, or only in part
            self.store = None

    def has(self, name: str) -> bool:
        store = self.store
        return store is not None and (name in store.entries or bool(store.modules_under(name)))

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice = slice(None),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=META)[rows]

    def linear(self, module: str, n: int, k: int, rows: slice, columns: slice) -> QuantWeight:
        if self.store and (found := self.store.module(module)).tensors:
            return self._weight(module, self._stored_spec([found]), (), n, k, rows, columns)
        return super().linear(module, n, k, rows, columns)

    def experts(
        self,
        container: str,
        names: ProjectionNames,
        num_experts: int,
        hidden: int,
        width: int,
        held: range,
        channels: slice,
    ) -> list[tuple[list[int], FeedForward]]:
        whole, stacks = slice(None), []
        for specs, ids in self.expert_specs(container, names, num_experts, held).items():
            *inner, down = specs
            outer = (len(ids),)
            cuts = [(spec, width, hidden, channels, whole) for spec in inner]
            weights = [
                self._weight(container, spec or self._on_load(k), outer, n, k, rows, columns)
                for spec, n, k, rows, columns in [*cuts, (down, hidden, width, whole, channels)]
            ]
            spec = FeedForward(weights[0] if names[0] else None, weights[-2], weights[-1])
            if self.expert_biases:
                gate, up, out = (torch.empty(*outer, w.n, device=META) for w in weights)
                spec = replace(spec, gate_bias=gate, up_bias=up, down_bias=out)
            stacks.append((ids, spec))
        return stacks

    def expert_specs(
        self, container: str, names: ProjectionNames, num_experts: int, held: range
    ) -> dict[Specs, list[int]]:
        """The held experts by kind. Without the files, the first stands for all."""
        found = self.store and find_experts(
            self.store, container, names, num_experts, self.model_type
        )
        if not found or not found[2].modules[0].tensors:
            modules = (f"{container}.{held[0]}.{name}" for name in names if name)
            return {tuple(map(self.recipe.declared, modules)): list(held)}
        projections = [projection.modules for projection in found if projection]
        calibrated = [next(filter(_has_input_scale, ms), ms[0]) for ms in projections]
        kinds = defaultdict(list)
        for expert in held:
            pairs = zip(projections, calibrated, strict=True)
            kinds[tuple(self._stored_spec([ms[expert], other]) for ms, other in pairs)].append(
                expert
            )
        return kinds

    def _stored_spec(self, modules: list[Module]) -> Spec | None:
        """That of the first. It may borrow its input scale from the others."""
        family = format_family(modules[0])
        if family is Format.PLAIN:
            return None
        formats = (Format.INT4, Format.INT8) if family in (Format.INT4, Format.INT8) else (family,)
        specs = self.recipe.candidates(modules[0].name, *formats)
        spec = specs[0] if specs else _UNDECLARED.get(family, Spec(family, 128))
        weight_only = spec.static_input and not any(map(_has_input_scale, modules))
        return replace(spec, activation_bits=16) if weight_only else spec

    def _on_load(self, k: int) -> Spec | None:
        try:
            return Spec(self.target, group_size_for(self.target, k)) if self.target else None
        except ValueError as error:
            raise CheckpointError(f"the experts cannot be quantized: {error}") from None

    def _weight(
        self,
        module: str,
        spec: Spec | None,
        outer: tuple[int, ...],
        n: int,
        k: int,
        rows: slice,
        columns: slice,
    ) -> QuantWeight:
        rows, columns = bounded(rows, n), bounded(columns, k)
        key = spec, outer, rows.stop - rows.start, k, columns.start, columns.stop
        if key not in self._made:
            whole = self._whole(spec or Spec(Format.PLAIN), (*outer, rows.stop - rows.start, k))
            self._made[key] = whole.columns(columns.start, columns.stop)
        return self._made[key]

    def _whole(self, spec: Spec, shape: tuple[int, ...]) -> QuantWeight:
        one_scale = spec.format is Format.FP8 and spec.group_size == 0
        weight = random_weight(
            spec.format,
            shape,
            META,
            dtype=self.dtype,
            group_size=spec.group_size if one_scale or spec.group_size > 0 else shape[-1],
            zero_points=spec.zero_points,
            activation_bits=spec.activation_bits,
        )
        if not spec.act_order:
            return weight
        # Layouts compare these, so they need values.
        index = torch.zeros((), dtype=torch.int32).expand(*shape[:-2], shape[-1])
        return replace(weight, group_index=index)


def _has_input_scale(module: Module) -> bool:
    return any(name in module.tensors for name in INPUT_SCALES)
