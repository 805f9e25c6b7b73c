"""Tiles, grids and outputs for the kernels of matmul.py and few.py."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.gemm.dequant.heuristics import bucket
from nibble.kernels.gemm.native.layout import BLOCK_ROWS, Form, Packed, Rounded
from nibble.kernels.gemm.native.matmul import scaled_product
from nibble.kernels.gemm.native.small_m import scaled_product_of_few
from nibble.kernels.moe.permute import Routes
from nibble.kernels.runtime.launch import (
    launch_kernel,
    next_power_of_2,
    num_sms,
    nvidia_arch,
    pdl_options,
)
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import Activation

FEW_TOKENS = 8
_TRITON_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@dataclass(frozen=True)
class Tile:
    """A program takes 128 rows of the weight."""

    block_m: int  # tokens
    block_k: int
    warps: int
    stages: int
    split_k: int
    registers: int  # a cap for each thread, or 0
    band: int = 8  # token tiles that run side by side


@functools.cache
def choose_tile(form: Form, routes: int, experts: int, device: torch.device) -> Tile:
    """By rule, from what the compiler makes of it. No tile has been timed on these cards."""
    arch = nvidia_arch(device)
    busiest = routes if experts == 1 else 1.5 * routes / experts
    block_k = 256 if form.row.k > 128 else 128
    # On NVIDIA, Triton loads ahead only what gives each of the 128 threads 4 bytes, scales too.
    # Loading them ahead by hand for shorter tiles crashes the compiler of Triton 3.7.
    least = 2 * form.row.group_size if arch else 16
    block_m = next((height for height in (16, 32, 64) if max(busiest, least) <= height), 128)
    stages, registers = 3, 0
    if 100 <= arch < 120:
        # A program waits for each of its products, so two or more should share a processor.
        stages, registers = (4, 0) if block_m < 128 else (3, 128)
    elif arch >= 120 and block_m == 128 and form.row.group_size == 16:
        block_k, stages = 128, 4  # operands pass through registers, and 256 would spill
    elif 0 < arch < 100:  # only tests come here; see `wait_for_wgmma` in dequant/mainloop.py
        block_k, stages = 128, 1
    programs = max(min(routes, experts), routes // block_m) * -(-form.rows // BLOCK_ROWS)
    split_k = 1
    while busiest <= 32 and split_k < 8 and split_k * programs < 0.75 * num_sms(device):
        if form.row.k < 4 * split_k * block_k:
            break
        split_k *= 2
    return Tile(block_m, block_k, 4 if block_m < 128 else 8, stages, split_k, registers)


def are_few(num_tokens: int, top_k: int = 1, num_experts: int = 1) -> bool:
    """Whether `multiply_few` should serve. It reads an expert once for each of its routes."""
    size = _size(num_tokens)
    return size == 1 or (
        size <= FEW_TOKENS and (num_experts == 1 or 2 * size * top_k <= num_experts)
    )


def multiply(
    x: Rounded,
    weight: Packed,
    dtype: torch.dtype,
    workspace: Workspace,
    routes: Routes | None = None,
    *,
    activation: Activation | None = None,
    then: Packed | None = None,
) -> tuple[Tensor, ...]:
    """The outputs alone, or rounded for the weight `then`. A row for each token, or each route.

    The routes are sorted. `x` has a row for each token or for each route.
    """
    form, device, experts = weight.form, x.codes.device, len(weight.codes)
    num_tokens, top_k = (len(x.codes), 1) if routes is None else routes.ids.shape
    num_routes = num_tokens * top_k
    in_layer = experts if routes is None or routes.index is None else len(routes.index)
    tile = choose_tile(form, _size(num_tokens) * top_k, in_layer, device)
    # Each expert with a route may leave one tile almost empty, and has a token at most once.
    tiles = (num_routes + min(experts, num_routes) * (tile.block_m - 1)) // tile.block_m
    tiles = min(tiles, experts * -(-num_tokens // tile.block_m))
    programs = tiles * -(-form.rows // BLOCK_ROWS)
    scratch: tuple[Tensor | None, ...] = (None, None)
    if tile.split_k > 1:
        parts = weight.outer.new_empty(programs * tile.split_k, BLOCK_ROWS, tile.block_m)
        scratch = (parts, workspace.counters)
    out = _outputs(num_routes, form, dtype, then, device)
    launch_kernel(
        scaled_product,
        (programs, tile.split_k),
        *(*x, weight.codes, weight.scales, weight.outer, weight.bias),
        *((*out, then.input_scale) if then else (*out, None, None)),
        *((routes.order, routes.counts) if routes else (None, None)),
        *(*scratch, num_tokens),
        *(form, then.form.row if then else None, activation, _TRITON_TYPES[dtype], experts),
        *(1 if len(x.codes) == num_routes else top_k, tile, _emulates(form, device)),
        **_options(tile, device),
    )
    return out


def multiply_few(
    x: Tensor | Rounded,
    weight: Packed,
    dtype: torch.dtype,
    workspace: Workspace,
    routes: Routes | None = None,
    *,
    activation: Activation | None = None,
    then: Packed | None = None,
    summed: bool = False,
) -> tuple[Tensor, ...]:
    """As `multiply`, but the routes need no sorting and `x` no rounding.

    If `summed`, there is a row for each token: the weighted sum of its routes.
    """
    form, device = weight.form, weight.codes.device
    unrounded, num_rows = (x, len(x)) if isinstance(x, Tensor) else (None, len(x.codes))
    num_tokens, top_k = (num_rows, 1) if routes is None else routes.ids.shape
    num_routes, picks = num_tokens * top_k, top_k if summed else 1
    size = _size(num_tokens) * top_k
    # A program has all the tokens of a dense layer, or one route as if to an expert of its own.
    height, experts, outputs = (size, 1, 1) if routes is None else (1, size, num_routes // picks)
    tile = choose_tile(form, size, experts, device)
    grid = outputs * -(-form.rows // BLOCK_ROWS), picks * tile.split_k
    if isinstance(x, Tensor):
        x = Rounded.empty(grid[0] * grid[1] * height, form.row, device)
    scratch: tuple[Tensor | None, ...] = (None, None)
    if grid[1] > 1:
        scratch = (weight.outer.new_empty(*grid, height, BLOCK_ROWS), workspace.counters)
    out = _outputs(num_routes // picks, form, dtype, then, device)
    launch_kernel(
        scaled_product_of_few,
        grid,
        *(unrounded, *x, weight.codes, weight.scales, weight.outer, weight.bias),
        *(weight.input_scale, *((*out, then.input_scale) if then else (*out, None, None))),
        *((routes.ids, routes.index) if routes else (None, None)),
        *(routes.weights if routes and summed else None, *scratch, num_tokens),
        0 if unrounded is None else unrounded.stride(0),
        *(form, then.form.row if then else None, activation, _TRITON_TYPES[dtype], height),
        *(1 if num_rows == num_routes else top_k, picks, tile, _emulates(form, device)),
        **_options(tile, device),
    )
    return out


def _size(num_tokens: int) -> int:
    """The power of two whose kernels serve. A few tokens must all fit in it."""
    return max(bucket(num_tokens), min(next_power_of_2(num_tokens), 2 * FEW_TOKENS))


def _outputs(
    count: int, form: Form, dtype: torch.dtype, then: Packed | None, device: torch.device
) -> tuple[Tensor, ...]:
    if then is None:
        return (torch.empty(count, form.n, dtype=dtype, device=device),)
    return Rounded.empty(count, then.form.row, device)


def _options(tile: Tile, device: torch.device) -> dict[str, Any]:
    options = {"ARCH": nvidia_arch(device), "num_warps": tile.warps, "num_stages": tile.stages}
    return options | ({"maxnreg": tile.registers} if tile.registers else {}) | pdl_options(device)


def _emulates(form: Form, device: torch.device) -> bool:
    """For tests where `tl.dot_scaled` is missing. Selection picks this kernel in no such place."""
    older_card = 0 < nvidia_arch(device) < 100
    return bool(triton.knobs.runtime.interpret) or (older_card and form.row.group_size == 16)
