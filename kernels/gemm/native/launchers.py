"""Chooses tiles for the two block-scaled GEMMs, and launches them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nibble.kernels.gemm.common import bucket
from nibble.kernels.gemm.native.block_scaled_gemm import block_scaled_gemm
from nibble.kernels.gemm.native.layout import BLOCK_N, Fp4Activations, PackedWeight, WeightLayout
from nibble.kernels.gemm.native.small_m import block_scaled_gemm_small_m
from nibble.kernels.gemm.native.sort_scales import sort_scales
from nibble.kernels.moe.permute import Routes, max_m_tiles
from nibble.kernels.runtime.launch import (
    cdiv,
    launch_kernel,
    next_power_of_2,
    nvidia_arch,
    pdl_options,
)
from nibble.kernels.runtime.target import Target, target
from nibble.kernels.runtime.timed_tiles import timed_tile
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import Activation

SMALL_M_TOKENS = 8
_TRITON_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@dataclass(frozen=True)
class Tile:
    """The configuration of both kernels. A program's tile of N is always 128 rows."""

    block_m: int  # tokens
    block_k: int
    num_warps: int
    num_stages: int
    split_k: int
    max_registers: int  # a cap for each thread, or 0
    group_m: int = 8  # tiles of M that run side by side and share weights in L2
    # Whether weights come by TMA and the activations' scales are sorted first, so that the loop
    # keeps several MMAs in flight. It needs a block_m of 128 or 256.
    tma: bool = False


def tile_for(layout: WeightLayout, routes: int, experts: int, device: torch.device) -> Tile:
    """The tile that won the first start's timing, or else the rule's."""
    by_rule, row = choose_tile(layout, routes, experts, device), layout.row
    name = f"w4a4/{row.group_size} {layout.rows}x{row.k}, {routes} routes to {experts} experts"
    return timed_tile(by_rule, name, lambda: _neighbours(by_rule, layout, target(device)))


@functools.cache
def choose_tile(layout: WeightLayout, routes: int, experts: int, device: torch.device) -> Tile:
    """The tile by heuristics that rest on the compiled code. None has been timed on these cards."""
    card, arch = target(device), nvidia_arch(device)
    max_routes = routes if experts == 1 else 1.5 * routes / experts
    block_k = 256 if layout.row.k > 128 else 128
    # On NVIDIA, Triton pipelines a load, of scales too, only if each of 128 threads gets 4 bytes.
    # Pipelining them by hand for smaller tiles crashes the compiler of Triton 3.7.
    min_m = 2 * layout.row.group_size if arch else 16
    block_m = next((m for m in (16, 32, 64) if max(max_routes, min_m) <= m), 128)
    num_stages, n_tiles = 3, cdiv(layout.rows, BLOCK_N)
    if card.arch.tensor_memory and max_routes > 128:
        fills = max_routes >= 512 and routes // 256 * n_tiles >= card.num_sms
        if fills and layout.row.k >= 4096:
            return Tile(256, block_k, 8, 4, 1, 0, tma=True)
        # With a shorter K, the epilogue takes as long as the loop. Two programs overlap them.
        return Tile(128, block_k, 8, 3, 1, 128, tma=True)
    max_registers = 0
    if card.arch.tensor_memory:
        # A program waits for each of its MMAs, so two or more should share an SM.
        num_stages, max_registers = (4, 0) if block_m < 128 else (3, 128)
    elif arch >= 120 and block_m == 128 and layout.row.group_size == 16:
        block_k, num_stages = 128, 4  # Operands pass through registers, and 256 would spill.
    elif 0 < arch < 100:  # Only tests get here. See `wait_for_wgmma` in dequant/mainloop.py.
        block_k, num_stages = 128, 1
    programs = max(min(routes, experts), routes // block_m) * n_tiles
    split_k = 1
    while max_routes <= 32 and split_k < 8 and split_k * programs < 0.75 * card.num_sms:
        if layout.row.k < 4 * split_k * block_k:
            break
        split_k *= 2
    return Tile(block_m, block_k, 4 if block_m < 128 else 8, num_stages, split_k, max_registers)


def _neighbours(tile: Tile, layout: WeightLayout, card: Target) -> Iterator[Tile]:
    """The tiles that the first start times against the rule's."""
    yield replace(tile, num_stages=tile.num_stages - 1)
    if tile.tma:
        yield Tile(256, tile.block_k, 8, 4, 1, 0, tma=True)
        yield from (Tile(128, tile.block_k, 8, 3, 1, 128, tma=tma) for tma in (True, False))
    elif tile.block_m >= 128:
        yield replace(tile, num_warps=4, max_registers=0)
        yield replace(tile, block_m=64, num_warps=4, max_registers=0)
    elif layout.row.k >= 1024 * tile.split_k and card.shared_bytes > 128 * 1024:
        yield replace(tile, block_k=512, num_stages=3)
    if tile.split_k > 1:
        yield replace(tile, split_k=tile.split_k // 2)
        if layout.row.k >= 2 * tile.split_k * tile.block_k:
            yield replace(tile, split_k=2 * tile.split_k)


def is_small_m(num_tokens: int, top_k: int, num_experts: int, most_routes: float) -> bool:
    """Whether the small-M kernel should serve, if an expert may have a mean of `most_routes`."""
    size = _token_bucket(num_tokens)
    return size == 1 or (
        size <= SMALL_M_TOKENS and (num_experts == 1 or size * top_k <= most_routes * num_experts)
    )


def launch(
    x: Fp4Activations,
    weight: PackedWeight,
    dtype: torch.dtype,
    workspace: Workspace,
    routes: Routes | None = None,
    *,
    activation: Activation | None = None,
    next_weight: PackedWeight | None = None,
) -> tuple[Tensor, ...]:
    """Launch `block_scaled_gemm`, which gives a row for each token or each sorted route.

    `x` has a row for each token or for each route. The result is the output alone or, with
    `next_weight`, the codes and scales of the output quantized for that weight.
    """
    layout, device, experts = weight.layout, x.codes.device, len(weight.codes)
    num_tokens, top_k = (len(x.codes), 1) if routes is None else routes.topk_ids.shape
    num_routes = num_tokens * top_k
    num_experts = experts if routes is None or routes.expert_map is None else len(routes.expert_map)
    tile = tile_for(layout, _token_bucket(num_tokens) * top_k, num_experts, device)
    m_tiles = max_m_tiles(num_tokens, top_k, experts, tile.block_m)
    programs = m_tiles * cdiv(layout.rows, BLOCK_N)
    routes_per_row = 1 if len(x.codes) == num_routes else top_k
    operands: tuple[Tensor | TensorDescriptor, ...] = x.scales, weight.codes, weight.scales
    if tile.tma:
        x_scales = sort_scales(x.scales, routes, m_tiles, tile.block_m, routes_per_row)
        operands = (
            _scales_descriptor(x_scales, tile.block_m, layout, tile),
            TensorDescriptor.from_tensor(weight.codes.flatten(0, 1), [BLOCK_N, tile.block_k // 2]),
            _scales_descriptor(weight.scales, BLOCK_N, layout, tile),
        )
    scratch: tuple[Tensor | None, ...] = (None, None)
    if tile.split_k > 1:
        partials = weight.alpha.new_empty(programs * tile.split_k, BLOCK_N, tile.block_m)
        scratch = (partials, workspace.counters)
    out = _outputs(num_routes, layout, dtype, next_weight, device)
    next_row = next_weight.layout.row if next_weight else None
    launch_kernel(
        block_scaled_gemm,
        (programs, tile.split_k),
        *(x.codes, *operands, weight.alpha, weight.bias),
        *((*out, next_weight.input_scale) if next_weight else (*out, None, None)),
        *((routes.sorted_routes, routes.expert_counts) if routes else (None, None)),
        *(*scratch, num_tokens),
        *(layout, next_row, activation, _TRITON_TYPES[dtype], experts),
        *(routes_per_row, tile, _emulates(layout, device)),
        **_options(tile, device),
    )
    return out


def launch_small_m(
    x: Tensor | Fp4Activations,
    weight: PackedWeight,
    dtype: torch.dtype,
    workspace: Workspace,
    routes: Routes | None = None,
    *,
    activation: Activation | None = None,
    next_weight: PackedWeight | None = None,
    summed: bool = False,
) -> tuple[Tensor, ...]:
    """As `launch`, on the small-M kernel: the routes need no sort, and `x` may be unquantized.

    If `summed`, there is a row for each token: the weighted sum of its routes.
    """
    layout, device = weight.layout, weight.codes.device
    unquantized, num_rows = (x, len(x)) if isinstance(x, Tensor) else (None, len(x.codes))
    num_tokens, top_k = (num_rows, 1) if routes is None else routes.topk_ids.shape
    num_routes, routes_per_output = num_tokens * top_k, top_k if summed else 1
    size = _token_bucket(num_tokens) * top_k
    # A program takes all the tokens of a dense layer, or one route as if it had its own expert.
    m, experts, outputs = (
        (size, 1, 1) if routes is None else (1, size, num_routes // routes_per_output)
    )
    tile = tile_for(layout, size, experts, device)
    grid = outputs * cdiv(layout.rows, BLOCK_N), routes_per_output * tile.split_k
    if isinstance(x, Tensor):
        x = Fp4Activations.empty(grid[0] * grid[1] * m, layout.row, device)
    scratch: tuple[Tensor | None, ...] = (None, None)
    if grid[1] > 1:
        scratch = (weight.alpha.new_empty(*grid, m, BLOCK_N), workspace.counters)
    out = _outputs(num_routes // routes_per_output, layout, dtype, next_weight, device)
    next_row = next_weight.layout.row if next_weight else None
    launch_kernel(
        block_scaled_gemm_small_m,
        grid,
        *(unquantized, *x, weight.codes, weight.scales, weight.alpha, weight.bias),
        weight.input_scale,
        *((*out, next_weight.input_scale) if next_weight else (*out, None, None)),
        *((routes.topk_ids, routes.expert_map) if routes else (None, None)),
        *(routes.topk_weights if routes and summed else None, *scratch, num_tokens),
        0 if unquantized is None else unquantized.stride(0),
        *(layout, next_row, activation, _TRITON_TYPES[dtype], m),
        *(1 if num_rows == num_routes else top_k, routes_per_output, tile),
        _emulates(layout, device),
        **_options(tile, device),
    )
    return out


def _scales_descriptor(
    scales: Tensor, rows: int, layout: WeightLayout, tile: Tile
) -> TensorDescriptor:
    """Describe scales in a weight's layout. A side of TMA's box has at most 256 bytes."""
    chunks = scales.view(1, -1, layout.row.scale_bytes // 4, 2, 256)
    box = [1, rows // 128, tile.block_k // layout.row.group_size // 4, 2, 256]
    return TensorDescriptor.from_tensor(chunks, box)


def _token_bucket(num_tokens: int) -> int:
    """The bucket whose kernels serve a batch. A small batch is rounded up, since it must fit."""
    return max(bucket(num_tokens), min(next_power_of_2(num_tokens), 2 * SMALL_M_TOKENS))


def _outputs(
    count: int,
    layout: WeightLayout,
    dtype: torch.dtype,
    next_weight: PackedWeight | None,
    device: torch.device,
) -> tuple[Tensor, ...]:
    if next_weight is None:
        return (torch.empty(count, layout.n, dtype=dtype, device=device),)
    return Fp4Activations.empty(count, next_weight.layout.row, device)


def _options(tile: Tile, device: torch.device) -> dict[str, Any]:
    options = {"num_warps": tile.num_warps, "num_stages": tile.num_stages}
    if tile.max_registers:
        options["maxnreg"] = tile.max_registers
    return {"ARCH": nvidia_arch(device), **options, **pdl_options(device)}


def _emulates(layout: WeightLayout, device: torch.device) -> bool:
    """Whether to emulate a missing `tl.dot_scaled`. Only tests run these kernels without it."""
    older_card = 0 < nvidia_arch(device) < 100
    return bool(triton.knobs.runtime.interpret) or (older_card and layout.row.group_size == 16)
