"""The tile for a product: the measured one where there is one, and otherwise a rule of thumb."""

import functools
import logging
import math
from dataclasses import dataclass

import torch

from nibble.configs import tiles as tuned
from nibble.kernels.dequant.layout import STRIP, Form
from nibble.kernels.dequant.tiles import AnyTile, Tile, TokenTile, from_text
from nibble.kernels.launch import nvidia_arch
from nibble.kernels.weight import Format

logger = logging.getLogger(__name__)

MAX_BUCKET = 8192


@dataclass(frozen=True)
class Problem:
    """One weight's product, apart from the number of tokens."""

    form: Form
    num_experts: int = 1  # in the whole layer
    top_k: int = 1
    down: bool = False

    @property
    def key(self) -> str:
        """Its name in a table of tuned tiles."""
        form = self.form
        words = [f"{form.format}/{min(form.group_size, form.k)}", f"{form.n}x{form.k}"]
        words += [flag for flag in ("gated", "zeros", "scattered") if getattr(form, flag)]
        if self.num_experts > 1:
            words.append(f"{'down' if self.down else 'up'} {self.top_k} of {self.num_experts}")
        return " ".join(words)

    @property
    def rows(self) -> int:
        return self.form.strips * STRIP

    @property
    def picks(self) -> int:
        """The routes that one program of `by_token` sums, padded as it pads them."""
        return 1 << (self.top_k - 1).bit_length() if self.down else 1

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
def choose_tile(problem: Problem, tokens: int, device: torch.device, itemsize: int) -> AnyTile:
    """`tokens` is a `bucket`."""
    text = _table(device).get(problem.key, {}).get(str(tokens)) if itemsize == 2 else None
    if text is not None:
        try:
            return from_text(text)
        except (ValueError, LookupError, TypeError, AttributeError):
            logger.warning("Ignoring the tuned tile %r. Run `nibble tune` to replace it", text)
    return rule_of_thumb(problem, tokens, device, itemsize)


def rule_of_thumb(problem: Problem, tokens: int, device: torch.device, itemsize: int) -> AnyTile:
    form = problem.form
    if form.scattered or itemsize > 2:
        return Tile(16 if problem.busiest(tokens) <= 16 else 32, 64, 64, stages=2)
    if tokens == 1 or (tokens <= 8 and problem.routes_per_expert(tokens) <= 0.5):
        return _token_tile(problem, tokens, device)
    if nvidia_arch(device) != 90:  # modest enough for the 64 KiB of shared memory of an MI300X
        height = next((h for h in (16, 32, 64) if problem.busiest(tokens) <= h), 128)
        return Tile(height, 64 if height < 64 else 128, 64, 4 if height < 128 else 8, 2, band=8)
    return _hopper_tile(problem, tokens, device)


def _token_tile(problem: Problem, tokens: int, device: torch.device) -> TokenTile:
    bits, picks = Format(problem.form.format).bits, problem.picks
    split_k = max(1, 4 // picks)
    roomy = nvidia_arch(device) == 90 and picks <= 8
    block_k = 128 if bits < 16 and roomy else 64
    return TokenTile(16, block_k, split_k, 4 if picks <= 8 else 8, 3 if roomy else 2)


def _hopper_tile(problem: Problem, tokens: int, device: torch.device) -> Tile:
    busiest = problem.busiest(tokens)
    if busiest <= 16:
        return Tile(16, 64, 128, 4, 4)
    if busiest <= 32:
        return Tile(32, 64, 128, 4, 4)
    if busiest <= 96:
        return Tile(64, 128, 64, 4, 4, short_m=16)
    return Tile(128, 128, 64, 4, 4, short_m=32, band=8)


@functools.cache
def _table(device: torch.device) -> tuned.Table:
    if device.type != "cuda":
        return {}
    return tuned.load(f"sm_{nvidia_arch(device)}", torch.cuda.get_device_name(device))
