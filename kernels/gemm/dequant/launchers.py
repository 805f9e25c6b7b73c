"""Grids and outputs for the Triton kernels."""

from dataclasses import replace

import torch
from torch import Tensor

from nibble.kernels.gemm.dequant import sm90_persistent_gemm
from nibble.kernels.gemm.dequant.grouped_gemm import grouped_gemm
from nibble.kernels.gemm.dequant.layout import STRIP, Packed
from nibble.kernels.gemm.dequant.moe_gemv import moe_gemv
from nibble.kernels.gemm.dequant.tiles import AnyTile, GemvTile, PersistentTile
from nibble.kernels.moe.permute import Routes
from nibble.kernels.runtime.launch import launch_kernel, nvidia_arch, pdl_options
from nibble.kernels.runtime.workspace import NUM_COUNTERS, Workspace
from nibble.kernels.specs import Activation


def multiply(
    x: Tensor,
    weight: Packed,
    tile: AnyTile,
    workspace: Workspace,
    activation: Activation | None = None,
    routes: Routes | None = None,
    down: bool = False,
) -> Tensor:
    """A dense product, or with `routes` one row of output for each route.

    For `down`, x has a row for each route too, and a GemvTile gives each token's weighted sum.
    """
    form, device = weight.form, x.device
    num_tokens, top_k = (len(x), 1) if routes is None else routes.ids.shape
    num_routes = num_tokens * top_k
    if isinstance(tile, PersistentTile):
        return sm90_persistent_gemm.launch(x, [weight], routes, tile, workspace, activation, down)

    per_row, arch = 1 if down else top_k, nvidia_arch(device)
    options = {"num_warps": tile.num_warps, "num_stages": tile.num_stages, **pdl_options(device)}
    if tile.max_registers and arch:
        options["maxnreg"] = tile.max_registers
    if isinstance(tile, GemvTile):
        picks, shares = (top_k, routes.weights) if routes and down else (1, None)
        out = x.new_empty(num_routes // picks, form.n)
        ids, index = (routes.ids, routes.index) if routes else (None, None)
        launch_kernel(
            moe_gemv,
            (len(out), -(-form.strips * STRIP // tile.block_n)),
            *(x, weight.pointers, out, ids, index, shares, x.stride(0)),
            *(form, activation, per_row, picks, tile, arch),
            **options,
        )
        return out

    out = x.new_empty(num_routes, form.n)
    order, counts = (routes.order, routes.counts) if routes else (None, None)
    experts, height = len(weight.codes), tile.block_m + tile.extra_m
    # Each expert with a route may leave one tile almost empty, and has a token at most once.
    tiles = (num_routes + min(experts, num_routes) * (height - 1)) // height
    tiles = min(tiles, experts * -(-num_tokens // height))
    programs = tiles * -(-form.strips * STRIP // (tile.block_n * tile.n_tiles))
    parts = arrivals = None
    if tile.split_k > 1:
        if programs > NUM_COUNTERS:
            return multiply(
                x, weight, replace(tile, split_k=1), workspace, activation, routes, down
            )
        parts = x.new_empty(programs * tile.split_k, tile.block_n, height, dtype=torch.float32)
        arrivals = workspace.counters
    launch_kernel(
        grouped_gemm,
        (programs, tile.split_k),
        *(x, weight.pointers, out, order, counts, parts, arrivals, num_tokens, x.stride(0)),
        *(form, activation, experts, per_row, down, tile, arch),
        **options,
    )
    return out
