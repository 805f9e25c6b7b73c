"""Where a model's weights come from: a checkpoint's files, or a random generator."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from nibble.engine.checkpoint.dummy import DummyWeights
from nibble.engine.checkpoint.experts import ProjectionNames
from nibble.engine.checkpoint.file_weights import FileWeights
from nibble.engine.checkpoint.quant_config import QuantConfig
from nibble.engine.checkpoint.quant_methods import read_quant_config
from nibble.engine.config import EngineConfig
from nibble.engine.errors import ConfigError
from nibble.kernels.gemm.quantize import GROUP_SIZES
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format, QuantWeight

# vLLM's names for --quantization, and the exporters that each accepts.
_METHODS = {
    "modelopt": ("modelopt",),
    "modelopt_fp4": ("modelopt",),
    "modelopt_mixed": ("modelopt",),
    "compressed-tensors": ("compressed-tensors",),
    "quark": ("quark",),
    "gpt_oss_mxfp4": ("mxfp4",),
    "gptq": ("gptq",),
    "gptq_marlin": ("gptq",),
    "auto_gptq": ("gptq",),
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "auto_awq": ("awq",),
    "moe_wna16": ("gptq", "awq"),
    "fp8": ("fp8",),
}


class Weights(Protocol):
    """Names are the text model's own, such as `model.layers.0.mlp`. Results are on the device."""

    def has(self, name: str) -> bool:
        """Whether the files hold this tensor or module. Random weights have no files: False."""

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice = slice(None),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Some rows of a tensor of `shape`, unquantized, in the model's dtype by default."""

    def optional(self, name: str) -> Tensor | None:
        """A small tensor of any shape, if the files hold it: flat, float32, and on the host."""

    def linear(self, module: str, n: int, k: int, rows: slice, columns: slice) -> QuantWeight:
        """A part of the matrix [n, k]. Columns are cut at multiples of `cut_unit`."""

    def experts(
        self,
        container: str,
        names: ProjectionNames,
        num_experts: int,
        hidden: int,
        width: int,
        local_experts: range,
        channels: slice,
    ) -> list[tuple[list[int], FeedForward]]:
        """Some channels of the held experts, as stacks of one kind with their ids.

        The caller sets the activation, and drops `down_bias` where another rank adds it.
        """

    def shard_alignment(self, name: str) -> int:
        """The columns of a module, or of all in a container, may be cut at multiples of this."""

    def group_size(self, name: str) -> int:
        """A multiple of `cut_unit` at which a cut repeats no group's scale."""

    def skip(self, prefix: str) -> None:
        """Marks a tensor, or all of a module's, as knowingly unused."""

    def finish(self) -> None:
        """Logs the tensors that nothing asked for."""


def open_weights(
    config: EngineConfig,
    folder: Path,
    hf_config: Mapping[str, Any],
    dtype: torch.dtype,
    device: torch.device,
) -> Weights:
    if config.load_format not in ("auto", "safetensors", "dummy"):
        raise ConfigError(
            f"--load-format {config.load_format!r} is unknown; use auto, safetensors or dummy"
        )
    quant_config = read_quant_config(folder, hf_config)
    target = format_on_load(config.quantization, quant_config)
    if config.load_format == "dummy":
        return DummyWeights(quant_config, hf_config, target, dtype, device, config.seed)
    return FileWeights(folder, quant_config, hf_config, target, dtype, device)


def format_on_load(option: str | None, quant_config: QuantConfig) -> Format | None:
    """What --quantization makes of plain experts. For a quantized checkpoint it is only checked."""
    if option is None:
        return None
    name = option.lower().replace("compressed_tensors", "compressed-tensors")
    if name not in GROUP_SIZES and name not in _METHODS:
        known = ", ".join([*GROUP_SIZES, *_METHODS])
        raise ConfigError(f"--quantization {option!r} is unknown; use one of {known}")
    formats = {scheme.format.value for scheme in quant_config.schemes}
    if not formats:
        if name in GROUP_SIZES:
            return Format(name)
        raise ConfigError(
            f"--quantization {option} describes a quantized checkpoint, and this one is not. "
            f"To quantize its experts on load, use one of {', '.join(GROUP_SIZES)}"
        )
    agrees = name in formats or quant_config.method in _METHODS.get(name, ())
    if not agrees or (name == "modelopt_fp4" and "nvfp4" not in formats):
        raise ConfigError(
            f"--quantization {option} does not match the checkpoint, which is already "
            f"{' and '.join(sorted(formats))} ({quant_config.method}); leave the option out"
        )
    return None
