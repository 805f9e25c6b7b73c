"""Tiles, grids and outputs for the kernel of matmul.py."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.kernels.arrival import arrival_counters
from nibble.kernels.dequant.choice import bucket
from nibble.kernels.dequant.launchers import Routes
from nibble.kernels.launch import chained, num_processors, nvidia_arch
from nibble.kernels.native.layout import BLOCK_ROWS, Form, Packed, Rounded
from nibble.kernels.native.matmul import scaled_product
from nibble.kernels.specs import Activation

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
    elif 0 < arch < 100:  # only tests come here; see `_finish_products` in dequant/matmul.py
        block_k, stages = 128, 1
    programs = max(min(routes, experts), routes // block_m) * -(-form.rows // BLOCK_ROWS)
    split_k = 1
    while busiest <= 32 and split_k < 8 and 2 * split_k * programs <= num_processors(device):
        if form.row.k < 4 * split_k * block_k:
            break
        split_k *= 2
    return Tile(block_m, block_k, 4 if block_m < 128 else 8, stages, split_k, registers)


def multiply(
    x: Rounded,
    weight: Packed,
    dtype: torch.dtype,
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
    tile = choose_tile(form, bucket(num_tokens) * top_k, in_layer, device)
    # Each expert with a route may leave one tile almost empty, and has a token at most once.
    tiles = (num_routes + min(experts, num_routes) * (tile.block_m - 1)) // tile.block_m
    tiles = min(tiles, experts * -(-num_tokens // tile.block_m))
    programs = tiles * -(-form.rows // BLOCK_ROWS)
    scratch: tuple[Tensor | None, ...] = (None, None)
    if tile.split_k > 1:
        parts = weight.outer.new_empty(programs * tile.split_k, BLOCK_ROWS, tile.block_m)
        scratch = (parts, arrival_counters(device))
    out: tuple[Tensor, ...]
    if then is None:
        out = (torch.empty(num_routes, form.n, dtype=dtype, device=device),)
    else:
        out = Rounded.empty(num_routes, then.form.row, device)
    scaled_product[programs, tile.split_k](
        *(*x, weight.codes, weight.scales, weight.outer, weight.bias),
        *((*out, then.input_scale) if then else (*out, None, None)),
        *((routes.order, routes.counts) if routes else (None, None)),
        *(*scratch, num_tokens),
        *(form, then.form.row if then else None, activation, _TRITON_TYPES[dtype], experts),
        *(1 if len(x.codes) == num_routes else top_k, tile, _emulates(form, device)),
        ARCH=nvidia_arch(device),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **({"maxnreg": tile.registers} if tile.registers else {}),
        **chained(device),
    )
    return out


def _emulates(form: Form, device: torch.device) -> bool:
    """For tests where `tl.dot_scaled` is missing. Selection picks this kernel in no such place."""
    older_card = 0 < nvidia_arch(device) < 100
    return bool(triton.knobs.runtime.interpret) or (older_card and form.row.group_size == 16)
