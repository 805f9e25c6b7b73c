"""Builds a kernel from the CUDA sources in cuda/, specialized for one weight format."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from nibble.kernels.gemm.dequant.layout import WeightLayout
from nibble.kernels.runtime.nvrtc import CudaKernel
from nibble.kernels.specs import Activation
from nibble.kernels.weight import Format

BLOCK_K = 64  # the columns that unpack.cuh dequantizes at a time

_SOURCES = Path(__file__).with_name("cuda")
_FORMATS = "nvfp4", "mxfp4", "int4", "int8", "fp8", "plain"
_ACTIVATIONS = (
    "none",
    "silu",
    "clamped_swiglu",
    "relu2",
    "limited_silu",
    "gelu_tanh",
    "clamped_silu",
)


@dataclass(frozen=True)
class FormatSpec:
    """The compile-time constants of unpack.cuh and activation.cuh, which format.cuh declares.

    Words count the 32-bit words that a strip has for BLOCK_K columns.
    """

    format: str
    scale_words: int
    has_zeros: bool
    has_bias: bool
    activation: str
    dtype: torch.dtype

    @classmethod
    def of(
        cls, layout: WeightLayout, activation: Activation | None, dtype: torch.dtype
    ) -> "FormatSpec":
        two_words_per_row = layout.group_size == (16 if Format(layout.format).is_fp4 else 32)
        scale_words = 16 if two_words_per_row else 8 if layout.group_size else 0
        name = activation.name if activation else "none"
        return cls(layout.format, scale_words, layout.has_zeros, layout.has_bias, name, dtype)

    @property
    def code_words(self) -> int:
        return BLOCK_K * Format(self.format).bits // 2

    @property
    def zero_words(self) -> int:
        return 8 * self.has_zeros

    @property
    def ptx_type(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "f16"


def build_kernel(
    name: str,
    spec: FormatSpec,
    threads: int,
    generated: Mapping[str, str],
    folder: Path = _SOURCES,
    carveout: int = 0,
) -> CudaKernel:
    """The kernel of NAME.cu in `folder`.

    It finds a header among the `generated` ones, or else in that folder, or else in cuda/.
    """
    paths = (path for source in (_SOURCES, folder) for path in sorted(source.glob("*.cuh")))
    headers = {path.name: path.read_text() for path in paths}
    headers |= {"format.cuh": _format_header(spec), **generated}
    return CudaKernel(name, (folder / f"{name}.cu").read_text(), threads, headers, carveout)


def constants(**values: int | str) -> str:
    """Declare integer constants in CUDA."""
    return "".join(f"constexpr int {name} = {value};\n" for name, value in values.items())


def _format_header(spec: FormatSpec) -> str:
    enumerators = ", ".join(map(str.upper, _FORMATS + _ACTIVATIONS))
    return f'enum {{ {enumerators} }};\n#define DTYPE "{spec.ptx_type}"\n' + constants(
        FORMAT=spec.format.upper(),
        ACTIVATION=spec.activation.upper(),
        SCALE_WORDS=spec.scale_words,
        HAS_ZEROS=int(spec.has_zeros),
        HAS_BIAS=int(spec.has_bias),
        IS_BF16=int(spec.dtype == torch.bfloat16),
    )
