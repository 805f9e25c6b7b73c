"""One reader for each way of storing a matrix. The tensors' names and dtypes choose among them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibble.engine.checkpoint.recipe import MXFP4, NVFP4, WHOLE_ROW, Recipe, Spec
from nibble.engine.checkpoint.store import ALL, FLOATS, Entry, Module, read
from nibble.engine.errors import CheckpointError
from nibble.kernels.weight import Format, QuantWeight, split_nibbles

INPUT_SCALES = ("input_scale", "input_global_scale")
# Tensors that change what a weight means in ways that no reader here applies.
_UNKNOWN_SCHEMES = ("pre_quant_scale", "svdquant_lora_a", "bitmask", "meta", "SCB", "weight_bias")
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of its eight outputs is
_SCALAR = ((), (1,), (1, 1))


@dataclass(frozen=True)
class Stack:
    """Matrices [n, k] whose tensors agree in dtype and shape. Checks look at the first alone."""

    modules: Sequence[Module]
    n: int
    k: int
    recipe: Recipe
    device: torch.device

    @property
    def tensors(self) -> dict[str, Entry]:
        return self.modules[0].tensors

    def entry(self, *names: str) -> Entry:
        """The tensor that has one of these names."""
        return self.tensors[self.key(*names)]

    def key(self, *names: str) -> str:
        if found := [name for name in names if name in self.tensors]:
            return found[0]
        path = next(iter(self.tensors.values())).path
        raise CheckpointError(f"{self.modules[0].name}.{names[0]} is missing from {path}")

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        return read([module.tensors[name] for module in self.modules], rows, columns)

    def checked(
        self, name: str, values: Tensor, faulty: Callable[[Tensor], bool], what: str
    ) -> Tensor:
        """One test of the whole stack; the culprit is looked for only if that fails."""
        if values.numel() and faulty(values):
            culprit = next(m for m, part in zip(self.modules, values, strict=True) if faulty(part))
            raise culprit.tensors[name].fault(f"holds {what}; the checkpoint is damaged")
        return values

    def scales(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        return self.checked(name, self.read(name, rows, columns), not_finite, "a NaN or infinity")

    def scalars(self, name: str) -> Tensor:
        self.entry(name).expect(FLOATS, *_SCALAR)
        return self.scales(name).float().flatten()


def not_finite(values: Tensor) -> bool:
    return not all(bound.isfinite() for bound in values.aminmax())


def format_family(module: Module) -> Format:
    """By names and dtypes alone, so every packed integer counts as INT4."""
    tensors = module.tensors
    codes = tensors.get("weight_packed") or tensors.get("qweight") or tensors.get("weight")
    if "blocks" in tensors or codes is None:
        return Format.MXFP4 if "blocks" in tensors else Format.PLAIN
    if codes.dtype != "U8":
        packed = {"I32": Format.INT4, "I8": Format.INT8, "F8_E4M3": Format.FP8}
        return packed.get(codes.dtype, Format.PLAIN)
    scales = tensors.get("weight_scale")
    has_global = "weight_scale_2" in tensors or "weight_global_scale" in tensors
    return Format.NVFP4 if has_global or (scales and scales.dtype == "F8_E4M3") else Format.MXFP4


def read_stack(stack: Stack, rows: slice, columns: slice) -> QuantWeight:
    """[E, rows, columns] on the stack's device. Plain weights keep their stored dtype."""
    for name in _UNKNOWN_SCHEMES:
        if name in stack.tensors:
            raise stack.tensors[name].fault("belongs to a quantization scheme that Nibble lacks")
    reader, spec = _identify(stack)
    wide = window(columns, spec.group_size, stack.k)
    weight = reader(stack, spec, rows, wide)
    if spec.static_input:
        weight = replace(weight, input_scale=_input_scales(stack))
    if weight.input_scale is not None or not spec.static_input:
        weight = replace(weight, activation_bits=spec.activation_bits)
    weight = weight.to(stack.device).columns(columns.start - wide.start, columns.stop - wide.start)
    return weight.map(Tensor.contiguous)


def window(columns: slice, group_size: int, k: int) -> slice:
    """The whole words and groups around some columns."""
    unit = math.lcm(8, group_size) if 0 < group_size < k else 8
    return slice(columns.start // unit * unit, min(k, -(-columns.stop // unit) * unit))


Reader = Callable[[Stack, Spec, slice, slice], QuantWeight]


def _identify(stack: Stack) -> tuple[Reader, Spec]:
    tensors, name = stack.tensors, stack.modules[0].name
    if "weight" not in tensors and not {"qweight", "weight_packed", "blocks"} & tensors.keys():
        usual = {"gptq": "qweight", "awq": "qweight", "compressed-tensors": "weight_packed"}
        stack.key(usual.get(stack.recipe.method, "weight"))
    if "qweight" in tensors:
        return (_awq if stack.recipe.method == "awq" else _gptq), _integer_spec(stack)
    family = format_family(stack.modules[0])
    if family.is_fp4:
        spec = [*stack.recipe.candidates(name, family), NVFP4 if family is NVFP4.format else MXFP4]
        return (_nvfp4 if family is Format.NVFP4 else _mxfp4), spec[0]
    if family is Format.FP8:
        return _fp8, _fp8_spec(stack)
    if "weight_packed" in tensors or family is Format.INT8:
        return _compressed_integers, _integer_spec(stack)
    return _plain, Spec(Format.PLAIN)


def _count(size: int, unit: int) -> int:
    """How many units cover `size`."""
    return -(-size // unit) if unit > 0 else 1


def _per(span: slice, unit: int) -> slice:
    """The units that cover a span."""
    return slice(span.start // unit, _count(span.stop, unit)) if unit > 0 else ALL


def _plain(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    check_plain(stack, (stack.n, stack.k))
    return QuantWeight(Format.PLAIN, stack.read("weight", rows, columns))


def check_plain(stack: Stack, shape: tuple[int, int]) -> None:
    weight = stack.entry("weight")
    weight.expect(FLOATS, shape)
    for name in ("weight_scale", "weight_scale_inv"):
        if name in stack.tensors:
            raise weight.fault(f"has a {name}, yet its dtype {weight.dtype} is not a quantized one")


def _fp4_codes(stack: Stack, spec: Spec, rows: slice, columns: slice) -> Tensor:
    name, n, k = stack.key("weight_packed", "blocks", "weight"), stack.n, stack.k
    if k % spec.group_size:
        raise stack.entry(name).fault(
            f"is {spec.format}, but its {k} inputs are not a multiple of {spec.group_size}"
        )
    if name == "blocks":
        stack.entry(name).expect(["U8"], (n, k // 32, 16))
        return stack.read(name, rows, _per(columns, 32)).flatten(-2)
    stack.entry(name).expect(["U8"], (n, k // 2))
    return stack.read(name, rows, _per(columns, 2))


def _nvfp4(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    codes = _fp4_codes(stack, spec, rows, columns)
    stack.entry("weight_scale").expect(["F8_E4M3"], (stack.n, stack.k // 16))
    scales = stack.read("weight_scale", rows, _per(columns, 16))
    stack.checked(
        "weight_scale",
        scales.view(torch.uint8),
        lambda bits: bool(bits.max() >= 0x7F),
        "a NaN or a negative scale",
    )
    if "weight_packed" in stack.tensors:
        name = "weight_global_scale"
        global_scale = stack.checked(name, 1 / stack.scalars(name), not_finite, "a zero")
    else:
        global_scale = stack.scalars("weight_scale_2")
    return QuantWeight(Format.NVFP4, codes, scales, 16, global_scale=global_scale)


def _mxfp4(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    name = "scales" if "blocks" in stack.tensors else "weight_scale"
    stack.entry(name).expect(["U8", "F8_E8M0"], (stack.n, stack.k // 32))
    codes = _fp4_codes(stack, spec, rows, columns)
    return QuantWeight(Format.MXFP4, codes, _exponents(stack, name, rows, _per(columns, 32)), 32)


def _exponents(stack: Stack, name: str, rows: slice, columns: slice) -> Tensor:
    scales = stack.read(name, rows, columns).view(torch.uint8)
    return stack.checked(name, scales, lambda bits: bool(bits.max() == 255), "a NaN (byte 255)")


def _fp8_spec(stack: Stack) -> Spec:
    shape = stack.entry(*_fp8_scale_names(stack)).shape
    specs = stack.recipe.candidates(stack.modules[0].name, Format.FP8)
    if not specs:  # layers that a second quantization left as it found them
        specs = [Spec(Format.FP8, 128, 128), Spec(Format.FP8, WHOLE_ROW), Spec(Format.FP8)]
    return next((spec for spec in specs if shape in _scale_shapes(stack, spec)), specs[0])


def _fp8_scale_names(stack: Stack) -> tuple[str, ...]:
    names = ("weight_scale", "weight_scale_inv")  # despite its name, the second multiplies too
    return names[::-1] if stack.recipe.method == "fp8" else names


def _scale_shapes(stack: Stack, spec: Spec) -> tuple[tuple[int, ...], ...]:
    if spec.group_size == 0:
        return _SCALAR
    shape = _count(stack.n, spec.block_rows), _count(stack.k, spec.group_size)
    return (shape, shape[:1]) if spec.group_size == WHOLE_ROW else (shape,)


def _fp8(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    stack.entry("weight").expect(["F8_E4M3"], (stack.n, stack.k))
    codes, name = stack.read("weight", rows, columns), stack.key(*_fp8_scale_names(stack))
    if spec.group_size == 0:
        return QuantWeight(Format.FP8, codes, global_scale=stack.scalars(name))
    stack.entry(name).expect([*FLOATS, "F8_E8M0", "U8"], *_scale_shapes(stack, spec))
    blocks, groups = _per(rows, spec.block_rows), _per(columns, spec.group_size)
    if stack.entry(name).dtype in FLOATS:
        scales = stack.scales(name, blocks, groups)
    else:
        scales = (_exponents(stack, name, blocks, groups).float() - 127).exp2()
    block_of_row = torch.arange(rows.start, rows.stop) // spec.block_rows - blocks.start
    scales = torch.atleast_3d(scales)[:, block_of_row]
    return QuantWeight(Format.FP8, codes, scales, _group_size(stack, spec))


def _group_size(stack: Stack, spec: Spec) -> int:
    return spec.group_size if spec.group_size > 0 else stack.k


def _integer_spec(stack: Stack) -> Spec:
    """Of the specs in the config, the one that the shapes fit.

    Shapes alone would do for a sound file, but would make a misshapen scale a new group size.
    """
    codes = stack.entry("qweight", "weight_packed", "weight")
    specs = stack.recipe.candidates(stack.modules[0].name, Format.INT4, Format.INT8)
    if not specs:
        raise codes.fault(f"is {codes.dtype}, but no quantization config declares integer weights")
    scales = stack.entry("scales" if "qweight" in stack.tensors else "weight_scale")

    def misfits(spec: Spec) -> int:
        words = stack.n * _count(stack.k, 32 // spec.format.bits)
        groups = math.prod(_scale_shapes(stack, spec)[0])
        wrong_bits = codes.dtype == "I32" and math.prod(codes.shape) != words
        return wrong_bits + (math.prod(scales.shape) != groups)

    spec = min(specs, key=misfits)
    return replace(spec, format=Format.INT8) if codes.dtype == "I8" else spec


def _groups(stack: Stack, spec: Spec, name: str, columns: slice) -> tuple[slice, Tensor | None]:
    """The groups that some columns use, and each column's group if they are scattered."""
    size = _group_size(stack, spec)
    in_order = _per(columns, size) if size < stack.k else ALL, None
    if name not in stack.tensors and not spec.act_order:
        return in_order
    stack.entry(name).expect(["I32", "I64"], (stack.k,))
    index = stack.read(name).int()
    unset = not spec.act_order and (index == -1).all()
    if unset or (index == torch.arange(stack.k, dtype=torch.int32) // size).all():
        return in_order
    count = _count(stack.k, size)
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
    size = _group_size(stack, spec)
    return QuantWeight(spec.format, codes, scales, size, zeros, group_index=index)


def _compressed_integers(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    n, k, bits = stack.n, stack.k, spec.format.bits
    per_word = 32 // bits
    if "weight_packed" in stack.tensors:
        stack.entry("weight_packed").expect(["I32"], (n, _count(k, per_word)))
        codes = _bytes(stack.read("weight_packed", rows, _per(columns, per_word)))
        codes = codes[..., : (columns.stop - columns.start) * bits // 8]
    else:
        stack.entry("weight").expect(["I8"], (n, k))
        codes = stack.read("weight", rows, columns).view(torch.uint8).bitwise_xor_(128)
    if spec.group_size == 0 and not spec.zero_points:
        scales = stack.scalars("weight_scale")[:, None, None].expand(-1, codes.shape[1], 1)
        return _integers(stack, spec, codes, scales, None, None)
    count = _count(k, spec.group_size)
    stack.entry("weight_scale").expect(FLOATS, (n, count))
    groups, index = _groups(stack, spec, "weight_g_idx", columns)
    name, zeros = "weight_zero_point", None
    if spec.zero_points or name in stack.tensors:
        if stack.entry(name).dtype == "I8":
            stack.entry(name).expect(["I8"], (n, count))
            zeros = stack.read(name, rows, groups).view(torch.uint8) + 2 ** (bits - 1)
        else:
            stack.entry(name).expect(["I32"], (_count(n, per_word), count))
            words = stack.read(name, _per(rows, per_word), groups).mT
            zeros = _fields(words, bits)[..., _within(rows, per_word)].mT
    return _integers(stack, spec, codes, stack.scales("weight_scale", rows, groups), zeros, index)


def _gptq(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    bits, count = spec.format.bits, _count(stack.k, spec.group_size)
    per_word = 32 // bits
    stack.entry("qweight").expect(["I32"], (_count(stack.k, per_word), stack.n))
    stack.entry("scales").expect(FLOATS, (count, stack.n))
    stack.entry("qzeros").expect(["I32"], (count, _count(stack.n, per_word)))
    groups, index = _groups(stack, spec, "g_idx", columns)
    codes = _bytes(stack.read("qweight", _per(columns, per_word), rows).to(stack.device).mT)
    codes = codes[..., : (columns.stop - columns.start) * bits // 8]
    words = stack.read("qzeros", groups, _per(rows, per_word))
    if stack.recipe.zeros_minus_one:
        # To the whole word, as they were subtracted: a zero point of 0 borrowed from its neighbour.
        words += 0x11111111 if bits == 4 else 0x01010101
    zeros = _fields(words, bits)[..., _within(rows, per_word)].mT
    return _integers(stack, spec, codes, stack.scales("scales", groups, rows).mT, zeros, index)


def _awq(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    count = _count(stack.k, spec.group_size)
    stack.entry("qweight").expect(["I32"], (stack.k, stack.n // 8))
    stack.entry("scales").expect(FLOATS, (count, stack.n))
    stack.entry("qzeros").expect(["I32"], (count, stack.n // 8))
    groups, _ = _groups(stack, spec, "", columns)
    outputs = torch.arange(rows.start, rows.stop) - rows.start // 8 * 8
    field_of_row = outputs // 8 * 8 + torch.tensor(_AWQ_FIELDS)[outputs % 8]
    zeros = _fields(stack.read("qzeros", groups, _per(rows, 8)), 4).mT[:, field_of_row]
    words = stack.read("qweight", columns, _per(rows, 8))
    shape = len(words), len(outputs), words.shape[1] // 2
    codes = torch.empty(shape, dtype=torch.uint8, device=stack.device)
    field_of_row = field_of_row.to(stack.device)
    for matrix, packed in zip(codes, words.to(stack.device), strict=True):
        fields = _fields(packed, 4)  # an expert at a time, as this doubles the size
        matrix.copy_((fields[0::2] | fields[1::2] << 4).T[field_of_row])
    return _integers(stack, spec, codes, stack.scales("scales", groups, rows).mT, zeros, None)


def _input_scales(stack: Stack) -> Tensor | None:
    """Experts that calibration never reached have none, or 0, and take the largest of the rest."""
    name = INPUT_SCALES["weight_packed" in stack.tensors and "input_scale" not in stack.tensors]
    having = [i for i, module in enumerate(stack.modules) if name in module.tensors]
    if not having:
        return None
    part = replace(stack, modules=[stack.modules[i] for i in having])
    first = part.entry(name)
    first.expect(FLOATS, *_SCALAR)
    for module in part.modules:
        module.tensors[name].expect([first.dtype], first.shape)
    stored = part.read(name).float().flatten()
    part.checked(name, stored, lambda values: bool(values.isnan().any()), "a NaN")
    scales = torch.zeros(len(stack.modules))
    scales[having] = (1 / stored if name == "input_global_scale" else stored).nan_to_num(posinf=0)
    return scales.where(scales > 0, scales.max()) if scales.max() > 0 else None
