"""How weights and rounded activations lie in GPU memory for the block-scaled instructions.

Codes are row-major, with K padded to 32 so that rows begin at multiples of 16 bytes. Scales are
padded to 4 a row. An activation's scales are row-major too, since its rows are gathered. A weight's
come in chunks of 128 rows by 4 scales, in the order in which Blackwell's tensor memory takes them:

    scales  [E, row // 128, group // 4, row % 32, row % 128 // 32, group % 4]

Gate and up take turns every 8 rows, as in dequant/layout.py. All padding is zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nibble.kernels.gemm.dequant.layout import STRIP, join_rows, pad_to, unsigned_codes
from nibble.kernels.weight import Format, QuantWeight

BLOCK_ROWS = 128


@dataclass(frozen=True)
class Row:
    """A row of `k` FP4 values. A kernel reads its fields, and cannot call methods."""

    k: int
    group_size: int  # 16 for NVFP4, 32 for MXFP4
    code_bytes: int
    scale_bytes: int

    @classmethod
    def of(cls, k: int, group_size: int) -> "Row":
        return cls(k, group_size, -(-k // 32) * 16, -(-k // (4 * group_size)) * 4)

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.group_size == 16 else torch.uint8


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    row: Row
    n: int  # outputs; half of the rows if gated
    rows: int  # as stored
    gated: bool
    outer_period: int  # row r has outer[e, r % outer_period]


class Rounded(NamedTuple):
    """Activations in FP4."""

    codes: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, count: int, row: Row, device: torch.device) -> "Rounded":
        return cls(
            torch.empty(count, row.code_bytes, dtype=torch.uint8, device=device),
            torch.empty(count, row.scale_bytes, dtype=row.scale_dtype, device=device),
        )


@dataclass(frozen=True)
class Packed:
    form: Form
    codes: Tensor
    scales: Tensor
    outer: Tensor  # float32 [E, outer_period]: the global scale times the input scale
    bias: Tensor | None  # float32 [E, rows]
    input_scale: Tensor  # float32 [E]; ones where there is none

    @property
    def nbytes(self) -> int:
        tensors = self.codes, self.scales, self.outer, self.bias, self.input_scale
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def round_alike(a: QuantWeight, b: QuantWeight) -> bool:
    """Whether both can be given the same rounded input."""
    return a.codes.is_meta or _input_scale(a).equal(_input_scale(b))


def pack(parts: Sequence[QuantWeight], biases: Sequence[Tensor | None], gated: bool) -> Packed:
    """Weights that round alike, one below the other or, if `gated`, interleaved."""
    if parts[0].codes.dim() == 2:
        parts = [part.map(lambda tensor: tensor[None]) for part in parts]
        biases = [None if bias is None else bias[None] for bias in biases]
    first = parts[0]
    row, input_scale = Row.of(first.k, first.group_size), _input_scale(first)
    codes = pad_to(join_rows([unsigned_codes(part) for part in parts], gated), 2, 16)
    scales = join_rows([p.scales.view(torch.uint8) for p in parts if p.scales is not None], gated)
    if first.format is Format.NVFP4:
        scales = scales & 127  # the instructions take no sign, so that has moved into the codes
    scales = (
        pad_to(pad_to(scales, 1, BLOCK_ROWS), 2, 4).unflatten(2, (-1, 4)).unflatten(1, (-1, 4, 32))
    )
    scales = scales.permute(0, 1, 4, 3, 2, 5).contiguous().view(row.scale_dtype)

    outers = [(input_scale * _or_ones(part.global_scale, part))[:, None] for part in parts]
    outer = outers[0]
    if len(parts) > 1:
        heights = [STRIP // 2 if gated else part.n for part in parts]
        outer = join_rows([o.expand(-1, h) for o, h in zip(outers, heights, strict=True)], gated)
    bias = None
    if any(b is not None for b in biases):
        pairs = zip(parts, biases, strict=True)
        rows = [outer.new_zeros(len(outer), p.n) if b is None else b.float() for p, b in pairs]
        bias = join_rows(rows, gated).contiguous()
    n = first.n if gated else sum(part.n for part in parts)
    form = Form(row, n, codes.shape[1], gated, outer.shape[1])
    return Packed(form, codes.contiguous(), scales, outer.contiguous(), bias, input_scale)


def _input_scale(weight: QuantWeight) -> Tensor:
    return _or_ones(weight.input_scale if weight.format is Format.NVFP4 else None, weight)


def _or_ones(scale: Tensor | None, weight: QuantWeight) -> Tensor:
    if scale is None:
        return weight.codes.new_ones(weight.codes.shape[:-2], dtype=torch.float32)
    return scale.float().contiguous()
