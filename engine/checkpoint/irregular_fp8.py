"""Reads block FP8 whose blocks do not tile a matrix [N, K] in the usual way."""

import torch
from torch import Tensor

from nibble.engine.checkpoint.header import FLOATS
from nibble.engine.checkpoint.module_group import (
    ModuleGroup,
    aligned_columns,
    block_range,
    num_blocks,
)
from nibble.engine.checkpoint.quant_config import QuantScheme
from nibble.engine.checkpoint.safetensors import ALL
from nibble.kernels.weight import Format, QuantWeight

_SCALES = "weight_scale_inv"


def read_transposed(source: ModuleGroup, rows: slice, columns: slice) -> QuantWeight:
    """Read [E, rows, columns] of experts that are stored as [K, N], as Qwen3-VL's are."""
    scheme = _block_scheme(source)
    if scheme is None:
        raise source.entry("weight").error("is quantized in a layout that Nibble does not read")
    size, aligned = scheme.group_size, aligned_columns(columns, scheme.group_size, source.k)
    source.entry("weight").expect(["F8_E4M3"], (source.k, source.n))
    source.entry(_SCALES).expect(FLOATS, (num_blocks(source.k, size), num_blocks(source.n, size)))
    codes = source.read_to_device("weight", aligned, rows).mT
    block_of_row = torch.arange(rows.start, rows.stop) // size
    scales = source.scales(_SCALES, block_range(aligned, size)).mT[:, block_of_row]
    return _cut(codes, scales, scheme, aligned, columns)


def read_joined_kv(
    keys: ModuleGroup, values: ModuleGroup, of_values: bool, rows: slice, columns: slice
) -> QuantWeight | None:
    """Read a shard of k_proj or v_proj, if each head's key and value were quantized as one matrix.

    MiMo-V2-Flash's full-attention layers are so. A key ends inside a block, whose scales k_proj
    holds, and the value begins in that block. For the usual layout, the result is None.
    """
    scheme = _block_scheme(keys)
    if scheme is None or _SCALES not in values.tensors:
        return None
    size, groups = scheme.group_size, num_blocks(keys.k, scheme.group_size)

    def scale_shapes(heads: int) -> list[tuple[int, ...]]:
        own, both = (num_blocks(n // heads, size) for n in (keys.n, keys.n + values.n))
        return [(heads * own, groups), (heads * (both - own), groups)]

    stored = [part.entry(_SCALES).shape for part in (keys, values)]
    counts = (heads for heads in range(2, values.n) if keys.n % heads == values.n % heads == 0)
    heads = next((heads for heads in counts if scale_shapes(heads) == stored), 0)
    if not heads or stored[0][0] == num_blocks(keys.n, size):
        return None
    source, aligned = values if of_values else keys, aligned_columns(columns, size, keys.k)
    source.entry("weight").expect(["F8_E4M3"], (source.n, source.k))
    each = (part.scales(_SCALES, ALL, block_range(aligned, size))[0] for part in (keys, values))
    by_head = torch.cat([scales.unflatten(0, (heads, -1)) for scales in each], dim=1)
    row, dim = torch.arange(rows.start, rows.stop), source.n // heads
    scales = by_head[row // dim, (row % dim + of_values * keys.n // heads) // size]
    return _cut(source.read_to_device("weight", rows, aligned)[0], scales, scheme, aligned, columns)


def _block_scheme(source: ModuleGroup) -> QuantScheme | None:
    """The modules' scheme, if it is FP8 with square blocks."""
    schemes = source.quant_config.candidates(source.modules[0].name, Format.FP8)
    square = (s for s in schemes if s.block_rows == s.group_size > 1 and not s.static_input)
    return next(square, None) if _SCALES in source.tensors else None


def _cut(
    codes: Tensor, scales: Tensor, scheme: QuantScheme, read: slice, wanted: slice
) -> QuantWeight:
    size, bits = scheme.group_size, scheme.activation_bits
    weight = QuantWeight(Format.FP8, codes, scales.to(codes.device), size, activation_bits=bits)
    shard = weight.columns(wanted.start - read.start, wanted.stop - read.start)
    return shard.map(Tensor.contiguous)
