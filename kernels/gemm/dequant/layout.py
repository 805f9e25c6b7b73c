"""How weights lie in GPU memory: in the order in which a tensor core's threads need them.

A strip is 16 rows over all of K, and is contiguous. Of a strip, thread (g, c) of a warp feeds
rows g and g + 8 and, of every 16 columns, four: on Hopper two runs of two, from 2c and 2c + 8, and
elsewhere one run from 4c. So one 32-bit word holds a few column pairs (planes) of one row, each
pair split over the word's halves, and a shift and a mask turn a plane into two 16-bit floats:

    codes   int32 [E, strips, K / (8 planes), g, c, row half]    4 planes at 4 bits, 2 at 8 bits
    bytes   uint8 [E, strips, groups / 2, g, row half, group % 2]   FP4 scales, and zero points
    floats        [E, strips, groups, g, row half]                  other scales

Rows are padded to 16 and K to 32. In a gated weight, row g of a strip is gate and row g + 8 is up,
so that one thread ends up with both. Plain weights stay row-major.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.runtime.launch import nvidia_arch
from nibble.kernels.weight import Format, QuantWeight, join_nibbles

STRIP = 16
K_UNIT = 32
ONE_GROUP = 1 << 30  # the group size of a weight with one scale a row
SLAB_BYTES = 32 << 20  # codes repacked at a time, which bounds the temporary memory

# For each plane, where an E2M1 code's bits (m, e0, e1, sign) lie in the low half of a word; the
# pair's other code lies 16 bits further round. decode.py moves them to bits 6, 7, 8 and 15, where
# they are a bfloat16 of 2 ** -126 times the value.
E2M1_BITS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (3, 4, 0, 1))


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    format: str
    n: int  # outputs; half of the rows if gated
    k: int
    gated: bool
    strips: int
    run: int  # neighbouring columns that one thread holds
    group_size: int  # a power of two, unless scattered; 0 without scales
    num_groups: int
    scale_type: str
    outer_period: int  # row r has outer[e, r % outer_period]
    zeros: bool
    scattered: bool
    biased: bool


@dataclass(frozen=True)
class Packed:
    form: Form
    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    group_index: Tensor | None  # int32 [E, K]
    outer: Tensor  # float32 [E, outer_period]: the global scale, and what decoding left out
    bias: Tensor | None  # float32 [E, strips * 16]

    @functools.cached_property
    def pointers(self) -> tuple[Tensor, ...]:
        """The kernels' argument. `outer` stands in for absent tensors, which are never read."""
        return tuple(self.outer if tensor is None else tensor for tensor in self._tensors())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors() if tensor is not None)

    def to(self, device: str) -> "Packed":
        moved: list[Any] = [
            None if tensor is None else tensor.to(device) for tensor in self._tensors()
        ]
        return Packed(self.form, *moved)

    def _tensors(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.scales, self.zeros, self.group_index, self.outer, self.bias


def can_join(a: QuantWeight, b: QuantWeight) -> bool:
    """Whether one launch can multiply by both."""
    a, b = (replace(w, global_scale=None, input_scale=None, activation_bits=16) for w in (a, b))
    if a.kind != b.kind:
        return False
    return a.group_index is None or b.group_index is None or a.group_index.equal(b.group_index)


def pack(
    parts: Sequence[QuantWeight],
    biases: Sequence[Tensor | None],
    dtype: torch.dtype,
    gated: bool = False,
) -> Packed:
    """Joinable weights one below the other or, if `gated`, gate and up interleaved."""
    if parts[0].codes.dim() == 2:
        parts = [part.map(lambda tensor: tensor[None]) for part in parts]
        biases = [None if bias is None else bias[None] for bias in biases]
    first = parts[0]
    run = 2 if nvidia_arch(first.codes.device) == 90 else 4
    join = functools.partial(join_rows, gated=gated)
    encoded = [_encode_scales(part) for part in parts]
    outers = [outer[:, None] for _, outer in encoded]
    if len(parts) == 1:
        outer = outers[0]
    else:
        heights = [STRIP // 2 if gated else part.n for part in parts]
        outer = join([o.expand(-1, height) for o, height in zip(outers, heights, strict=True)])

    group_size, repeats = power_of_two_groups(first)
    scales = zeros = bias = None
    num_groups = 0
    if first.scales is not None:
        scales = join([s for s, _ in encoded if s is not None]).repeat_interleave(repeats, dim=2)
        num_groups = scales.shape[2]
        scales = _pack_bytes(scales) if first.format.is_fp4 else _pack_floats(scales)
    if first.zeros is not None:
        zeros = join([part.zeros for part in parts if part.zeros is not None])
        # A tile may lie within one long group, and must still find it first in a word.
        twice = group_size >= 64 and first.group_index is None
        zeros = _pack_bytes(zeros.repeat_interleave(repeats * (1 + twice), dim=2))
    if any(b is not None for b in biases):
        blank = (outer.new_zeros(len(outer), part.n) for part in parts)
        bias = join([z if b is None else b.float() for z, b in zip(blank, biases, strict=True)])

    if first.format is Format.PLAIN:
        codes = join([part.codes.to(dtype) for part in parts]).contiguous()
        strips = codes.shape[1] // STRIP
    else:
        codes = _pack_codes(join([unsigned_codes(part) for part in parts]), first.format, run)
        strips = codes.shape[1]
    form = Form(
        format=first.format.value,
        n=first.n if gated else sum(part.n for part in parts),
        k=first.k,
        gated=gated,
        strips=strips,
        run=run,
        group_size=group_size,
        num_groups=num_groups,
        scale_type="" if scales is None else str(scales.dtype).removeprefix("torch."),
        outer_period=outer.shape[1],
        zeros=zeros is not None,
        scattered=first.group_index is not None,
        biased=bias is not None,
    )
    group_index = None if first.group_index is None else first.group_index.int().contiguous()
    bias = None if bias is None else bias.contiguous()
    return Packed(form, codes, scales, zeros, group_index, outer.contiguous(), bias)


def unpack_codes(weight: Packed) -> Tensor:
    """The inverse of the codes' repacking: uint8 [E, padded rows, bytes of the padded K]."""
    words, format = weight.codes, Format(weight.form.format)
    places = torch.tensor(_bit_places(format), device=words.device)  # [plane, half, bit]
    bits = (words[..., None, None, None] >> places) & 1
    codes = (bits << torch.arange(format.bits, device=words.device)).sum(-1).to(torch.uint8)
    # [E, strip, unit, g, c, row half, step, plane of the step, half]
    codes = codes.unflatten(6, (-1, 2))
    columns = (7, 4) if weight.form.run == 2 else (4, 7)
    codes = codes.permute(0, 1, 5, 3, 2, 6, *columns, 8).flatten(4).flatten(1, 3)
    return join_nibbles(codes) if format.bits == 4 else codes


def join_rows(tensors: Sequence[Tensor], gated: bool) -> Tensor:
    """[E, rows, ...] of each part to [E, strips * 16, ...]."""
    if gated:
        halves = [
            pad_to(tensor, 1, STRIP // 2).unflatten(1, (-1, STRIP // 2)) for tensor in tensors
        ]
        return torch.stack(halves, dim=2).flatten(1, 3)
    return pad_to(tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim=1), 1, STRIP)


def pad_to(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -tensor.shape[dim] % multiple
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, missing)) if missing else tensor


def power_of_two_groups(weight: QuantWeight) -> tuple[int, int]:
    """The group size that the kernels see, and how often each scale is repeated for it."""
    if weight.scales is None or weight.group_index is not None:
        return weight.group_size, 1
    if weight.scales.shape[-1] == 1 and not weight.format.is_fp4:
        return ONE_GROUP, 1
    size = weight.group_size & -weight.group_size
    return size, weight.group_size // size


def _encode_scales(weight: QuantWeight) -> tuple[Tensor | None, Tensor]:
    """The scales as stored, and the factor [E] that is left for the end of the sum.

    An FP4 scale becomes the byte that, shifted, is a bfloat16 large enough to undo the 2 ** -126 of
    a decoded code. An expert's largest bfloat16 scale of int4 codes is brought between 2 and 4, for
    `fused` of cuda/decode.cu. Only powers of two move, so no value changes.
    """
    outer = torch.ones(len(weight.codes), device=weight.codes.device)
    if weight.global_scale is not None:
        outer = weight.global_scale.float()
    scales = weight.scales
    if scales is None:
        return None, outer
    if weight.format is Format.INT4 and scales.dtype == torch.bfloat16 and scales.numel():
        shift = (2 - scales.flatten(1).abs().amax(1).float().frexp().exponent).clamp(max=120)
        factor = shift.float().exp2()
        return scales * factor.bfloat16()[:, None, None], outer / factor
    if not weight.format.is_fp4:
        return scales, outer
    if weight.format is Format.NVFP4:
        # Times 2 ** 118, every E4M3 is a normal bfloat16 0111 eeee emmm 0000.
        bits = (scales.to(torch.bfloat16).abs() * 2.0**118).view(torch.int16)
        return (bits >> 4).to(torch.uint8), outer * 2.0**8
    excess = (scales.flatten(1).amax(1).int() - 128).clamp(min=0)
    exponents = scales.short() + (126 - excess).short()[:, None, None]
    return exponents.to(torch.uint8), outer * excess.float().exp2()


def unsigned_codes(weight: QuantWeight) -> Tensor:
    """Stored NVFP4 scales are positive, so a zero or a sign moves into the block's codes."""
    codes = weight.codes.view(torch.uint8)
    if weight.format is not Format.NVFP4 or weight.scales is None:
        return codes
    scales = weight.scales.view(torch.uint8)[..., None]
    blocks = codes.unflatten(-1, (-1, 8)) ^ ((scales >> 7) * 0x88)
    return blocks.mul_((scales & 127) != 0).flatten(-2)


def _bit_places(format: Format) -> list[list[list[int]]]:
    """[plane][half][bit of the code]: its place in the word."""
    bits = format.bits
    low = [range(start, start + bits) for start in range(0, 16, bits)]
    planes: Sequence[Sequence[int]] = E2M1_BITS if format.is_fp4 else low
    return [[[(place + half) % 32 for place in plane] for half in (0, 16)] for plane in planes]


@functools.cache
def _spread_tables(format: Format, device: torch.device) -> Tensor:
    """int32 [4, 256]: what each of the four bytes that make a word gives to it."""
    places = torch.tensor(_bit_places(format)).view(4, 1, 8)
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return (bits << places).sum(-1).to(device, torch.int32)


def _pack_codes(codes: Tensor, format: Format, run: int) -> Tensor:
    per_byte = 8 // format.bits
    codes = pad_to(codes, 2, K_UNIT // per_byte)
    experts, rows, row_bytes = codes.shape
    units = row_bytes // 16
    # [strip, row half, g, unit, step, plane of the step and c in either order, byte of the pair]
    columns, plane, c = ((2, 4), 5, 6) if run == 2 else ((4, 2), 6, 5)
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
