"""The tile for a product: the measured one where there is one, and otherwise a rule of thumb."""

import functools
import logging
import math
from dataclasses import dataclass, replace

import torch

from nibble.configs import tiles as tuned
from nibble.kernels.gemm.dequant import sm90_persistent_gemm
from nibble.kernels.gemm.dequant.layout import STRIP, Form
from nibble.kernels.gemm.dequant.tiles import (
    AnyTile,
    GemvTile,
    GroupedTile,
    PersistentTile,
    from_text,
)
from nibble.kernels.runtime.launch import next_power_of_2, num_sms, nvidia_arch
from nibble.kernels.weight import Format

logger = logging.getLogger(__name__)

MAX_BUCKET = 8192
_HEIGHTS = ((16, 0), (32, 0), (32, 16), (64, 0), (64, 16), (64, 32), (128, 0), (128, 16), (128, 32))


@dataclass(frozen=True)
class Problem:
    """One weight's product, apart from the number of tokens."""

    form: Form
    num_experts: int = 1  # in the whole layer
    top_k: int = 1
    down: bool = False
    can_pair: bool = (
        False  # whether the experts' `up` and `down` can share a launch of `sm90_persistent_gemm`
    )
    disabled: frozenset[str] = frozenset()  # the kernels that must not run it

    def allows(self, tile: AnyTile) -> bool:
        """Whether a tuned tile may be used. A persistent tile's split-K needs the fused launch."""
        needs_pair = isinstance(tile, PersistentTile) and tile.split_k > 1
        return tile.kernel not in self.disabled and (self.can_pair or not needs_pair)

    @property
    def key(self) -> str:
        """Its name in a table of tuned tiles."""
        form = self.form
        words = [f"{form.format}/{min(form.group_size, form.k)}", f"{form.n}x{form.k}"]
        flags = {"gated": form.gated, "zeros": form.zeros, "act-order": form.scattered}
        words += [flag for flag, is_set in flags.items() if is_set]
        if self.num_experts > 1:
            words.append(f"{'down' if self.down else 'up'} {self.top_k} of {self.num_experts}")
        return " ".join(words)

    @property
    def rows(self) -> int:
        return self.form.strips * STRIP

    @property
    def picks(self) -> int:
        """The routes that one program of `moe_gemv` sums, padded as it pads them."""
        return next_power_of_2(self.top_k) if self.down else 1

    def routes_per_expert(self, num_tokens: int) -> float:
        return num_tokens * self.top_k / self.num_experts

    def busiest(self, num_tokens: int) -> float:
        """A count of routes that few experts exceed under uniform routing."""
        mean = self.routes_per_expert(num_tokens)
        return mean + 2 * math.sqrt(mean * (1 - self.top_k / self.num_experts))


def bucket(num_tokens: int) -> int:
    """The nearest power of two. Counts that share one share their tiles, and so their kernels."""
    return min(1 << round(math.log2(max(num_tokens, 1))), MAX_BUCKET)


@functools.cache
def choose_tile(problem: Problem, tokens: int, device: torch.device, dtype: torch.dtype) -> AnyTile:
    """The tile for a `bucket` of tokens: a tuned one if it may be used, else the heuristic one."""
    if dtype.itemsize == 2:  # Tiles are tuned for 16-bit activations.
        usable = functools.partial(_is_usable, problem)
        if text := tuned_tiles(device).find(problem.key, tokens, usable):
            return from_text(text)
    return rule_of_thumb(problem, tokens, device, dtype)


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


def rule_of_thumb(
    problem: Problem, tokens: int, device: torch.device, dtype: torch.dtype
) -> AnyTile:
    """The Hopper rules follow the timings of benchmarks/kernels/tiles.py on an H100."""
    form, busiest = problem.form, problem.busiest(tokens)
    if form.scattered or dtype.itemsize > 2:
        return GroupedTile(16 if busiest <= 16 else 32, 64, 64, num_stages=2)
    few = tokens == 1 or (tokens <= 8 and problem.routes_per_expert(tokens) <= 0.5)
    few = few and problem.picks <= 16 and GemvTile.kernel not in problem.disabled
    if nvidia_arch(device) != 90:
        stages = 4 if nvidia_arch(device) else 2  # an MI300X has only 64 KiB of shared memory
        if few:
            warps = 4 if problem.picks <= 8 else 8
            return GemvTile(16, 64, max(1, 4 // problem.picks), warps, stages)
        height = next((height for height in (16, 32, 64) if busiest <= height), 128)
        block_n, warps = 64 if height < 64 else 128, 4 if height < 128 else 8
        return GroupedTile(height, block_n, 64, warps, min(stages, 3), group_m=8)
    suits = _suits_turns(problem, tokens, num_sms(device))
    if suits and PersistentTile.kernel not in problem.disabled:
        height = (
            sm90_persistent_gemm.LOW
            if busiest <= sm90_persistent_gemm.LOW
            else sm90_persistent_gemm.TALL
        )
        return PersistentTile(height, split_k=_parts_of_down(problem, tokens))
    if few:
        return _token_tile(problem, tokens, num_sms(device))
    return _tile(problem, tokens, num_sms(device))


def _suits_turns(problem: Problem, tokens: int, processors: int) -> bool:
    """`sm90_persistent_gemm` needs enough items to keep the processors busy."""
    form, spans = problem.form, -(-problem.rows // sm90_persistent_gemm.BLOCK_N)
    if problem.num_experts == 1:
        if Format(form.format).bits == 8:  # a step reads twice as much in the same time
            return tokens * spans >= 20 * processors or (tokens > 8 and 3 * spans >= processors)
        return tokens * spans >= 56 * processors
    # `up` and `down` share a launch only if they choose alike, so only what they share counts.
    narrow, busiest = min(form.n, form.k), problem.busiest(tokens)
    touched = problem.num_experts * (1 - (1 - problem.top_k / problem.num_experts) ** tokens)
    items = touched * -(-narrow // sm90_persistent_gemm.BLOCK_N) * max(1, busiest // 64)
    parts = _parts_of_down(problem, tokens)
    return (tokens >= 4 or parts >= 4) and items * parts >= 0.45 * processors


def _parts_of_down(problem: Problem, tokens: int) -> int:
    """Cutting K paid for Mixtral's 14336 columns, and not for gpt-oss's 2880."""
    width = problem.form.k if problem.down else problem.form.n
    if not problem.can_pair or problem.num_experts == 1 or problem.busiest(tokens) > 48:
        return 1
    return 4 if width >= 8192 else 2 if width >= 4096 else 1


def _token_tile(problem: Problem, tokens: int, processors: int) -> GemvTile:
    form, picks = problem.form, problem.picks
    programs = tokens * (1 if problem.down else problem.top_k) * form.strips
    block_k = 128 if form.format != "plain" else 64
    if programs <= 2 * processors and form.k * picks >= 4096 and Format(form.format).bits == 4:
        return GemvTile(16, 256, max(1, 8 // picks), 8, late_pdl=True)  # few programs: long strides
    strips = 2 if programs > 9 * processors and picks <= 4 and not problem.down else 1
    return GemvTile(16 * strips, block_k, max(1, 4 // picks), 4 if picks <= 8 else 8, late_pdl=True)


def _tile(problem: Problem, tokens: int, processors: int) -> GroupedTile:
    form, dense, busiest = problem.form, problem.num_experts == 1, problem.busiest(tokens)
    experts = min(problem.num_experts, tokens * problem.top_k)
    if dense:  # lower tiles than the tokens would fill, while that is needed to fill the GPU
        fitting = (
            h for h in (128, 64) if h <= tokens and tokens // h * problem.rows >= 96 * processors
        )
        block_m, extra_m = next(fitting, 64 if tokens > 64 else 32 if tokens > 16 else 16), 0
    else:
        block_m, extra_m = next((h for h in _HEIGHTS if busiest <= 1.06 * sum(h)), (128, 0))
        if form.k <= 512 and block_m > 64:  # writing the output dominates: more programs hide it
            block_m, extra_m = 64, 32
    height = block_m + extra_m
    blocks = experts * math.ceil(busiest / height / 1.06) * problem.rows // 64
    wide = height > 64 or (blocks >= 8 * processors and form.format != "plain")
    tile = GroupedTile(block_m, 128 if wide else 64, 128, 4, 3 if wide else 4, extra_m)
    if height > 16 and wide:
        tile = replace(tile, block_k=64, num_stages=4)
    if height >= 64:
        tile = replace(tile, tail_m=0 if dense else block_m // 4, group_m=8 if height >= 128 else 1)
    if form.k <= 512 and blocks >= 32 * processors and height <= 96:
        spans = -(-problem.rows // tile.block_n)
        return replace(tile, num_stages=3, tail_m=0, n_tiles=math.gcd(spans, 8))
    # Four-bit weights need more programs than 16-bit ones to keep as many bytes in flight.
    most = processors * (1 if form.format == "plain" else 4 if height == 16 else 2.5)
    splits = (n for n in (8, 4, 2) if blocks * n <= most and form.k >= 512 * n)
    return (
        tile
        if wide or extra_m
        else replace(tile, split_k=next(splits, 1), prefetch=dense and form.format != "plain")
    )


@functools.cache
def tuned_tiles(device: torch.device) -> tuned.TunedTiles:
    """The shipped and the user's tiles for a device, read once."""
    if device.type != "cuda":
        return tuned.TunedTiles(device.type)
    user_path = tuned.cache_path(torch.cuda.get_device_name(device))
    return tuned.TunedTiles(arch_name(device), user_path)


def arch_name(device: torch.device) -> str:
    """The name of a GPU's architecture, such as sm_90 or gfx942."""
    if arch := nvidia_arch(device):
        return f"sm_{arch}"
    return str(torch.cuda.get_device_properties(device).gcnArchName).split(":")[0]
