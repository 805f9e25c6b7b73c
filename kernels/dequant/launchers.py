"""Grids and outputs for the kernels of matmul.py."""

from dataclasses import dataclass

from torch import Tensor

from nibble.kernels.dequant.layout import STRIP, Packed
from nibble.kernels.dequant.matmul import by_tile, by_token
from nibble.kernels.dequant.tiles import Tile, TokenTile
from nibble.kernels.launch import chained, nvidia_arch
from nibble.kernels.specs import Activation


@dataclass(slots=True)
class Routes:
    """Where each token goes. `order` and `counts` are there once the routes are sorted."""

    ids: Tensor
    weights: Tensor
    index: Tensor | None
    order: Tensor | None = None
    counts: Tensor | None = None


def multiply(
    x: Tensor,
    weight: Packed,
    tile: Tile | TokenTile,
    activation: Activation | None = None,
    routes: Routes | None = None,
    down: bool = False,
) -> Tensor:
    """A dense product, or with `routes` one row of output for each route.

    For `down`, x has a row for each route too, and the outputs are weighted; a TokenTile also sums
    them by token.
    """
    form, device = weight.form, x.device
    num_tokens, top_k = (len(x), 1) if routes is None else routes.ids.shape
    num_routes = num_tokens * top_k
    shares = routes.weights if routes and down else None
    per_row = 1 if down else top_k
    options = {"num_warps": tile.warps, "num_stages": tile.stages, **chained(device)}
    arch = nvidia_arch(device)
    if isinstance(tile, TokenTile):
        picks = top_k if down else 1
        out = x.new_empty(num_routes // picks, form.n)
        ids, index = (routes.ids, routes.index) if routes else (None, None)
        by_token[len(out), -(-form.strips * STRIP // tile.block_n)](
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
    spans = -(-form.strips * STRIP // (tile.block_n * tile.repeat))
    by_tile[(tiles * spans,)](
        *(x, weight.pointers, out, order, counts, shares, num_tokens, x.stride(0)),
        *(form, activation, experts, per_row, tile, arch),
        **options,
    )
    return out
