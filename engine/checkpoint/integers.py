"""The readers of 4-bit and 8-bit integers: compressed-tensors, GPTQ, AWQ, Quark and W4AFP8."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from nibble.engine.checkpoint.header import DTYPES, FLOATS
from nibble.engine.checkpoint.module_group import (
    ModuleGroup,
    block_range,
    num_blocks,
    row_group_size,
    scale_shapes,
)
from nibble.engine.checkpoint.quant_config import PER_CHANNEL, QuantScheme
from nibble.engine.checkpoint.safetensors import ALL, Module
from nibble.kernels.weight import Format, QuantWeight, join_nibbles, split_nibbles

_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of a word's 8 outputs


def integer_scheme(source: ModuleGroup) -> QuantScheme:
    """The declared integer scheme that best fits the tensors' shapes.

    The shapes alone would do for an intact file, but a scale of the wrong shape would then pass for
    another group size.
    """
    codes = source.entry("qweight", "weight_packed", "weight")
    schemes = source.quant_config.candidates(source.modules[0].name, Format.INT4, Format.INT8)
    if not schemes:
        raise codes.error(f"is {codes.dtype}, but no quantization config declares integer weights")
    is_w4afp8 = source.quant_config.method == "w4afp8"
    name = "scales" if "qweight" in source.tensors else "weight_scale"
    scales = source.entry("weight_scale_inv" if is_w4afp8 else name)

    def num_mismatches(scheme: QuantScheme) -> int:
        words = source.n * num_blocks(source.k, 32 // scheme.format.bits)
        groups = math.prod(scale_shapes(source, scheme)[0])
        wrong_bits = codes.dtype == "I32" and math.prod(codes.shape) != words
        return wrong_bits + (math.prod(scales.shape) != groups)

    scheme = min(schemes, key=num_mismatches)
    return (
        replace(scheme, format=Format.INT8) if codes.dtype == "I8" and not scheme.signed else scheme
    )


def integer_scale_dtype(module: Module) -> torch.dtype | None:
    """The dtype of the scales that a reader will give for a module, or None if it has none."""
    if "weight_scale_2" in module.tensors:  # `read_quark` multiplies the two.
        return torch.float32
    names = "scales", "weight_scale", "weight_scale_inv"
    return next((DTYPES.get(module.tensors[n].dtype) for n in names if n in module.tensors), None)


def _groups(
    source: ModuleGroup, scheme: QuantScheme, name: str, columns: slice
) -> tuple[slice, Tensor | None]:
    """The quantization groups that some columns use and, with act-order, each column's group."""
    size = row_group_size(source, scheme)
    in_order = block_range(columns, size) if size < source.k else ALL, None
    if name not in source.tensors and not scheme.act_order:
        return in_order
    source.entry(name).expect(["I32", "I64"], (source.k,))
    index = source.read(name).int()
    unset = not scheme.act_order and (index == -1).all()
    if unset or (index == torch.arange(source.k, dtype=torch.int32) // size).all():
        return in_order
    count = num_blocks(source.k, size)
    source.checked(
        name,
        index,
        lambda i: bool(i.min() < 0 or i.max() >= count),
        f"a group outside 0..{count - 1}",
    )
    return ALL, index[:, columns]


def _bytes(words: Tensor) -> Tensor:
    """View int32 [..., W] as uint8 [..., 4 W]. Values packed in order need no repacking."""
    shape = *words.shape[:-1], 4 * words.shape[-1]
    if not words.numel():
        return words.new_empty(shape, dtype=torch.uint8)
    return words.flatten().view(torch.uint8).view(shape)


def _unpack(words: Tensor, bits: int) -> Tensor:
    return split_nibbles(_bytes(words)) if bits == 4 else _bytes(words)


def _within(rows: slice, unit: int) -> slice:
    """The position of some rows within the packed words that cover them."""
    return slice(rows.start % unit, rows.start % unit + rows.stop - rows.start)


def _integers(
    source: ModuleGroup,
    scheme: QuantScheme,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    index: Tensor | None,
) -> QuantWeight:
    if zeros is not None and (zeros == 2 ** (scheme.format.bits - 1)).all():
        zeros = None
    size = row_group_size(source, scheme)
    return QuantWeight(scheme.format, codes, scales, size, zeros, group_index=index)


def read_compressed(
    source: ModuleGroup, scheme: QuantScheme, rows: slice, columns: slice
) -> QuantWeight:
    n, k, bits = source.n, source.k, scheme.format.bits
    per_word = 32 // bits
    if "weight_packed" in source.tensors:
        source.entry("weight_packed").expect(["I32"], (n, num_blocks(k, per_word)))
        codes = _bytes(source.read_to_device("weight_packed", rows, block_range(columns, per_word)))
        codes = codes[..., : (columns.stop - columns.start) * bits // 8]
    else:
        source.entry("weight").expect(["I8"], (n, k))
        codes = source.read_to_device("weight", rows, columns).view(torch.uint8).bitwise_xor_(128)
    if scheme.group_size == 0 and not scheme.zero_points:
        scales = source.scalars("weight_scale")[:, None, None].expand(-1, codes.shape[1], 1)
        return _integers(source, scheme, codes, scales, None, None)
    count = num_blocks(k, scheme.group_size)
    source.entry("weight_scale").expect(FLOATS, (n, count))
    groups, index = _groups(source, scheme, "weight_g_idx", columns)
    name, zeros = "weight_zero_point", None
    if scheme.zero_points or name in source.tensors:
        if source.entry(name).dtype == "I8":
            source.entry(name).expect(["I8"], (n, count))
            zeros = source.read(name, rows, groups).view(torch.uint8) + 2 ** (bits - 1)
        else:
            source.entry(name).expect(["I32"], (num_blocks(n, per_word), count))
            words = source.read(name, block_range(rows, per_word), groups).mT
            zeros = _unpack(words, bits)[..., _within(rows, per_word)].mT
    return _integers(
        source, scheme, codes, source.scales("weight_scale", rows, groups), zeros, index
    )


def read_gptq(source: ModuleGroup, scheme: QuantScheme, rows: slice, columns: slice) -> QuantWeight:
    bits, count = scheme.format.bits, num_blocks(source.k, scheme.group_size)
    per_word = 32 // bits
    source.entry("qweight").expect(["I32"], (num_blocks(source.k, per_word), source.n))
    source.entry("scales").expect(FLOATS, (count, source.n))
    source.entry("qzeros").expect(["I32"], (count, num_blocks(source.n, per_word)))
    groups, index = _groups(source, scheme, "g_idx", columns)
    codes = _bytes(source.read_to_device("qweight", block_range(columns, per_word), rows).mT)
    codes = codes[..., : (columns.stop - columns.start) * bits // 8]
    words = source.read("qzeros", groups, block_range(rows, per_word))
    if source.quant_config.zeros_minus_one:
        # Add to the whole word: GPTQ subtracted from it, so a 0 borrowed from its neighbour.
        words += 0x11111111 if bits == 4 else 0x01010101
    zeros = _unpack(words, bits)[..., _within(rows, per_word)].mT
    if not scheme.zero_points and (zeros == zeros[:1, :1, :1]).all():
        # Any constant zero point means symmetric, since some v2 files are labelled v1.
        zeros.fill_(2 ** (bits - 1))
    return _integers(source, scheme, codes, source.scales("scales", groups, rows).mT, zeros, index)


def read_awq(source: ModuleGroup, scheme: QuantScheme, rows: slice, columns: slice) -> QuantWeight:
    return _packed_by_output(source, scheme, rows, columns, ("qweight", "scales", "qzeros"))


def read_quark(
    source: ModuleGroup, scheme: QuantScheme, rows: slice, columns: slice
) -> QuantWeight:
    """Read Quark's int4. With groups it is laid out as AWQ's; per channel it is not transposed."""
    if scheme.group_size != PER_CHANNEL:
        names = "weight", "weight_scale", "weight_zero_point"
        return _packed_by_output(source, scheme, rows, columns, names)
    source.entry("weight").expect(["I32"], (source.n, num_blocks(source.k, 8)))
    words = source.read_to_device("weight", rows, block_range(columns, 8))
    fields = _field_indices(source, columns).to(source.device)
    codes = words.new_empty(*words.shape[:2], len(fields) // 2, dtype=torch.uint8)
    for matrix, packed in zip(codes, words, strict=True):
        matrix.copy_(join_nibbles(_unsigned(scheme, packed)[:, fields]))
    # If FP8 was quantized again, the first stage has the tensor's scale, and the second the rows'.
    name = source.key("weight_scale_2", "weight_scale")
    source.entry(name).expect(FLOATS, (source.n,))
    scales, zeros = source.scales(name, rows)[..., None], None
    if name == "weight_scale_2":
        scales = scales.float() * source.scalars("weight_scale")[:, None, None]
    if scheme.zero_points:
        source.entry("weight_zero_point").expect(["I32"], (num_blocks(source.n, 8),))
        words = source.read("weight_zero_point", block_range(rows, 8))
        zeros = _unsigned(scheme, words)[:, _field_indices(source, rows), None]
    return _integers(source, scheme, codes, scales, zeros, None)


def read_w4afp8(
    source: ModuleGroup, scheme: QuantScheme, rows: slice, columns: slice
) -> QuantWeight:
    """Read signed int4 that is packed in order, two to an int8."""
    source.entry("weight").expect(["I8"], (source.n, source.k // 2))
    source.entry("weight_scale_inv").expect(FLOATS, *scale_shapes(source, scheme)[:1])
    codes = source.read_to_device("weight", rows, block_range(columns, 2)).view(torch.uint8)
    scales = source.scales("weight_scale_inv", rows, block_range(columns, scheme.group_size))
    return _integers(source, scheme, codes.bitwise_xor_(0x88), scales, None, None)


def _packed_by_output(
    source: ModuleGroup,
    scheme: QuantScheme,
    rows: slice,
    columns: slice,
    names: tuple[str, str, str],
) -> QuantWeight:
    """Read int4 that is stored as [K, N / 8]. The `names` are of codes, scales and zero points."""
    codes_name, scales_name, zeros_name = names
    count, width = num_blocks(source.k, scheme.group_size), num_blocks(source.n, 8)
    source.entry(codes_name).expect(["I32"], (source.k, width))
    source.entry(scales_name).expect(FLOATS, (count, source.n))
    groups, _ = _groups(source, scheme, "", columns)
    field_of_row, zeros = _field_indices(source, rows), None
    if scheme.zero_points or not scheme.signed:
        source.entry(zeros_name).expect(["I32"], (count, width))
        words = source.read(zeros_name, groups, block_range(rows, 8))
        zeros = _unsigned(scheme, words).mT[:, field_of_row]
    words = source.read_to_device(codes_name, columns, block_range(rows, 8))
    shape = len(words), len(field_of_row), words.shape[1] // 2
    codes = torch.empty(shape, dtype=torch.uint8, device=source.device)
    field_of_row = field_of_row.to(source.device)
    for matrix, packed in zip(codes, words, strict=True):
        fields = _unsigned(scheme, packed)  # an expert at a time, as this doubles the size
        matrix.copy_((fields[0::2] | fields[1::2] << 4).T[field_of_row])
    scales = source.scales(scales_name, groups, rows).mT
    return _integers(source, scheme, codes, scales, zeros, None)


def _unsigned(scheme: QuantScheme, words: Tensor) -> Tensor:
    """Unpack int4 fields. Signed ones get 8 added, which in two's complement flips the top bit."""
    fields = _unpack(words, 4)
    return fields.bitwise_xor_(8) if scheme.signed else fields


def _field_indices(source: ModuleGroup, span: slice) -> Tensor:
    """Where each int4 value of a span lies among the fields of the words that cover the span."""
    values = torch.arange(span.start, span.stop) - span.start // 8 * 8
    if not source.quant_config.awq_order:
        return values
    return values // 8 * 8 + torch.tensor(_AWQ_FIELDS)[values % 8]
