"""The readers of 4-bit and 8-bit integers: compressed-tensors, GPTQ and AWQ."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from nibble.engine.checkpoint.module_group import (
    Stack,
    count_units,
    row_group_size,
    scale_shapes,
    units_of,
)
from nibble.engine.checkpoint.recipe import Spec
from nibble.engine.checkpoint.safetensors import ALL, FLOATS
from nibble.kernels.weight import Format, QuantWeight, split_nibbles

_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of its eight outputs is


def integer_spec(stack: Stack) -> Spec:
    """Of the specs in the config, the one that the shapes fit.

    Shapes alone would do for a sound file, but would make a misshapen scale a new group size.
    """
    codes = stack.entry("qweight", "weight_packed", "weight")
    specs = stack.recipe.candidates(stack.modules[0].name, Format.INT4, Format.INT8)
    if not specs:
        raise codes.fault(f"is {codes.dtype}, but no quantization config declares integer weights")
    scales = stack.entry("scales" if "qweight" in stack.tensors else "weight_scale")

    def misfits(spec: Spec) -> int:
        words = stack.n * count_units(stack.k, 32 // spec.format.bits)
        groups = math.prod(scale_shapes(stack, spec)[0])
        wrong_bits = codes.dtype == "I32" and math.prod(codes.shape) != words
        return wrong_bits + (math.prod(scales.shape) != groups)

    spec = min(specs, key=misfits)
    return replace(spec, format=Format.INT8) if codes.dtype == "I8" else spec


def _groups(stack: Stack, spec: Spec, name: str, columns: slice) -> tuple[slice, Tensor | None]:
    """The groups that some columns use, and each column's group if they are scattered."""
    size = row_group_size(stack, spec)
    in_order = units_of(columns, size) if size < stack.k else ALL, None
    if name not in stack.tensors and not spec.act_order:
        return in_order
    stack.entry(name).expect(["I32", "I64"], (stack.k,))
    index = stack.read(name).int()
    unset = not spec.act_order and (index == -1).all()
    if unset or (index == torch.arange(stack.k, dtype=torch.int32) // size).all():
        return in_order
    count = count_units(stack.k, size)
    stack.checked(
        name,
        index,
        lambda i: bool(i.min() < 0 or i.max() >= count),
        f"a group outside 0..{count - 1}",
    )
    return ALL, index[:, columns]


def _bytes(words: Tensor) -> Tensor:
    """int32 [..., W] as uint8 [..., 4 W]. Fields in order are already in our layout."""
    shape = *words.shape[:-1], 4 * words.shape[-1]
    if not words.numel():
        return words.new_empty(shape, dtype=torch.uint8)
    return words.flatten().view(torch.uint8).view(shape)


def _fields(words: Tensor, bits: int) -> Tensor:
    return split_nibbles(_bytes(words)) if bits == 4 else _bytes(words)


def _within(rows: slice, unit: int) -> slice:
    """Where some rows are within the units that cover them."""
    return slice(rows.start % unit, rows.start % unit + rows.stop - rows.start)


def _integers(
    stack: Stack,
    spec: Spec,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    index: Tensor | None,
) -> QuantWeight:
    if zeros is not None and (zeros == 2 ** (spec.format.bits - 1)).all():
        zeros = None
    size = row_group_size(stack, spec)
    return QuantWeight(spec.format, codes, scales, size, zeros, group_index=index)


def read_compressed(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    n, k, bits = stack.n, stack.k, spec.format.bits
    per_word = 32 // bits
    if "weight_packed" in stack.tensors:
        stack.entry("weight_packed").expect(["I32"], (n, count_units(k, per_word)))
        codes = _bytes(stack.upload("weight_packed", rows, units_of(columns, per_word)))
        codes = codes[..., : (columns.stop - columns.start) * bits // 8]
    else:
        stack.entry("weight").expect(["I8"], (n, k))
        codes = stack.upload("weight", rows, columns).view(torch.uint8).bitwise_xor_(128)
    if spec.group_size == 0 and not spec.zero_points:
        scales = stack.scalars("weight_scale")[:, None, None].expand(-1, codes.shape[1], 1)
        return _integers(stack, spec, codes, scales, None, None)
    count = count_units(k, spec.group_size)
    stack.entry("weight_scale").expect(FLOATS, (n, count))
    groups, index = _groups(stack, spec, "weight_g_idx", columns)
    name, zeros = "weight_zero_point", None
    if spec.zero_points or name in stack.tensors:
        if stack.entry(name).dtype == "I8":
            stack.entry(name).expect(["I8"], (n, count))
            zeros = stack.read(name, rows, groups).view(torch.uint8) + 2 ** (bits - 1)
        else:
            stack.entry(name).expect(["I32"], (count_units(n, per_word), count))
            words = stack.read(name, units_of(rows, per_word), groups).mT
            zeros = _fields(words, bits)[..., _within(rows, per_word)].mT
    return _integers(stack, spec, codes, stack.scales("weight_scale", rows, groups), zeros, index)


def read_gptq(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    bits, count = spec.format.bits, count_units(stack.k, spec.group_size)
    per_word = 32 // bits
    stack.entry("qweight").expect(["I32"], (count_units(stack.k, per_word), stack.n))
    stack.entry("scales").expect(FLOATS, (count, stack.n))
    stack.entry("qzeros").expect(["I32"], (count, count_units(stack.n, per_word)))
    groups, index = _groups(stack, spec, "g_idx", columns)
    codes = _bytes(stack.upload("qweight", units_of(columns, per_word), rows).mT)
    codes = codes[..., : (columns.stop - columns.start) * bits // 8]
    words = stack.read("qzeros", groups, units_of(rows, per_word))
    if stack.recipe.zeros_minus_one:
        # To the whole word, as they were subtracted: a zero point of 0 borrowed from its neighbour.
        words += 0x11111111 if bits == 4 else 0x01010101
    zeros = _fields(words, bits)[..., _within(rows, per_word)].mT
    if not spec.zero_points and (zeros == zeros[:1, :1, :1]).all():
        # Symmetric, whichever constant was written: some v2 files are labelled v1.
        zeros.fill_(2 ** (bits - 1))
    return _integers(stack, spec, codes, stack.scales("scales", groups, rows).mT, zeros, index)


def read_awq(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    count = count_units(stack.k, spec.group_size)
    stack.entry("qweight").expect(["I32"], (stack.k, stack.n // 8))
    stack.entry("scales").expect(FLOATS, (count, stack.n))
    stack.entry("qzeros").expect(["I32"], (count, stack.n // 8))
    groups, _ = _groups(stack, spec, "", columns)
    outputs = torch.arange(rows.start, rows.stop) - rows.start // 8 * 8
    field_of_row = outputs // 8 * 8 + torch.tensor(_AWQ_FIELDS)[outputs % 8]
    zeros = _fields(stack.read("qzeros", groups, units_of(rows, 8)), 4).mT[:, field_of_row]
    words = stack.upload("qweight", columns, units_of(rows, 8))
    shape = len(words), len(outputs), words.shape[1] // 2
    codes = torch.empty(shape, dtype=torch.uint8, device=stack.device)
    field_of_row = field_of_row.to(stack.device)
    for matrix, packed in zip(codes, words, strict=True):
        fields = _fields(packed, 4)  # an expert at a time, as this doubles the size
        matrix.copy_((fields[0::2] | fields[1::2] << 4).T[field_of_row])
    return _integers(stack, spec, codes, stack.scales("scales", groups, rows).mT, zeros, None)
