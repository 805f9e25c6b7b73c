"""Reads quantized matrices. The names and dtypes of a module's tensors choose the reader."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from nibble.engine.checkpoint.header import FLOATS
from nibble.engine.checkpoint.integers import (
    integer_scheme,
    read_awq,
    read_compressed,
    read_gptq,
    read_quark,
    read_w4afp8,
)
from nibble.engine.checkpoint.module_group import (
    SCALAR,
    ModuleGroup,
    aligned_columns,
    block_range,
    not_finite,
    row_group_size,
    scale_shapes,
)
from nibble.engine.checkpoint.quant_config import (
    MXFP4,
    MXFP8,
    NVFP4,
    PER_CHANNEL,
    QuantConfig,
    QuantScheme,
)
from nibble.engine.checkpoint.safetensors import Module
from nibble.kernels.weight import Format, QuantWeight

INPUT_SCALES = ("input_scale", "input_global_scale", "input_scale_2")
# These tensors change what a weight means in ways that no reader here applies.
_UNKNOWN_SCHEMES = (
    *("pre_quant_scale", "svdquant_lora_a", "bitmask", "meta", "SCB", "weight_bias"),
    "input_rotation",
)
# The names of scales. Despite its name, the second multiplies too. The third is DeepSeek-V4's.
_SCALES = ("weight_scale", "weight_scale_inv", "scale")
_E8M0 = ("U8", "F8_E8M0")  # the dtypes of scales that are powers of two
# The schemes to assume for a format that the config does not declare. That happens to layers that
# a second quantization left as it found them.
_UNDECLARED = {
    Format.NVFP4: [NVFP4],
    Format.MXFP4: [MXFP4],
    Format.FP8: [
        QuantScheme(Format.FP8, 128, 128),
        MXFP8,
        QuantScheme(Format.FP8, PER_CHANNEL),
        QuantScheme(Format.FP8),
    ],
}


def detect_format(module: Module) -> Format:
    """A module's format by its tensors' names and dtypes. Every packed integer counts as INT4."""
    tensors = module.tensors
    codes = tensors.get("weight_packed") or tensors.get("qweight") or tensors.get("weight")
    if "blocks" in tensors or codes is None:
        return Format.MXFP4 if "blocks" in tensors else Format.PLAIN
    if codes.dtype not in ("U8", "I8"):
        return {"I32": Format.INT4, "F8_E4M3": Format.FP8}.get(codes.dtype, Format.PLAIN)
    scale_dtype = next((tensors[name].dtype for name in _SCALES if name in tensors), None)
    if "weight_scale_2" in tensors or "weight_global_scale" in tensors or scale_dtype == "F8_E4M3":
        return Format.NVFP4
    if codes.dtype == "U8" or scale_dtype in _E8M0 or "scale" in tensors:  # DeepSeek's is I8.
        return Format.MXFP4
    return Format.INT4 if "weight_scale_inv" in tensors else Format.INT8  # W4AFP8's, or unpacked


def declared_schemes(module: Module, quant_config: QuantConfig) -> list[QuantScheme]:
    """The config's schemes that could describe a module's tensors, the likeliest first."""
    format, integers = detect_format(module), (Format.INT4, Format.INT8)
    return quant_config.candidates(module.name, *(integers if format in integers else [format]))


def possible_schemes(module: Module, quant_config: QuantConfig) -> list[QuantScheme]:
    """The `declared_schemes` or, if there are none, the usual ones for the module's format."""
    return declared_schemes(module, quant_config) or _UNDECLARED.get(detect_format(module), [])


def read_weight(source: ModuleGroup, rows: slice, columns: slice) -> QuantWeight:
    """Read the slice [E, rows, columns] to the device. Plain weights keep their stored dtype."""
    for name in _UNKNOWN_SCHEMES:
        if name in source.tensors:
            raise source.tensors[name].error("belongs to a quantization scheme that Nibble lacks")
    reader, scheme = _choose_reader(source)
    aligned = aligned_columns(columns, scheme.group_size, source.k)
    weight = reader(source, scheme, rows, aligned)
    if scheme.static_input:
        weight = replace(weight, input_scale=_input_scales(source))
    if weight.input_scale is not None or not scheme.static_input:
        weight = replace(weight, activation_bits=scheme.activation_bits)
    weight = weight.to(source.device).columns(
        columns.start - aligned.start, columns.stop - aligned.start
    )
    return weight.map(Tensor.contiguous)


Reader = Callable[[ModuleGroup, QuantScheme, slice, slice], QuantWeight]


def _choose_reader(source: ModuleGroup) -> tuple[Reader, QuantScheme]:
    tensors = source.tensors
    if not {"weight", "qweight", "weight_packed", "blocks"} & tensors.keys():
        raise source.missing(_expected_codes_name(source))
    if "qweight" in tensors:
        reader = read_awq if source.quant_config.awq_order else read_gptq
        return reader, integer_scheme(source)
    format = detect_format(source.modules[0])
    if "weight_g_idx" in tensors and (format.is_fp4 or format is Format.FP8):
        raise tensors["weight_g_idx"].error(
            f"orders {format} by activation, which is not supported"
        )
    if format is Format.INT8 and source.quant_config.method == "fp8":  # DeepSeek's FP4
        raise source.missing("scale")
    if format.is_fp4:
        scheme = possible_schemes(source.modules[0], source.quant_config)[0]
        return (_nvfp4 if format is Format.NVFP4 else _mxfp4), scheme
    if format is Format.FP8:
        return _fp8, _fp8_scheme(source)
    if source.quant_config.method == "quark" and format is Format.INT4:
        return read_quark, integer_scheme(source)
    if source.quant_config.method == "w4afp8" and format is not Format.PLAIN:
        return read_w4afp8, integer_scheme(source)
    if "weight_packed" in tensors or format is Format.INT8:
        return read_compressed, integer_scheme(source)
    return _plain, QuantScheme(Format.PLAIN)


def _expected_codes_name(source: ModuleGroup) -> str:
    """The name that the missing quantized weight would have, judging by the other tensors."""
    if "scales" in source.tensors:
        return "blocks" if source.quant_config.method == "mxfp4" else "qweight"
    fp4 = "weight_scale" in source.tensors and any(
        scheme.format.is_fp4 for scheme in source.quant_config.schemes
    )
    packed = source.quant_config.method == "compressed-tensors" and (
        fp4 or "weight_shape" in source.tensors
    )
    return "weight_packed" if packed else "weight"


def _plain(source: ModuleGroup, scheme: QuantScheme, rows: slice, columns: slice) -> QuantWeight:
    check_plain(source, (source.n, source.k))
    return QuantWeight(Format.PLAIN, source.read_to_device("weight", rows, columns))


def check_plain(source: ModuleGroup, shape: tuple[int, int]) -> None:
    weight = source.entry("weight")
    weight.expect(FLOATS, shape)
    for name in _SCALES:
        if name in source.tensors:
            raise weight.error(f"has a {name}, yet its dtype {weight.dtype} is not a quantized one")


def _fp4_codes(source: ModuleGroup, scheme: QuantScheme, rows: slice, columns: slice) -> Tensor:
    name, n, k = source.key("weight_packed", "blocks", "weight"), source.n, source.k
    if k % scheme.group_size:
        raise source.entry(name).error(
            f"is {scheme.format}, but its {k} inputs are not a multiple of {scheme.group_size}"
        )
    if name == "blocks":
        source.entry(name).expect(["U8"], (n, k // 32, 16))
        return source.read_to_device(name, rows, block_range(columns, 32)).flatten(-2)
    source.entry(name).expect(["U8", "I8"], (n, k // 2))
    return source.read_to_device(name, rows, block_range(columns, 2)).view(torch.uint8)


def _nvfp4(source: ModuleGroup, scheme: QuantScheme, rows: slice, columns: slice) -> QuantWeight:
    codes = _fp4_codes(source, scheme, rows, columns)
    source.entry("weight_scale").expect(["F8_E4M3"], (source.n, source.k // 16))
    scales = source.read_to_device("weight_scale", rows, block_range(columns, 16))
    source.checked(
        "weight_scale",
        scales.view(torch.uint8),
        lambda bits: bool(bits.max() >= 0x7F),
        "a NaN or a negative scale",
    )
    if "weight_packed" in source.tensors:
        name = "weight_global_scale"
        global_scale = source.checked(name, 1 / source.scalars(name), not_finite, "a zero")
    else:
        global_scale = source.scalars("weight_scale_2")
    return QuantWeight(Format.NVFP4, codes, scales, 16, global_scale=global_scale)


def _mxfp4(source: ModuleGroup, scheme: QuantScheme, rows: slice, columns: slice) -> QuantWeight:
    name = "scales" if "blocks" in source.tensors else source.key(*_SCALES)
    source.entry(name).expect(_E8M0, (source.n, source.k // 32))
    codes = _fp4_codes(source, scheme, rows, columns)
    return QuantWeight(
        Format.MXFP4, codes, _exponents(source, name, rows, block_range(columns, 32)), 32
    )


def _exponents(source: ModuleGroup, name: str, rows: slice, columns: slice) -> Tensor:
    scales = source.read_to_device(name, rows, columns).view(torch.uint8)
    return source.checked(name, scales, lambda bits: bool(bits.max() == 255), "a NaN (byte 255)")


def _fp8_scheme(source: ModuleGroup) -> QuantScheme:
    shape = _fp8_scale_shape(source)
    schemes = possible_schemes(source.modules[0], source.quant_config)
    return next((scheme for scheme in schemes if shape in scale_shapes(source, scheme)), schemes[0])


def _fp8_scale_name(source: ModuleGroup) -> str:
    is_native = source.quant_config.method in ("fp8", "w4afp8")
    return source.key("weight_scale_inv" if is_native else "weight_scale", *_SCALES)


def _fp8_scale_shape(source: ModuleGroup) -> tuple[int, ...]:
    match shape := source.entry(_fp8_scale_name(source)).shape:
        case (row_blocks, 1, column_blocks, 1):  # ModelOpt keeps the axes within a block.
            return row_blocks, column_blocks
    return shape


def _fp8(source: ModuleGroup, scheme: QuantScheme, rows: slice, columns: slice) -> QuantWeight:
    source.entry("weight").expect(["F8_E4M3"], (source.n, source.k))
    codes = source.read_to_device("weight", rows, columns)
    name = _fp8_scale_name(source)
    if scheme.group_size == 0:
        return QuantWeight(Format.FP8, codes, global_scale=source.scalars(name))
    source = source.reshaped(name, _fp8_scale_shape(source))
    source.entry(name).expect([*FLOATS, *_E8M0], *scale_shapes(source, scheme))
    blocks, groups = block_range(rows, scheme.block_rows), block_range(columns, scheme.group_size)
    if source.entry(name).dtype in FLOATS:
        scales = source.scales(name, blocks, groups)
    else:
        scales = (_exponents(source, name, blocks, groups).float() - 127).exp2()
        if scheme.group_size == MXFP8.group_size:  # This is exact, and what the kernels want.
            scales = scales.bfloat16()
    block_of_row = torch.arange(rows.start, rows.stop) // scheme.block_rows - blocks.start
    scales = torch.atleast_3d(scales)[:, block_of_row]
    return QuantWeight(Format.FP8, codes, scales, row_group_size(source, scheme))


def _input_scales(source: ModuleGroup) -> Tensor | None:
    """Read each module's static activation scale.

    Experts that calibration never reached have none, or 0, and take the largest of the others.
    """
    reciprocal = "weight_global_scale" in source.tensors
    second_stage = source.quant_config.method == "quark" and "weight_scale_2" in source.tensors
    name = (
        "input_global_scale" if reciprocal else "input_scale_2" if second_stage else "input_scale"
    )
    having = [i for i, module in enumerate(source.modules) if name in module.tensors]
    if not having:
        return None
    part = replace(source, modules=[source.modules[i] for i in having])
    first = part.entry(name)
    first.expect(FLOATS, *SCALAR)
    for module in part.modules:
        module.tensors[name].expect([first.dtype], first.shape)
    stored = part.read(name).float().flatten()
    part.checked(name, stored, lambda values: bool(values.isnan().any()), "a NaN")
    scales = torch.zeros(len(source.modules))
    scales[having] = (1 / stored if reciprocal else stored).nan_to_num(posinf=0)
    return scales.where(scales > 0, scales.max()) if scales.max() > 0 else None
