"""Tile sizes and launch options of the attention kernels, for each GPU and head size."""

import functools
from dataclasses import dataclass, replace

import torch

from nibble.kernels.attention.geometry import Geometry
from nibble.kernels.runtime.launch import next_power_of_2
from nibble.kernels.runtime.target import HOPPER, Target
from nibble.kernels.runtime.timed_tiles import timed_tile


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

    block_m: int  # 64 query rows for each of two to four consumer warpgroups
    block_n: int
    num_stages: int
    registers: int  # of a consumer thread; the producer gets the rest


# Measured on an H100 with the heads of gpt-oss (64 channels), Qwen3-30B (128) and Qwen3.6 (256).
# The cap on registers lets two programs share an SM. With 128 channels it also spills a few values
# and serializes the WGMMAs, but the Gluon kernel serves those heads wherever it can.
HOPPER_PREFILL = {64: Tiles(128, 64, 8, 3, 1, 128), 128: Tiles(128, 64, 8, 2, 1, 128)}
# More rows load less KV from L2 for each operation. Ping-pong gained nothing with three warpgroups.
SM90_PREFILL = {
    64: Sm90Tiles(256, 64, 6, 112),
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
def prefill_tiles(geometry: Geometry, dtype: torch.dtype, card: Target) -> Tiles:
    """Choose the tiles of the Triton prefill kernel."""
    block = geometry.main.block
    if dtype == torch.float32:
        return Tiles(16, 16, 4, 1)
    if card.arch.name == HOPPER and geometry.width in HOPPER_PREFILL and not geometry.fp8:
        return HOPPER_PREFILL[block]
    if card.arch.tensor_memory and geometry.width == 64:
        return Tiles(128, 64, 4, 3)  # Eight warps would spill. Two of these share an SM.
    if card.has_async_mma and block <= 256:
        return Tiles(128, 64 if block <= 128 else 32, 8, 3)
    # Not measured: for heads of 512 channels, these are the largest tiles that fit.
    if card.has_async_mma and block == 512:
        return Tiles(32, 64, 8, 2) if card.arch.tensor_memory else Tiles(64, 32, 8, 2)
    if card.nvidia_arch >= 80 and block == 512:
        return Tiles(16, 32, 4, 2)
    if block <= 128 and card.arch.known:
        return Tiles(128, 64, warps_for(128, card), 2)
    if card.nvidia_arch and geometry.fp8 and block <= 256:  # Fewer rows would repeat across warps.
        return Tiles(64, 32, 4, 2)
    return Tiles(max(16, min(64, 8192 // block)), 32 if block <= 256 else 16, 4, 2)


@functools.cache
def decode_tiles(geometry: Geometry, dtype: torch.dtype, card: Target) -> Tiles:
    """Choose the tiles of the decode kernel."""
    block, arch = geometry.main.block, card.nvidia_arch
    if dtype == torch.float32:
        return Tiles(16, 16, 4, 1, 2)
    block_m = 16 if geometry.group <= 16 else 32
    tiles = (HOPPER_DECODE_FP8 if geometry.fp8 else HOPPER_DECODE).get(block)
    if arch >= 80 and block_m == 16 and tiles and fits(tiles, geometry.token_bytes, card):
        if card.arch.name != HOPPER:  # Other cards' code would spill under the cap.
            tiles = replace(
                tiles, max_registers=None, programs_per_sm=min(tiles.programs_per_sm, 2)
            )
        return tiles if geometry.group <= tiles.block_m else replace(tiles, block_m=block_m)
    if arch >= 80 and block <= 256:  # about 70 KiB, which every NVIDIA GPU from Ampere on has
        return Tiles(block_m, min(64, 16384 // geometry.token_elements), 4, 3, 2)
    if card.has_async_mma:
        return Tiles(8 if geometry.group <= 8 else 16, 64 if geometry.fp8 else 32, 8, 3, 1)
    if block <= 128 and card.arch.known:  # Two programs of 32 KiB fill an MI300X's compute unit.
        return Tiles(16, 64, 4, 2, 2)
    return Tiles(16, 32 if block <= 256 else 16, 4, 2, 2)


def warps_for(block_m: int, card: Target) -> int:
    """The warps of which each has its own rows for a whole MMA. More would repeat each other."""
    return 2 * block_m // card.arch.wave_size


def fits(tiles: Tiles, token_bytes: int, card: Target) -> bool:
    """Whether the KV tiles in flight leave a quarter of the shared memory to the queries."""
    return 4 * max(tiles.num_stages - 1, 1) * tiles.block_n * token_bytes <= 3 * card.shared_bytes


def timed_attention(by_rule: Tiles, kernel: str, geometry: Geometry, card: Target) -> Tiles:
    """The tiles that won the first start's timing for a kernel, or else the rule's."""
    name = f"{kernel}, {geometry.summary}"
    return timed_tile(by_rule, name, lambda: _neighbours(by_rule, geometry, card))


def _neighbours(tiles: Tiles, geometry: Geometry, card: Target) -> list[Tiles]:
    """The tiles one step away. Those of 64 rows or more are for prefill, and others for decode."""
    free = replace(tiles, max_registers=None)
    near = [replace(tiles, num_stages=tiles.num_stages + 1)]
    near += (replace(free, block_n=n) for n in (tiles.block_n // 2, tiles.block_n * 2))
    if tiles.block_m >= 64:
        near.append(replace(free, num_warps=12 - tiles.num_warps))
        if card.has_async_mma:
            near.append(replace(tiles, num_warps=8, num_stages=2, max_registers=128))
        near.append(replace(free, block_m=192 - tiles.block_m, num_warps=4))
    else:
        near.append(replace(tiles, programs_per_sm=2 * tiles.programs_per_sm))
        halved = {"block_n": max(tiles.block_n // 2, 16), "num_warps": tiles.num_warps // 2}
        near.append(replace(free, programs_per_sm=2 * tiles.programs_per_sm, **halved))
    return [t for t in near if 16 <= t.block_n <= 128 and fits(t, geometry.token_bytes, card)]
