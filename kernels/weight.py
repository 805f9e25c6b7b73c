"""The one description of a weight. Readers, sharding and kernels meet here and nowhere else."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_VALUES = (*_E2M1_MAGNITUDES, *(-value for value in _E2M1_MAGNITUDES))  # indexed by the code


class Format(StrEnum):
    """How a weight's values are stored. PLAIN is not quantized."""

    NVFP4 = "nvfp4"  # E2M1 codes, one E4M3 scale per 16
    MXFP4 = "mxfp4"  # E2M1 codes, one power-of-two scale per 32
    INT4 = "int4"
    INT8 = "int8"
    FP8 = "fp8"  # E4M3 codes
    PLAIN = "plain"

    @property
    def is_fp4(self) -> bool:
        return self in (Format.NVFP4, Format.MXFP4)

    @property
    def bits(self) -> int:
        return {Format.INT8: 8, Format.FP8: 8, Format.PLAIN: 16}.get(self, 4)


@dataclass(frozen=True)
class Scheme:
    """A weight format with the bit width of its activations, such as W4A4; 16 is unquantized."""

    format: Format
    activation_bits: int = 16

    def __str__(self) -> str:
        return f"{self.format} w{self.format.bits}a{self.activation_bits}"


_TENSORS = ("codes", "scales", "zeros", "global_scale", "group_index", "input_scale")


@dataclass(frozen=True, eq=False)
class QuantWeight:
    """A matrix [N, K] of outputs by inputs, or one for each expert, [E, N, K].

    W[n, k] = (value(codes[n, k]) - zeros[n, g]) * scales[n, g] * global_scale, where g is
    group_index[k] if there is one and k // group_size otherwise. Every tensor has the leading E
    if the codes do.

    codes         4 bits: uint8 [N, K/2], even k in the low nibble. int8: uint8 [N, K]. Integers
                  are unsigned. FP8: float8_e4m3fn [N, K]. Plain: any float type, [N, K]
    scales        [N, groups]. NVFP4: float8_e4m3fn. MXFP4: uint8, standing for 2 ** (byte - 127).
                  Integers and FP8: a float type; FP8 scaled per tensor has none
    group_size    the last group may be short; one group a row has group_size >= K
    zeros         uint8 [N, groups], integers only; without them the zero point is 8 or 128
    global_scale  float32 []
    group_index   int32 [K], for act-order checkpoints, whose groups are scattered over K
    input_scale   float32 [], the static scale for quantizing activations
    """

    format: Format
    codes: Tensor
    scales: Tensor | None = None
    group_size: int = 0
    zeros: Tensor | None = None
    global_scale: Tensor | None = None
    group_index: Tensor | None = None
    activation_bits: int = 16
    input_scale: Tensor | None = None

    @property
    def n(self) -> int:
        return self.codes.shape[-2]

    @property
    def k(self) -> int:
        return self.codes.shape[-1] * (2 if self.format.bits == 4 else 1)

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.format, self.activation_bits)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    @property
    def kind(self) -> tuple[Any, ...]:
        """The scheme, group size and dtypes. Weights of one kind and shape can be stacked."""
        dtypes = tuple((name, tensor.dtype) for name, tensor in self.tensors().items())
        return self.scheme, self.group_size, dtypes

    def to(self, device: torch.device | str) -> "QuantWeight":
        return self.map(lambda tensor: tensor.to(device))

    def expert(self, index: int | slice) -> "QuantWeight":
        return self.map(lambda tensor: tensor[index])

    def rows(self, rows: slice) -> "QuantWeight":
        """Slice the output dimension N, as views. The slice may have a step."""
        names = ("codes", "scales", "zeros")
        return self.map(lambda tensor: tensor[..., rows, :], names)

    def columns(self, start: int, stop: int) -> "QuantWeight":
        """Slice the input dimension K.

        A cut through a scale group repeats that scale. A cut through an FP4 block is an error.
        """
        if (start, stop) == (0, self.k):
            return self
        per_byte = 2 if self.format.bits == 4 else 1
        unit = self.group_size if self.format.is_fp4 else per_byte
        if start % unit or stop % unit:
            raise ValueError(f"{self.format} is cut at multiples of {unit}, not at {start}:{stop}")
        cut = replace(self, codes=self.codes[..., start // per_byte : stop // per_byte])
        if self.group_index is not None:
            return replace(cut, group_index=self.group_index[..., start:stop])
        if self.scales is None:
            return cut
        size, first = self.group_size, start // self.group_size
        if start % size == 0 or stop <= (first + 1) * size:
            groups: slice | Tensor = slice(first, -(-stop // size) if stop > start else first)
        else:
            size = math.gcd(size, start)
            groups = torch.arange(start, stop, size, device=self.codes.device) // self.group_size
        cut = cut.map(lambda tensor: tensor[..., groups], ("scales", "zeros"))
        return replace(cut, group_size=size)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Compute the unquantized matrix in float32, and round it once to `dtype`."""
        if self.format is Format.PLAIN:
            return self.codes.to(dtype)
        values = self._values()
        if self.scales is not None:
            if self.zeros is not None:
                values -= self._per_column(self.zeros)
            elif self.format in (Format.INT4, Format.INT8):
                values -= 2 ** (self.format.bits - 1)
            scales = self.scales.float()
            values *= self._per_column(
                (scales - 127).exp2() if self.format is Format.MXFP4 else scales
            )
        if self.global_scale is not None:
            values *= self.global_scale[..., None, None]
        return values.to(dtype)

    def map(
        self, change: Callable[[Tensor], Tensor], names: Sequence[str] = _TENSORS
    ) -> "QuantWeight":
        """A copy with `change` applied to those of the named tensors that this weight has."""
        changed: dict[str, Any] = {n: change(t) for n, t in self.tensors().items() if n in names}
        return replace(self, **changed)

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in _TENSORS if (tensor := getattr(self, name)) is not None}

    def _values(self) -> Tensor:
        if self.format.bits == 8:
            return self.codes.float()
        if not self.format.is_fp4:
            return split_nibbles(self.codes).float()
        # One table look-up for each byte gives both of its values, as a 64-bit word.
        byte = torch.arange(256, dtype=torch.uint8, device=self.codes.device)[:, None]
        nibbles = split_nibbles(byte).int()
        magnitude = (nibbles & 7).float()
        magnitude = torch.where(
            magnitude < 4, magnitude / 2, (magnitude - 2).maximum(2 * magnitude - 8)
        )
        pairs = torch.where(nibbles < 8, magnitude, -magnitude).view(torch.int64).flatten()
        values = pairs.index_select(0, self.codes.flatten().int()).view(torch.float32)
        return values.view(*self.codes.shape[:-1], self.k)

    def _per_column(self, per_group: Tensor) -> Tensor:
        if self.group_index is not None:
            index = self.group_index.long().unsqueeze(-2).expand(*per_group.shape[:-1], self.k)
            return per_group.gather(-1, index)
        if per_group.shape[-1] == 1:
            return per_group
        return per_group.repeat_interleave(self.group_size, dim=-1)[..., : self.k]


def stack(weights: Sequence[QuantWeight]) -> QuantWeight:
    """Stack a matrix for each expert, all of one kind, into one weight [E, N, K]."""
    first = weights[0]
    if any(weight.kind != first.kind for weight in weights):
        raise ValueError("only weights of one kind can be stacked")
    stacked: dict[str, Any] = {
        name: torch.stack([getattr(weight, name) for weight in weights]) for name in first.tensors()
    }
    return replace(first, **stacked)


def split_nibbles(packed: Tensor) -> Tensor:
    """Unpack uint8 [..., K/2] to uint8 [..., K], low nibble first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    """Pack uint8 [..., K] to uint8 [..., K/2]; the inverse of `split_nibbles`."""
    return codes[..., 0::2] | codes[..., 1::2] << 4
