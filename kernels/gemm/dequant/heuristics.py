"""Chooses a GEMM's kernel and tile: a tuned tile where there is one, else by heuristics."""

import functools
import logging
import math
from dataclasses import dataclass, replace

import torch

from nibble.configs import tiles as tuned
from nibble.kernels.gemm.dequant import sm90_build, sm90_gemv
from nibble.kernels.gemm.dequant.cuda_build import BLOCK_K
from nibble.kernels.gemm.dequant.fitting import default_stages, fit_gemv, fit_grouped
from nibble.kernels.gemm.dequant.layout import WeightLayout
from nibble.kernels.gemm.dequant.tiles import (
    AnyTile,
    GemvTile,
    GroupedTile,
    PersistentTile,
    RegisterGemvTile,
    from_text,
)
from nibble.kernels.gemm.packing import STRIP
from nibble.kernels.runtime.launch import cdiv, next_power_of_2
from nibble.kernels.runtime.target import HOPPER, Target, device_name, target
from nibble.kernels.weight import Format

logger = logging.getLogger(__name__)

# The sizes of M that `grouped_gemm` is given, as (block_m, extra_m).
_TILES_M = ((16, 0), (32, 0), (32, 16), (64, 0), (64, 16), (64, 32), (128, 0), (128, 16), (128, 32))
_MEASURED_ON = Target.of("h100")


@dataclass(frozen=True)
class Problem:
    """A GEMM's problem description, apart from the number of tokens."""

    layout: WeightLayout
    num_experts: int = 1  # in the whole layer
    top_k: int = 1
    down: bool = False
    can_fuse: bool = False  # whether the experts' up and down can share one persistent launch
    disabled: frozenset[str] = frozenset()  # the kernels that must not run it

    def allows(self, tile: AnyTile) -> bool:
        """Whether a tuned tile may be used. A persistent tile's split-K needs the fused launch."""
        needs_fusion = isinstance(tile, PersistentTile) and tile.split_k > 1
        return tile.kernel not in self.disabled and (self.can_fuse or not needs_fusion)

    @property
    def key(self) -> str:
        """The problem's name in a table of tuned tiles."""
        layout = self.layout
        words = [f"{layout.format}/{min(layout.group_size, layout.k)}", f"{layout.n}x{layout.k}"]
        flags = {"gated": layout.gated, "zeros": layout.has_zeros, "act-order": layout.act_order}
        words += [flag for flag, is_set in flags.items() if is_set]
        if self.num_experts > 1:
            words.append(f"{'down' if self.down else 'up'} {self.top_k} of {self.num_experts}")
        return " ".join(words)

    @property
    def rows(self) -> int:
        return self.layout.num_strips * STRIP

    @property
    def routes_per_output(self) -> int:
        """The routes that one program of `moe_gemv` sums, padded to a power of two."""
        return next_power_of_2(self.top_k) if self.down else 1

    @property
    def takes_gemv(self) -> bool:
        return self.routes_per_output <= 16 and GemvTile.kernel not in self.disabled

    def routes_per_expert(self, num_tokens: int) -> float:
        return num_tokens * self.top_k / self.num_experts

    def max_routes(self, num_tokens: int) -> float:
        """The mean of an expert's routes plus two standard deviations, under uniform routing."""
        mean = self.routes_per_expert(num_tokens)
        return mean + 2 * math.sqrt(mean * (1 - self.top_k / self.num_experts))


@functools.cache
def choose_tile(problem: Problem, tokens: int, device: torch.device, dtype: torch.dtype) -> AnyTile:
    """The tile for a `bucket` of tokens: a tuned one if it may be used, else the heuristic one."""
    arguments = problem, tokens, device, dtype
    return tuned_tile(*arguments) or heuristic_tile(*arguments)


def tuned_tile(
    problem: Problem, tokens: int, device: torch.device, dtype: torch.dtype
) -> AnyTile | None:
    """The tile of `nibble tune` or the shipped one, if there is one that may be used."""
    if dtype.itemsize != 2:  # Tiles are tuned for 16-bit activations.
        return None
    text = tuned_tiles(device).find(problem.key, tokens, functools.partial(_is_usable, problem))
    return from_text(text) if text else None


def shipped_tile(
    problem: Problem, tokens: int, device: torch.device, dtype: torch.dtype
) -> AnyTile | None:
    """The tile that Nibble ships for this bucket of tokens, if there is one that may be used."""
    text = tuned_tiles(device).shipped(problem.key, tokens) if dtype.itemsize == 2 else None
    return from_text(text) if text and _is_usable(problem, text) else None


def _is_usable(problem: Problem, text: str) -> bool:
    try:
        return problem.allows(from_text(text))
    except (ValueError, LookupError, TypeError):
        logger.warning("Ignoring the tuned tile %r. Run `nibble tune` to replace it", text)
        return False


def heuristic_tile(
    problem: Problem, tokens: int, device: torch.device, dtype: torch.dtype
) -> AnyTile:
    """The tile by rule. The rules follow benchmarks/kernels/tiles.py's timings on an H100."""
    layout, max_routes, card = problem.layout, problem.max_routes(tokens), target(device)
    if layout.act_order or dtype.itemsize > 2:
        return GroupedTile(16 if max_routes <= 16 else 32, 64, 64, num_stages=2)
    if card.arch.name == HOPPER:
        if tile := _register_gemv_tile(problem, tokens, card.num_sms):
            return tile
        suits = _suits_persistent(problem, tokens, card.num_sms)
        if suits and PersistentTile.kernel not in problem.disabled:
            tile_m = sm90_build.SMALL_M if max_routes <= sm90_build.SMALL_M else sm90_build.LARGE_M
            return PersistentTile(tile_m, split_k=_down_split_k(problem, tokens))
    most_routes = card.unsorted_routes_per_expert
    small = tokens == 1 or (tokens <= 8 and problem.routes_per_expert(tokens) <= most_routes)
    if small and problem.takes_gemv:
        return gemv_tile(problem, tokens, card)
    return grouped_tile(problem, tokens, card)


def gemv_tile(problem: Problem, tokens: int, card: Target) -> GemvTile:
    """The rules' tile of `moe_gemv`."""
    tile = _gemv_tile(problem, tokens, card.num_sms)
    return fit_gemv(tile, problem.layout, problem.routes_per_output, card)


def grouped_tile(problem: Problem, tokens: int, card: Target) -> GroupedTile:
    """The rules' tile of `grouped_gemm`."""
    return fit_grouped(_grouped_tile(problem, tokens, card), problem.layout, card)


def _suits_persistent(problem: Problem, tokens: int, sms: int) -> bool:
    """Whether there are enough work tiles for the persistent kernel to keep the SMs busy."""
    layout, n_tiles = problem.layout, cdiv(problem.rows, sm90_build.BLOCK_N)
    if problem.num_experts == 1:
        if Format(layout.format).bits == 8:  # A tile of K reads twice as much in the same time.
            return tokens * n_tiles >= 20 * sms or (tokens > 8 and 3 * n_tiles >= sms)
        return tokens * n_tiles >= 56 * sms
    # Up and down are fused only if they choose the same tile, so use only the sizes they share.
    smaller, max_routes = min(layout.n, layout.k), problem.max_routes(tokens)
    active_experts = problem.num_experts * (1 - (1 - problem.top_k / problem.num_experts) ** tokens)
    work_tiles = active_experts * cdiv(smaller, sm90_build.BLOCK_N) * max(1, max_routes // 64)
    split_k = _down_split_k(problem, tokens)
    return (tokens >= 4 or split_k >= 4) and work_tiles * split_k >= 0.45 * sms


def _down_split_k(problem: Problem, tokens: int) -> int:
    """The split-K of a fused down projection. It paid for Mixtral's K of 14336, not for 2880."""
    intermediate_size = problem.layout.k if problem.down else problem.layout.n
    if not problem.can_fuse or problem.num_experts == 1 or problem.max_routes(tokens) > 48:
        return 1
    return 4 if intermediate_size >= 8192 else 2 if intermediate_size >= 4096 else 1


def register_gemv_splits(problem: Problem, block_m: int) -> list[int]:
    """The values of split-K with which `sm90_gemv` fits, and pads K by at most an eighth."""
    k_tiles, routes = problem.layout.k // BLOCK_K, problem.top_k if problem.down else 1
    return [
        split_k
        for split_k in range(1, 17)
        if 8 * split_k * cdiv(k_tiles, split_k) <= 9 * k_tiles
        and sm90_gemv.fits(problem.layout, routes, RegisterGemvTile(block_m, split_k))
    ]


def _register_gemv_tile(problem: Problem, tokens: int, sms: int) -> RegisterGemvTile | None:
    """The tile of `sm90_gemv`, for the batches in which latency counts for more than bandwidth."""
    layout, dense = problem.layout, problem.num_experts == 1
    # It reads an expert once for each route, so it loses once tokens often share experts.
    most_tokens = 4 if dense or problem.routes_per_expert(4) <= 0.25 else 2
    too_wide = layout.num_strips > 8 * sms if dense else max(layout.n, layout.k) > 8192
    if tokens > most_tokens or too_wide or RegisterGemvTile.kernel in problem.disabled:
        return None
    block_m, k_tiles = tokens if dense else 1, layout.k // BLOCK_K
    # About 32 warps for each SM were best, with 2 to 10 tiles of K for each warp.
    wanted = 32 * sms / (layout.num_strips * (1 if dense else problem.top_k))
    wanted = max(min(max(wanted, k_tiles / 10), k_tiles / 2), 1)

    def distance(split_k: int) -> float:
        padding = split_k * cdiv(k_tiles, split_k) / k_tiles
        return abs(math.log(split_k / wanted)) + 8 * math.log(padding)

    if not (split_k := min(register_gemv_splits(problem, block_m), key=distance, default=0)):
        return None
    stages = {4: 5, 8: 4, 16: 2 if layout.num_strips > 2 * sms else 3}[Format(layout.format).bits]
    return RegisterGemvTile(block_m, split_k, min(stages, cdiv(k_tiles, split_k)))


def _gemv_tile(problem: Problem, tokens: int, sms: int) -> GemvTile:
    layout, routes = problem.layout, problem.routes_per_output
    programs = tokens * (1 if problem.down else problem.top_k) * layout.num_strips
    block_k = 128 if layout.format != "plain" else 64
    if programs <= 2 * sms and layout.k * routes >= 4096 and Format(layout.format).bits == 4:
        # With so few programs, each must keep more bytes in flight.
        return GemvTile(16, 256, max(1, 8 // routes), 8, late_pdl=True)
    block_n = 32 if programs > 9 * sms and routes <= 4 and not problem.down else 16
    return GemvTile(block_n, block_k, max(1, 4 // routes), 4 if routes <= 8 else 8, late_pdl=True)


def _grouped_tile(problem: Problem, tokens: int, card: Target) -> GroupedTile:
    sms = card.num_sms
    layout, dense, max_routes = problem.layout, problem.num_experts == 1, problem.max_routes(tokens)
    experts = min(problem.num_experts, tokens * problem.top_k)
    if dense:  # Take a smaller M than the tokens would fill, if that is needed to fill the GPU.
        fitting = (h for h in (128, 64) if h <= tokens and tokens // h * problem.rows >= 96 * sms)
        block_m, extra_m = next(fitting, 64 if tokens > 64 else 32 if tokens > 16 else 16), 0
    else:
        block_m, extra_m = next((h for h in _TILES_M if max_routes <= 1.06 * sum(h)), (128, 0))
        if layout.k <= 512 and block_m > 64:  # The epilogue dominates, and more programs hide it.
            block_m, extra_m = 64, 32
    tile_m = block_m + extra_m
    blocks = experts * math.ceil(max_routes / tile_m / 1.06) * problem.rows // 64
    wide = tile_m > 64 or (blocks >= 8 * sms and layout.format != "plain")
    tile = GroupedTile(block_m, 128 if wide else 64, 128, 4, 3 if wide else 4, extra_m)
    if tile_m > 16 and wide:
        tile = replace(tile, block_k=64, num_stages=4)
    if tile_m >= 64:
        tile = replace(tile, tail_m=0 if dense else block_m // 4, group_m=8 if tile_m >= 128 else 1)
    if layout.k <= 512 and blocks >= 32 * sms and tile_m <= 96:
        n_tiles = cdiv(problem.rows, tile.block_n)
        return replace(tile, num_stages=3, tail_m=0, n_tiles=math.gcd(n_tiles, 8))
    # Four-bit weights need more programs than 16-bit ones to keep as many bytes in flight.
    max_programs = sms * (1 if layout.format == "plain" else 4 if tile_m == 16 else 2.5)
    max_programs *= _programs_for_bandwidth(card)
    splits = (n for n in (8, 4, 2) if blocks * n <= max_programs and layout.k >= 512 * n)
    return (
        tile
        if wide or extra_m
        else replace(tile, split_k=next(splits, 1), prefetch=dense and layout.format != "plain")
    )


def _programs_for_bandwidth(card: Target) -> int:
    """How many times an H100's programs an SM needs, to keep the card's memory busy.

    That grows with the bandwidth for each SM, and shrinks with a program's loads in flight.
    """
    ours, h100s = (c.gb_per_s / c.num_sms / (default_stages(c) - 1) for c in (card, _MEASURED_ON))
    return 1 << min(max(round(math.log2(ours / h100s)), 0), 2)


@functools.cache
def tuned_tiles(device: torch.device) -> tuned.TunedTiles:
    """The shipped and the user's tiles for a device, read once."""
    if device.type != "cuda":
        return tuned.TunedTiles(device.type)
    return tuned.TunedTiles(target(device).arch.name, tuned.cache_path(device_name(device)))
