"""Reads an embedding table that stays in host memory, in the format that its files have."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nibble.engine.checkpoint.header import DTYPES, FLOATS, Entry
from nibble.engine.checkpoint.safetensors import Checkpoint, Module, read
from nibble.engine.distributed.host_memory import GIB, host_memory
from nibble.engine.errors import CheckpointError, ConfigError
from nibble.kernels.elementwise.host_table import allocate
from nibble.kernels.weight import Format

_READ_BYTES = 64 << 20


@dataclass(frozen=True)
class HostTable:
    """Some rows of a table. `parts` has their bytes: the codes and, for NVFP4, the scales."""

    format: Format
    dtype: torch.dtype  # of the codes
    parts: list[Tensor]
    scale: float = 1.0  # on the whole table


def table_format(stored_dtype: str) -> Format:
    """The format of a table whose `weight` has this safetensors dtype."""
    return {"U8": Format.NVFP4, "F8_E4M3": Format.FP8}.get(stored_dtype, Format.PLAIN)


def empty_part(rows: int, row_bytes: int, device: torch.device) -> Tensor:
    """Allocate zeroed rows for a table, if the host has the memory."""
    if device.type == "meta":
        return torch.empty(rows, row_bytes, dtype=torch.uint8, device=device)
    if (needed := rows * row_bytes) > (memory := host_memory()).available:
        raise ConfigError(
            f"This rank's part of the n-gram table needs {needed / GIB:.1f} GiB of host memory, "
            f"but {memory}. Use an export with an FP8 or NVFP4 table, or fewer data-parallel "
            "replicas, since each holds a copy"
        )
    return allocate(rows, row_bytes, device)


def read_host_table(
    checkpoint: Checkpoint, name: str, n: int, k: int, rows: range, device: torch.device
) -> HostTable:
    """Read some `rows` of the table [n, k], which is one tensor or is stacked from `shard_N`."""
    whole, shards = checkpoint.module(name), list[Module]()
    while (shard := checkpoint.module(f"{name}.shard_{len(shards)}")).tensors:
        shards.append(shard)

    def entries(tensor: str) -> list[Entry]:
        return [checkpoint.entry(f"{module.name}.{tensor}") for module in shards or [whole]]

    def scale(tensor: str) -> float:
        entry = checkpoint.entry(f"{name}.{tensor}")
        if entry.dtype not in FLOATS or math.prod(entry.shape) != 1:
            raise entry.error("must be one number, the scale of the whole table")
        return float(read([entry]).float().sum())

    def stacked(tensor: str, dtypes: tuple[str, ...], width: int) -> Tensor:
        return _read_rows(entries(tensor), dtypes, n, width, rows, device)

    stored = entries("weight")[0].dtype
    if table_format(stored) is Format.NVFP4:
        parts = [stacked("weight", ("U8",), k // 2), stacked("weight_scale", ("F8_E4M3",), k // 16)]
        return HostTable(Format.NVFP4, torch.uint8, parts, scale("weight_scale_2"))
    if table_format(stored) is Format.FP8:
        codes = stacked("weight", (stored,), k)
        return HostTable(Format.FP8, DTYPES[stored], [codes], scale("weight_scale"))
    values = stacked("weight", (stored,) if stored in FLOATS else tuple(FLOATS), k)
    return HostTable(Format.PLAIN, DTYPES[stored], [values])


def _read_rows(
    entries: list[Entry],
    dtypes: tuple[str, ...],
    n: int,
    width: int,
    rows: range,
    device: torch.device,
) -> Tensor:
    for entry in entries:
        entry.expect(dtypes, (*entry.shape[:1], width))
    if (total := sum(entry.shape[0] for entry in entries)) != n:
        raise CheckpointError(
            f"{entries[0].name} and the shards after it have {total} rows, but the config gives {n}"
        )
    row_bytes = width * DTYPES[entries[0].dtype].itemsize
    out, first, step = empty_part(len(rows), row_bytes, device), 0, _READ_BYTES // row_bytes
    for entry in entries:
        end = min(first + entry.shape[0], rows.stop)
        for start in range(max(first, rows.start), end, step):
            piece = read([entry], slice(start - first, min(start + step, end) - first))[0]
            out.narrow(0, start - rows.start, len(piece)).copy_(piece.view(torch.uint8))
        first += entry.shape[0]
    return out
