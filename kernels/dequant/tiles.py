"""How a product is cut into programs."""

from dataclasses import dataclass

import torch

from nibble.kernels.dequant.layout import Form
from nibble.kernels.launch import nvidia_arch
from nibble.kernels.weight import Format


@dataclass(frozen=True)
class TokenTile:
    """For `by_token`."""

    block_n: int = 16  # rows of the weight for each program
    block_k: int = 128  # columns for each lane and step
    split_k: int = 4  # lanes for each route
    warps: int = 4
    stages: int = 4
    prefetch: bool = True
    late: bool = False


@dataclass(frozen=True)
class Tile:
    """For `by_tile`."""

    block_m: int = 16  # tokens
    block_n: int = 64  # rows of the weight
    block_k: int = 128
    warps: int = 4
    stages: int = 4
    extra_m: int = 0  # more tokens, for heights such as 64 + 16
    short_m: int = 0  # an expert's last tile has this height if that is enough
    repeat: int = 1  # blocks of rows that one program takes in turn
    flatten: bool = False
    band: int = 1  # token tiles that run side by side


@dataclass(frozen=True)
class Problem:
    """One weight's product, apart from the number of tokens."""

    form: Form
    num_experts: int = 1  # in the whole layer
    top_k: int = 1
    down: bool = False


def choose_tile(
    problem: Problem, num_tokens: int, device: torch.device, itemsize: int
) -> Tile | TokenTile:
    form = problem.form
    hopper = nvidia_arch(device) == 90 and itemsize == 2 and not form.scattered
    per_expert = num_tokens * problem.top_k / problem.num_experts
    bits = Format(form.format).bits
    if num_tokens <= 4 and not form.scattered:
        picks = 1 << (problem.top_k - 1).bit_length() if problem.down else 1
        split = max(1, 4 // picks)
        return TokenTile(
            split_k=split, warps=min(8, picks * split), block_k=128 if bits < 16 else 64, stages=3
        )
    if not hopper:
        return Tile(16 if per_expert <= 16 else 64, 64, 64, 4, 2)
    if per_expert <= 16:
        return Tile(16, 64, 128, 4, 4)
    if per_expert <= 32:
        return Tile(32, 64, 128, 4, 4)
    if per_expert <= 64:
        return Tile(64, 128, 64, 4, 4)
    return Tile(128, 256, 64, 8, 4, band=4)
