"""How a product is cut into programs. choice.py picks one of these, and tuning.py measures them."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar


@dataclass(frozen=True)
class GemvTile:
    """For `moe_gemv`."""

    kernel: ClassVar[str] = "moe_gemv"
    block_n: int = 16  # rows of the weight for each program
    block_k: int = 128  # columns for each lane and step
    split_k: int = 4  # lanes for each route
    warps: int = 4
    stages: int = 3
    prefetch: bool = False  # ask L2 for the weights while the kernel before still runs
    late: bool = False  # keep the next kernel's programs off the processors until the loop ends
    registers: int = 0  # a cap for each thread, so that more programs fit a processor


@dataclass(frozen=True)
class GroupedTile:
    """For `grouped_gemm`. A split of K goes with neither `extra_m` nor `repeat`."""

    kernel: ClassVar[str] = "grouped_gemm"
    block_m: int = 16  # tokens
    block_n: int = 64  # rows of the weight
    block_k: int = 128
    warps: int = 4
    stages: int = 4
    extra_m: int = 0  # more tokens, for heights such as 64 + 16
    short_m: int = 0  # an expert's last tile has this height if that is enough
    repeat: int = 1  # blocks of rows that one program takes in one pipeline, for short K
    band: int = 1  # token tiles that run side by side
    split_k: int = 1
    prefetch: bool = False
    registers: int = 0


@dataclass(frozen=True)
class PersistentTile:
    """For `sm90_persistent_gemm`, which takes 256 rows by 64 columns of the weight at a time."""

    kernel: ClassVar[str] = "sm90_persistent_gemm"
    block_m: int = 160  # the most tokens; each product is only as wide as its own
    stages: int = 10  # or as many as fit. Sixteen were up to 3% slower on an H100
    band: int = 16
    split_k: int = 1  # the most parts of `down`, when it shares a launch with `up`


AnyTile = GroupedTile | GemvTile | PersistentTile
_KERNELS: dict[str, type[AnyTile]] = {
    "by_token": GemvTile,
    "by_tile": GroupedTile,
    "by_turns": PersistentTile,
}


def to_text(tile: AnyTile) -> str:
    """As a table of tuned tiles holds it. Options that are off are left out."""
    values = {field.name: int(getattr(tile, field.name)) for field in fields(tile)}
    off = {field.name for field in fields(tile) if values[field.name] == field.default in (0, 1)}
    kernel = next(name for name, kind in _KERNELS.items() if isinstance(tile, kind))
    return " ".join([kernel, *(f"{k}={value}" for k, value in values.items() if k not in off)])


def from_text(text: str) -> AnyTile:
    kernel, *settings = text.split()
    values: dict[str, Any] = {name: int(value) for name, value in (s.split("=") for s in settings)}
    flags = {name: bool(values[name]) for name in values.keys() & {"prefetch", "late"}}
    if kernel == "by_turns":
        values.pop("short_m", None)  # older caches have it; the kernel now fits every tile
    return _KERNELS[kernel](**values | flags)
