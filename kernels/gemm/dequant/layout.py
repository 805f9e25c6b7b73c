"""The packed layout of weights: the order in which the threads of an MMA need them.

A strip is 16 rows over all of K, and is contiguous. Lane 4 g + c of a warp holds rows g and g + 8
of a strip and four of every 16 columns: two runs of two, from 2 c and 2 c + 8, or for mma.sync
one run from 4 c. A plane is a pair of neighbouring codes of one row, with one code in each half of
a 32-bit word, so that a shift and a mask turn it into two 16-bit floats. A word holds 4 planes at 4
bits, and 2 at 8 bits:

    codes   int32 [E, strips, K / (8 planes), g, c, row half]
    bytes   uint8 [E, strips, groups / 2, g, row half, group % 2]   FP4 scales, and zero points
    floats        [E, strips, groups, g, row half]                  other scales

Rows are padded to 16 and K to 32. In a gated weight, row g of a strip is gate and row g + 8 is up.
Unquantized weights stay row-major. So does MXFP4 on gfx950, which has an instruction to convert and
scale it; its scales are padded to 8 a row.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nibble.kernels.gemm.packing import (
    STRIP,
    codes_for_positive_scales,
    join_alphas,
    join_biases,
    join_rows,
    pad_to,
    with_expert_dim,
)
from nibble.kernels.runtime.target import target
from nibble.kernels.weight import Format, QuantWeight, join_nibbles

K_UNIT = 32
ONE_GROUP = 1 << 30  # the group size of a weight with one scale per row
SLAB_BYTES = 32 << 20  # codes repacked at a time, which bounds the temporary memory

# For each plane, where an E2M1 code's bits (m, e0, e1, sign) lie in the low half of a word; the
# pair's other code lies 16 bits further, modulo 32. unpack.py moves them to bits 6, 7, 8 and 15,
# where they are a bfloat16 of 2 ** -126 times the value.
E2M1_BITS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (3, 4, 0, 1))


@dataclass(frozen=True)
class WeightLayout:
    """The format and sizes of a packed weight. A Triton kernel is compiled for each."""

    format: str
    n: int  # outputs; half of the rows if gated
    k: int
    gated: bool
    num_strips: int  # of each expert
    k_run: int  # neighbouring columns that one thread holds; 0 for row-major MXFP4
    group_size: int  # a power of two, except with act-order; 0 without scales
    num_groups: int
    scale_dtype: str
    alpha_period: int  # row r has alpha[e, r % alpha_period]
    has_zeros: bool
    act_order: bool
    has_bias: bool


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """One GEMM's weights in the packed layout, for E experts. A dense layer has E = 1."""

    layout: WeightLayout
    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    group_index: Tensor | None  # int32 [E, K]
    # The epilogue's scale, float32 [E, alpha_period]: the global scale, times the power of two that
    # unpacking leaves out.
    alpha: Tensor
    bias: Tensor | None  # float32 [E, strips * 16]

    @functools.cached_property
    def pointers(self) -> tuple[Tensor, ...]:
        """The tensors in the order of the fields, as the Triton kernels' argument W.

        `alpha` stands in for absent tensors, which are never read.
        """
        return tuple(self.alpha if tensor is None else tensor for tensor in self._tensors())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors() if tensor is not None)

    def to(self, device: str) -> "PackedWeight":
        moved: list[Any] = [
            None if tensor is None else tensor.to(device) for tensor in self._tensors()
        ]
        return PackedWeight(self.layout, *moved)

    def _tensors(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.scales, self.zeros, self.group_index, self.alpha, self.bias


def can_join(a: QuantWeight, b: QuantWeight) -> bool:
    """Whether two weights are of one kind, so that one GEMM can multiply by both."""
    a, b = (replace(w, global_scale=None, input_scale=None, activation_bits=16) for w in (a, b))
    if a.kind != b.kind:
        return False
    if a.group_index is None or b.group_index is None or a.group_index.is_meta:
        return True
    return a.group_index.equal(b.group_index)


def column_run(weight: QuantWeight, dtype: torch.dtype) -> int:
    """A weight's `k_run`. WGMMA needs 2 and mma.sync 4, and tcgen05 and MFMA take either."""
    card = target(weight.codes.device)
    if card.arch.converts_fp4 and (weight.format, dtype) == (Format.MXFP4, torch.bfloat16):
        return 0
    return 4 if card.nvidia_arch and not card.has_async_mma else 2


def pack(
    parts: Sequence[QuantWeight],
    biases: Sequence[Tensor | None],
    dtype: torch.dtype,
    gated: bool = False,
) -> PackedWeight:
    """Pack joinable weights one below the other or, if `gated`, as interleaved gate and up."""
    parts, biases = with_expert_dim(parts, biases)
    first = parts[0]
    k_run = column_run(first, dtype)
    join = functools.partial(join_rows, gated=gated)
    encoded = [_encode_scales(part, k_run) for part in parts]
    alpha = join_alphas(parts, [alpha for _, alpha in encoded], gated)
    bias = join_biases(parts, biases, gated)

    group_size, repeats = power_of_two_groups(first)
    scales = zeros = None
    num_groups = 0
    if first.scales is not None:
        scales = join([s for s, _ in encoded if s is not None]).repeat_interleave(repeats, dim=2)
        num_groups = scales.shape[2]
        if k_run:
            scales = _pack_bytes(scales) if first.format.is_fp4 else _pack_floats(scales)
        else:
            scales = pad_to(scales, 2, 8).contiguous()
    if first.zeros is not None:
        zeros = join([part.zeros for part in parts if part.zeros is not None])
        # A word holds two groups' zero points. Long groups store theirs twice, so that a tile
        # within one group always finds it in the word's first place.
        twice = group_size >= 64 and first.group_index is None
        zeros = _pack_bytes(zeros.repeat_interleave(repeats * (1 + twice), dim=2))

    if first.format is Format.PLAIN or not k_run:
        codes = join([part.codes.to(dtype if k_run else torch.uint8) for part in parts])
        codes = (codes if k_run else pad_to(codes, 2, K_UNIT // 2)).contiguous()
        num_strips = codes.shape[1] // STRIP
    else:
        codes = _pack_codes(
            join([codes_for_positive_scales(part) for part in parts]), first.format, k_run
        )
        num_strips = codes.shape[1]
    layout = WeightLayout(
        format=first.format.value,
        n=first.n if gated else sum(part.n for part in parts),
        k=first.k,
        gated=gated,
        num_strips=num_strips,
        k_run=k_run,
        group_size=group_size,
        num_groups=num_groups,
        scale_dtype="" if scales is None else str(scales.dtype).removeprefix("torch."),
        alpha_period=alpha.shape[1],
        has_zeros=zeros is not None,
        act_order=first.group_index is not None,
        has_bias=bias is not None,
    )
    group_index = None if first.group_index is None else first.group_index.int().contiguous()
    return PackedWeight(layout, codes, scales, zeros, group_index, alpha, bias)


def unpack_codes(weight: PackedWeight) -> Tensor:
    """Undo the packing of the codes: uint8 [E, padded rows, bytes of the padded K]."""
    words, format = weight.codes, Format(weight.layout.format)
    if not weight.layout.k_run:
        return words
    positions = torch.tensor(_bit_positions(format), device=words.device)  # [plane, half, bit]
    bits = (words[..., None, None, None] >> positions) & 1
    codes = (bits << torch.arange(format.bits, device=words.device)).sum(-1).to(torch.uint8)
    # [E, strip, unit, g, c, row half, step, plane of the step, half]
    codes = codes.unflatten(6, (-1, 2))
    columns = (7, 4) if weight.layout.k_run == 2 else (4, 7)
    codes = codes.permute(0, 1, 5, 3, 2, 6, *columns, 8).flatten(4).flatten(1, 3)
    return join_nibbles(codes) if format.bits == 4 else codes


def power_of_two_groups(weight: QuantWeight) -> tuple[int, int]:
    """The group size that the kernels use, and how often each scale is repeated to get it."""
    if weight.scales is None or weight.group_index is not None:
        return weight.group_size, 1
    if weight.scales.shape[-1] == 1 and not weight.format.is_fp4:
        return ONE_GROUP, 1
    size = weight.group_size & -weight.group_size
    return size, weight.group_size // size


def is_mxfp8(weight: QuantWeight) -> bool:
    """Whether a weight has MXFP8's form: FP8 with a bfloat16 scale for each 32 columns.

    The kernels dequantize that with one bfloat16 multiplication, as they do FP4.
    """
    has_bf16_scales = weight.scales is not None and weight.scales.dtype == torch.bfloat16
    return weight.format is Format.FP8 and has_bf16_scales and power_of_two_groups(weight)[0] == 32


def _encode_scales(weight: QuantWeight, k_run: int) -> tuple[Tensor | None, Tensor]:
    """Encode the scales for the kernels, and give the factor alpha [E] that the epilogue applies.

    An FP4 scale becomes the byte that, shifted, is a bfloat16 large enough to undo the 2 ** -126 of
    an unpacked code. An expert's largest bfloat16 scale of int4 or MXFP8 is brought between 2 and
    4, so that unpacking can multiply it by up to 2 ** 126. Only powers of two move, so no value
    changes.
    """
    alpha = torch.ones(len(weight.codes), device=weight.codes.device)
    if weight.global_scale is not None:
        alpha = weight.global_scale.float()
    scales = weight.scales
    if scales is None:
        return None, alpha
    is_bf16_int4 = weight.format is Format.INT4 and scales.dtype == torch.bfloat16
    if (is_bf16_int4 or is_mxfp8(weight)) and scales.numel():
        shift = (2 - scales.flatten(1).abs().amax(1).float().frexp().exponent).clamp(max=120)
        factor = shift.float().exp2()
        return scales * factor.bfloat16()[:, None, None], alpha / factor
    if not weight.format.is_fp4 or not k_run:
        return scales, alpha
    if weight.format is Format.NVFP4:
        # Times 2 ** 118, every E4M3 is a normal bfloat16 0111 eeee emmm 0000.
        bits = (scales.to(torch.bfloat16).abs() * 2.0**118).view(torch.int16)
        return (bits >> 4).to(torch.uint8), alpha * 2.0**8
    excess = (scales.flatten(1).amax(1).int() - 128).clamp(min=0)
    exponents = scales.short() + (126 - excess).short()[:, None, None]
    return exponents.to(torch.uint8), alpha * excess.float().exp2()


def _bit_positions(format: Format) -> list[list[list[int]]]:
    """The position in a word of each bit of a code, indexed by [plane][half][bit]."""
    bits = format.bits
    low = [range(start, start + bits) for start in range(0, 16, bits)]
    planes: Sequence[Sequence[int]] = E2M1_BITS if format.is_fp4 else low
    return [[[(place + half) % 32 for place in plane] for half in (0, 16)] for plane in planes]


@functools.cache
def _spread_tables(format: Format, device: torch.device) -> Tensor:
    """Lookup tables, int32 [4, 256]: the bits that each of four source bytes sets in a word."""
    positions = torch.tensor(_bit_positions(format)).view(4, 1, 8)
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return (bits << positions).sum(-1).to(device, torch.int32)


def _pack_codes(codes: Tensor, format: Format, k_run: int) -> Tensor:
    per_byte = 8 // format.bits
    codes = pad_to(codes, 2, K_UNIT // per_byte)
    experts, rows, row_bytes = codes.shape
    units = row_bytes // 16
    # [strip, row half, g, unit, step, plane of the step and c in either order, byte of the pair]
    columns, plane, c = ((2, 4), 5, 6) if k_run == 2 else ((4, 2), 6, 5)
    source = codes.reshape(-1, 2, 8, units, per_byte, *columns, 2 // per_byte)
    source = source.permute(4, plane, 7, 0, 3, 2, c, 1)  # a word's four bytes first
    words = codes.new_zeros(source.shape[3:], dtype=torch.int32)
    tables = _spread_tables(format, codes.device)
    step = max(1, SLAB_BYTES // (STRIP * row_bytes))
    for start in range(0, len(words), step):
        slab = words[start : start + step].view(-1)
        four = source[:, :, :, start : start + step].reshape(4, -1)
        for table, byte in zip(tables, four, strict=True):
            slab |= table.index_select(0, byte.int())
    return words.view(experts, rows // STRIP, units, 8, 4, 2)


def _pack_bytes(values: Tensor) -> Tensor:
    values = pad_to(values, 2, 2).unflatten(2, (-1, 2)).unflatten(1, (-1, 2, 8))
    return values.permute(0, 1, 4, 3, 2, 5).contiguous()


def _pack_floats(values: Tensor) -> Tensor:
    return values.unflatten(1, (-1, 2, 8)).permute(0, 1, 4, 3, 2).contiguous()
