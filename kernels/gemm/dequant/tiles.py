"""Tile configurations: one class for each GEMM kernel, and their form in a table of tuned tiles.

M counts tokens, N the weight's rows and K its columns. heuristics.py picks a tile, and tuning.py
times them.
"""

from dataclasses import dataclass, fields
from typing import Any, ClassVar


@dataclass(frozen=True)
class GemvTile:
    """The configuration of `moe_gemv`."""

    kernel: ClassVar[str] = "moe_gemv"
    block_n: int = 16
    block_k: int = 128  # for each lane and iteration
    split_k: int = 4  # lanes for each route
    num_warps: int = 4
    num_stages: int = 3
    prefetch: bool = False  # Prefetch the weights into L2 before the PDL wait.
    late_pdl: bool = False  # Let the next kernel start only after the main loop.
    max_registers: int = 0  # a cap for each thread, which raises occupancy; 0 for none


@dataclass(frozen=True)
class RegisterGemvTile:
    """The configuration of `sm90_gemv`, whose tiles are 16 of N by 64 of K."""

    kernel: ClassVar[str] = "sm90_gemv"
    block_m: int = 1  # 1, 2, 4 or 8 for a dense layer, and 1 for experts
    split_k: int = 8  # warps for each route
    num_stages: int = 4  # the tiles that a warp holds in registers
    late_pdl: bool = False  # Let the next kernel start only after the main loop.
    early_unpack: bool = False  # Dequantize the first tiles before the PDL wait.
    # The percentage of shared memory to keep from L1, or 0 for the driver's choice. Beside
    # attention, which needs much of it, about half is fastest.
    carveout: int = 0


@dataclass(frozen=True)
class GroupedTile:
    """The configuration of `grouped_gemm`. Split-K excludes `extra_m` and `n_tiles`."""

    kernel: ClassVar[str] = "grouped_gemm"
    block_m: int = 16
    block_n: int = 64
    block_k: int = 128
    num_warps: int = 4
    num_stages: int = 4
    extra_m: int = 0  # the tokens of a second MMA, for tiles of M such as 64 + 16
    tail_m: int = 0  # a smaller M for an expert's last tile, where that is enough
    n_tiles: int = 1  # tiles of N that one program computes in one pipeline, for a short K
    group_m: int = 1  # tiles of M that run side by side and share weights in L2
    split_k: int = 1
    prefetch: bool = False
    max_registers: int = 0


@dataclass(frozen=True)
class PersistentTile:
    """The configuration of `sm90_persistent_gemm`, whose tiles are 256 of N by 64 of K."""

    kernel: ClassVar[str] = "sm90_persistent_gemm"
    block_m: int = 160  # an upper bound: each work tile's MMA is only as wide as its tokens need
    num_stages: int = 10  # or as many as fit. Sixteen were up to 3% slower on an H100.
    group_m: int = 16
    split_k: int = 1  # an upper bound, for the down projection of a fused launch


AnyTile = GroupedTile | GemvTile | RegisterGemvTile | PersistentTile
_CLASSES: dict[str, type[AnyTile]] = {
    GemvTile.kernel: GemvTile,
    RegisterGemvTile.kernel: RegisterGemvTile,
    GroupedTile.kernel: GroupedTile,
    PersistentTile.kernel: PersistentTile,
}
_FLAGS = {"prefetch", "late_pdl", "early_unpack"}


def to_text(tile: AnyTile) -> str:
    """Write a tile as a table holds it, without the options that are off (a default of 0 or 1)."""
    words = [tile.kernel]
    for field in fields(tile):
        value = int(getattr(tile, field.name))
        if value != field.default or value > 1:
            words.append(f"{field.name}={value}")
    return " ".join(words)


def from_text(text: str) -> AnyTile:
    """The inverse of `to_text`. It raises ValueError, LookupError or TypeError for other text."""
    kernel, *settings = text.split()
    values: dict[str, Any] = {name: int(value) for name, value in (s.split("=") for s in settings)}
    flags = {name: bool(values[name]) for name in values.keys() & _FLAGS}
    return _CLASSES[kernel](**values | flags)
