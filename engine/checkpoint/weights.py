"""The `Weights` interface, through which layers read their shard of the model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from nibble.engine.checkpoint.dummy import DummyWeights
from nibble.engine.checkpoint.experts import ProjectionNames
from nibble.engine.checkpoint.file_weights import FileWeights
from nibble.engine.checkpoint.host_table import HostTable
from nibble.engine.checkpoint.quant_config import QuantConfig
from nibble.engine.checkpoint.quant_methods import read_quant_config
from nibble.engine.config import EngineConfig
from nibble.engine.errors import ConfigError
from nibble.kernels.gemm.quantize import GROUP_SIZES
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format, QuantWeight

# vLLM's names for --quantization, and the `quant_method`s that each accepts.
_METHODS = {
    "modelopt": ("modelopt",),
    "modelopt_fp4": ("modelopt",),
    "modelopt_mxfp8": ("modelopt", "fp8"),
    "modelopt_int8": ("modelopt",),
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
    "moe_wna16": ("gptq", "awq", "auto-round"),
    "auto-round": ("auto-round",),
    "inc": ("auto-round",),
    "fp8": ("fp8",),
    "mxfp8": ("fp8", "modelopt", "compressed-tensors", "quark", "auto-round"),
    "deepseek_v4_fp8": ("fp8", "modelopt"),
    "w4afp8": ("w4afp8",),
}


class Weights(Protocol):
    """A model's weights, from a checkpoint's files or from a random generator.

    Names are those of the text model alone, such as `model.layers.0.mlp`. Results are on the device
    unless a method says otherwise.
    """

    def has(self, name: str) -> bool:
        """Whether the files hold this tensor or module. It is always False for dummy weights."""

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice = slice(None),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Read some rows of a tensor of `shape`, unquantized, by default in the model's dtype."""

    def optional(self, name: str) -> Tensor | None:
        """Read a small tensor of any shape, if it exists, as flat float32 on the host."""

    def integers(self, name: str, *shape: int) -> Tensor:
        """Read a tensor of integers, as int64 on the host. Dummy weights give zeros."""

    def host_table(self, module: str, n: int, k: int, rows: range) -> HostTable:
        """Read some rows of an embedding table [n, k] into host memory that the device can read."""

    def linear(self, module: str, n: int, k: int, rows: slice, columns: slice) -> QuantWeight:
        """Read a shard of the matrix [n, k]. Columns are cut at multiples of `shard_alignment`."""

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
        """Read the `channels` of the intermediate size that this rank has of its local experts.

        `prefix` names the module that holds the experts. Experts that are quantized alike are
        stacked, and each stack comes with its experts' ids. The caller sets the activation, and
        drops `down_bias` where another rank adds it.
        """

    def shard_alignment(self, name: str) -> int:
        """The multiple at which the columns of a module, or of all under it, may be sharded."""

    def group_size(self, name: str) -> int:
        """A multiple of `shard_alignment` at which sharding splits no quantization group."""

    def skip(self, prefix: str) -> None:
        """Mark a tensor, or all those of a module, as unused on purpose."""

    def finish(self) -> None:
        """Warn of the tensors that nothing has read or skipped."""


def open_weights(
    config: EngineConfig,
    folder: Path,
    hf_config: Mapping[str, Any],
    dtype: torch.dtype,
    device: torch.device,
    mtp: bool = False,
    target: Format | None = None,
) -> Weights:
    """Open the checkpoint in `folder`, or dummy weights if --load-format asks for them.

    With `mtp`, it is the MTP layers that are read. `target` takes the place of --quantization.
    """
    quant_config = read_quant_config(folder, hf_config)
    target = target or format_on_load(config.quantization, quant_config)
    if config.load_format == "dummy":
        return DummyWeights(quant_config, hf_config, target, dtype, device, config.seed)
    return FileWeights(folder, quant_config, hf_config, target, dtype, device, mtp)


def format_on_load(option: str | None, quant_config: QuantConfig) -> Format | None:
    """The format to which --quantization rounds unquantized experts, if any.

    For a checkpoint that is already quantized, the option is only checked against it.
    """
    if option is None:
        return None
    name = option.lower().replace("compressed_tensors", "compressed-tensors")
    name = name.replace("auto_round", "auto-round")
    formats = {scheme.format.value for scheme in quant_config.schemes}
    if name == "fp4":  # Launch lines use it for either FP4 format.
        name = "mxfp4" if "mxfp4" in formats else "nvfp4"
    if name not in GROUP_SIZES and name not in _METHODS:
        known = ", ".join([*GROUP_SIZES, "fp4", *_METHODS])
        raise ConfigError(f"--quantization {option!r} is unknown; use one of {known}")
    if not formats:
        if name in GROUP_SIZES:
            return Format(name)
        raise ConfigError(
            f"--quantization {option} describes a quantized checkpoint, and this one is not. "
            f"To quantize its experts on load, use one of {', '.join(GROUP_SIZES)}"
        )
    agrees = name in formats or quant_config.method in _METHODS.get(name, ())
    if name == "modelopt_fp4":
        agrees &= "nvfp4" in formats
    elif name.endswith("mxfp8"):
        agrees &= any((s.format, s.group_size) == (Format.FP8, 32) for s in quant_config.schemes)
    if not agrees:
        raise ConfigError(
            f"--quantization {option} does not match the checkpoint, which is already "
            f"{' and '.join(sorted(formats))} ({quant_config.method}); leave the option out"
        )
    return None
