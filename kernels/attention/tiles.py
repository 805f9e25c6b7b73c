"""Tile sizes and launch options of the attention kernels, for each GPU and head size."""

import functools
from dataclasses import dataclass, replace

import torch

from nibble.kernels.attention.geometry import Geometry
from nibble.kernels.runtime.launch import next_power_of_2


@dataclass(frozen=True)
class Tiles:
    block_m: int  # query rows; a row is one head of one token
    block_n: int  # keys
    num_warps: int
    num_stages: int
    programs_per_sm: int = 1  # split-KV decoding aims for this many
    max_registers: int | None = None  # NVIDIA only: lets more programs share an SM

    @property
    def options(self) -> dict[str, int]:
        options = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n}
        options |= {"num_warps": self.num_warps, "num_stages": self.num_stages}
        return options | ({"maxnreg": self.max_registers} if self.max_registers else {})


@dataclass(frozen=True)
class Sm90Tiles:
    """The tiles of the Gluon prefill kernel."""

    block_m: int  # 64 query rows for each of two or three consumer warpgroups
    block_n: int
    num_stages: int
    registers: int  # of a consumer thread; the producer gets the rest


# These GPUs have the 227 KiB of shared memory that large tiles need. Small ones fit in 64.
LARGE_SMEM_ARCHS = (90, 100, 103, 110)
# Measured on an H100 with the heads of gpt-oss (64 channels), Qwen3-30B (128) and Qwen3.6 (256).
HOPPER_PREFILL = {64: Tiles(128, 64, 8, 3, 1, 128), 128: Tiles(128, 64, 8, 2, 1, 128)}
# More rows load less KV from L2 for each operation. Ping-pong gained nothing with three warpgroups.
SM90_PREFILL = {
    64: Sm90Tiles(192, 128, 4, 160),
    128: Sm90Tiles(192, 64, 3, 160),
    256: Sm90Tiles(128, 32, 2, 216),
}
SM90_PREFILL_FP8 = {  # Upcasting takes more of the producer's registers.
    64: Sm90Tiles(128, 128, 4, 208),
    128: Sm90Tiles(128, 128, 2, 208),
    256: Sm90Tiles(128, 32, 2, 208),
}
# From this many tokens on, a step uses the fixed maximum. Its second launch takes 3 us on an H100.
FIXED_MAX_MIN_TOKENS = 256
HOPPER_DECODE = {
    64: Tiles(8, 64, 4, 3, 2, 128),
    128: Tiles(8, 64, 4, 2, 2, 128),
    256: Tiles(8, 64, 8, 3, 1),
}
HOPPER_DECODE_FP8 = {
    64: Tiles(8, 64, 4, 4, 4, 128),
    128: Tiles(8, 64, 4, 3, 3, 168),
    256: Tiles(8, 64, 4, 3, 2),
}


def block_seqs(count: int) -> int:
    """The padded number of sequences that a program scans to find its work.

    Usual batch sizes share one compiled variant.
    """
    return max(512, next_power_of_2(count))


@functools.cache
def prefill_tiles(geometry: Geometry, dtype: torch.dtype, arch: int) -> Tiles:
    """Choose the tiles of the Triton prefill kernel. `arch` is 0 on AMD."""
    block = geometry.main.block
    if dtype == torch.float32:
        return Tiles(16, 16, 4, 1)
    if arch == 90 and geometry.width in HOPPER_PREFILL and not geometry.fp8:
        return HOPPER_PREFILL[block]
    if arch in LARGE_SMEM_ARCHS and block <= 256:
        return Tiles(128, 64 if block <= 128 else 32, 8, 3)
    # Not measured: for heads of 512 channels, these are the largest tiles that fit.
    if arch in LARGE_SMEM_ARCHS and block == 512:
        return Tiles(64, 32, 8, 2) if arch == 90 else Tiles(32, 64, 8, 2)
    if arch >= 80 and block == 512:
        return Tiles(16, 32, 4, 2)
    if arch and geometry.fp8 and block <= 256:  # with fewer rows, warps would repeat each other
        return Tiles(64, 32, 4, 2)
    return Tiles(max(16, min(64, 8192 // block)), 32 if block <= 256 else 16, 4, 2)


@functools.cache
def decode_tiles(geometry: Geometry, dtype: torch.dtype, arch: int) -> Tiles:
    """Choose the tiles of the decode kernel. `arch` is 0 on AMD."""
    block = geometry.main.block
    if dtype == torch.float32:
        return Tiles(16, 16, 4, 1, 2)
    block_m = 16 if geometry.group <= 16 else 32
    measured = HOPPER_DECODE_FP8 if geometry.fp8 else HOPPER_DECODE
    if arch == 90 and block_m == 16 and block in measured:
        tiles = measured[block]
        return tiles if geometry.group <= tiles.block_m else replace(tiles, block_m=block_m)
    if arch >= 80 and block <= 256:  # about 70 KiB, which every NVIDIA GPU from Ampere on has
        return Tiles(block_m, min(64, 16384 // geometry.token_elements), 4, 3, 2)
    if arch in LARGE_SMEM_ARCHS:
        return Tiles(8 if geometry.group <= 8 else 16, 64 if geometry.fp8 else 32, 8, 3, 1)
    return Tiles(16, 32 if block <= 256 else 16, 4, 2, 2)
