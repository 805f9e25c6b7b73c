"""One reader for each way of storing a matrix. The tensors' names and dtypes choose among them."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from nibble.engine.checkpoint.integers import integer_spec, read_awq, read_compressed, read_gptq
from nibble.engine.checkpoint.module_group import (
    SCALAR,
    Stack,
    not_finite,
    row_group_size,
    scale_shapes,
    units_of,
    window,
)
from nibble.engine.checkpoint.recipe import MXFP4, NVFP4, WHOLE_ROW, Spec
from nibble.engine.checkpoint.safetensors import FLOATS, Module
from nibble.kernels.weight import Format, QuantWeight

INPUT_SCALES = ("input_scale", "input_global_scale")
# Tensors that change what a weight means in ways that no reader here applies.
_UNKNOWN_SCHEMES = ("pre_quant_scale", "svdquant_lora_a", "bitmask", "meta", "SCB", "weight_bias")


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


Reader = Callable[[Stack, Spec, slice, slice], QuantWeight]


def _identify(stack: Stack) -> tuple[Reader, Spec]:
    tensors, name = stack.tensors, stack.modules[0].name
    if not {"weight", "qweight", "weight_packed", "blocks"} & tensors.keys():
        raise stack.missing(_absent_codes(stack))
    if "qweight" in tensors:
        return (read_awq if stack.recipe.method == "awq" else read_gptq), integer_spec(stack)
    family = format_family(stack.modules[0])
    if "weight_g_idx" in tensors and (family.is_fp4 or family is Format.FP8):
        raise tensors["weight_g_idx"].fault(
            f"orders {family} by activation, which is not supported"
        )
    if family.is_fp4:
        reader, undeclared = (_nvfp4, NVFP4) if family is Format.NVFP4 else (_mxfp4, MXFP4)
        return reader, next(iter(stack.recipe.candidates(name, family)), undeclared)
    if family is Format.FP8:
        return _fp8, _fp8_spec(stack)
    if "weight_packed" in tensors or family is Format.INT8:
        return read_compressed, integer_spec(stack)
    return _plain, Spec(Format.PLAIN)


def _absent_codes(stack: Stack) -> str:
    """What the codes that go with a module's remaining tensors would be called."""
    if "scales" in stack.tensors:
        return "blocks" if stack.recipe.method == "mxfp4" else "qweight"
    fp4 = "weight_scale" in stack.tensors and any(spec.format.is_fp4 for spec in stack.recipe.specs)
    packed = stack.recipe.method == "compressed-tensors" and (
        fp4 or "weight_shape" in stack.tensors
    )
    return "weight_packed" if packed else "weight"


def _plain(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    check_plain(stack, (stack.n, stack.k))
    return QuantWeight(Format.PLAIN, stack.upload("weight", rows, columns))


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
        return stack.upload(name, rows, units_of(columns, 32)).flatten(-2)
    stack.entry(name).expect(["U8"], (n, k // 2))
    return stack.upload(name, rows, units_of(columns, 2))


def _nvfp4(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    codes = _fp4_codes(stack, spec, rows, columns)
    stack.entry("weight_scale").expect(["F8_E4M3"], (stack.n, stack.k // 16))
    scales = stack.upload("weight_scale", rows, units_of(columns, 16))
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
    return QuantWeight(
        Format.MXFP4, codes, _exponents(stack, name, rows, units_of(columns, 32)), 32
    )


def _exponents(stack: Stack, name: str, rows: slice, columns: slice) -> Tensor:
    scales = stack.upload(name, rows, columns).view(torch.uint8)
    return stack.checked(name, scales, lambda bits: bool(bits.max() == 255), "a NaN (byte 255)")


def _fp8_spec(stack: Stack) -> Spec:
    shape = stack.entry(*_fp8_scale_names(stack)).shape
    specs = stack.recipe.candidates(stack.modules[0].name, Format.FP8)
    if not specs:  # layers that a second quantization left as it found them
        specs = [Spec(Format.FP8, 128, 128), Spec(Format.FP8, WHOLE_ROW), Spec(Format.FP8)]
    return next((spec for spec in specs if shape in scale_shapes(stack, spec)), specs[0])


def _fp8_scale_names(stack: Stack) -> tuple[str, ...]:
    names = ("weight_scale", "weight_scale_inv")  # despite its name, the second multiplies too
    return names[::-1] if stack.recipe.method == "fp8" else names


def _fp8(stack: Stack, spec: Spec, rows: slice, columns: slice) -> QuantWeight:
    stack.entry("weight").expect(["F8_E4M3"], (stack.n, stack.k))
    codes, name = stack.upload("weight", rows, columns), stack.key(*_fp8_scale_names(stack))
    if spec.group_size == 0:
        return QuantWeight(Format.FP8, codes, global_scale=stack.scalars(name))
    stack.entry(name).expect([*FLOATS, "F8_E8M0", "U8"], *scale_shapes(stack, spec))
    blocks, groups = units_of(rows, spec.block_rows), units_of(columns, spec.group_size)
    if stack.entry(name).dtype in FLOATS:
        scales = stack.scales(name, blocks, groups)
    else:
        scales = (_exponents(stack, name, blocks, groups).float() - 127).exp2()
    block_of_row = torch.arange(rows.start, rows.stop) // spec.block_rows - blocks.start
    scales = torch.atleast_3d(scales)[:, block_of_row]
    return QuantWeight(Format.FP8, codes, scales, row_group_size(stack, spec))


def _input_scales(stack: Stack) -> Tensor | None:
    """Experts that calibration never reached have none, or 0, and take the largest of the rest."""
    reciprocal = "weight_global_scale" in stack.tensors
    name = "input_global_scale" if reciprocal else "input_scale"
    having = [i for i, module in enumerate(stack.modules) if name in module.tensors]
    if not having:
        return None
    part = replace(stack, modules=[stack.modules[i] for i in having])
    first = part.entry(name)
    first.expect(FLOATS, *SCALAR)
    for module in part.modules:
        module.tensors[name].expect([first.dtype], first.shape)
    stored = part.read(name).float().flatten()
    part.checked(name, stored, lambda values: bool(values.isnan().any()), "a NaN")
    scales = torch.zeros(len(stack.modules))
    scales[having] = (1 / stored if reciprocal else stored).nan_to_num(posinf=0)
    return scales.where(scales > 0, scales.max()) if scales.max() > 0 else None
