"""The layout of weights and quantized activations for the block-scaled MMA.

Codes are row-major, with K padded to 32 so that rows begin at multiples of 16 bytes. Scales are
padded to 4 a row. An activation's scales are row-major too, since its rows are gathered. A weight's
come in chunks of 128 rows by 4 scales, in the order in which Blackwell's tensor memory takes them:

    scales  [E, row // 128, group // 4, row % 32, row % 128 // 32, group % 4]

Gate and up are interleaved every 8 rows. All padding is zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nibble.kernels.gemm.packing import (
    codes_for_positive_scales,
    join_alphas,
    join_biases,
    join_rows,
    pad_to,
    with_expert_dim,
)
from nibble.kernels.runtime.launch import cdiv
from nibble.kernels.weight import Format, QuantWeight

BLOCK_N = 128


@dataclass(frozen=True)
class RowLayout:
    """The sizes of a row of `k` FP4 values. They are fields, since a kernel cannot call methods."""

    k: int
    group_size: int  # 16 for NVFP4, 32 for MXFP4
    code_bytes: int
    scale_bytes: int

    @classmethod
    def of(cls, k: int, group_size: int) -> "RowLayout":
        return cls(k, group_size, cdiv(k, 32) * 16, cdiv(k, 4 * group_size) * 4)

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.group_size == 16 else torch.uint8


@dataclass(frozen=True)
class WeightLayout:
    """The sizes of a packed weight. A kernel is compiled for each."""

    row: RowLayout
    n: int  # outputs; half of the rows if gated
    rows: int  # as stored
    gated: bool
    alpha_period: int  # row r has alpha[e, r % alpha_period]


class Fp4Activations(NamedTuple):
    """Activations that are quantized to FP4, with a row for each token or route."""

    codes: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, count: int, row: RowLayout, device: torch.device) -> "Fp4Activations":
        return cls(
            torch.empty(count, row.code_bytes, dtype=torch.uint8, device=device),
            torch.empty(count, row.scale_bytes, dtype=row.scale_dtype, device=device),
        )


@dataclass(frozen=True)
class PackedWeight:
    """One GEMM's weights in this layout, for E experts. A dense layer has E = 1."""

    layout: WeightLayout
    codes: Tensor
    scales: Tensor
    alpha: Tensor  # float32 [E, alpha_period]: the global scale times the input scale
    bias: Tensor | None  # float32 [E, rows]
    input_scale: Tensor  # float32 [E]; ones where there is none

    @property
    def nbytes(self) -> int:
        tensors = self.codes, self.scales, self.alpha, self.bias, self.input_scale
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def same_input_scale(a: QuantWeight, b: QuantWeight) -> bool:
    """Whether two weights can share one quantized input, and so one GEMM."""
    return a.codes.is_meta or _input_scale(a).equal(_input_scale(b))


def pack(
    parts: Sequence[QuantWeight], biases: Sequence[Tensor | None], gated: bool
) -> PackedWeight:
    """Pack weights of one input scale one below the other or, if `gated`, interleaved."""
    parts, biases = with_expert_dim(parts, biases)
    first = parts[0]
    row, input_scale = RowLayout.of(first.k, first.group_size), _input_scale(first)
    codes = pad_to(join_rows([codes_for_positive_scales(part) for part in parts], gated), 2, 16)
    scales = join_rows([p.scales.view(torch.uint8) for p in parts if p.scales is not None], gated)
    if first.format is Format.NVFP4:
        scales = scales & 127  # The MMA's scales have no sign, so it has moved into the codes.
    scales = (
        pad_to(pad_to(scales, 1, BLOCK_N), 2, 4).unflatten(2, (-1, 4)).unflatten(1, (-1, 4, 32))
    )
    scales = scales.permute(0, 1, 4, 3, 2, 5).contiguous().view(row.scale_dtype)

    alphas = [input_scale * _or_ones(part.global_scale, part) for part in parts]
    alpha, bias = join_alphas(parts, alphas, gated), join_biases(parts, biases, gated)
    n = first.n if gated else sum(part.n for part in parts)
    layout = WeightLayout(row, n, codes.shape[1], gated, alpha.shape[1])
    return PackedWeight(layout, codes.contiguous(), scales, alpha, bias, input_scale)


def _input_scale(weight: QuantWeight) -> Tensor:
    return _or_ones(weight.input_scale if weight.format is Format.NVFP4 else None, weight)


def _or_ones(scale: Tensor | None, weight: QuantWeight) -> Tensor:
    if scale is None:
        return weight.codes.new_ones(weight.codes.shape[:-2], dtype=torch.float32)
    return scale.float().contiguous()
