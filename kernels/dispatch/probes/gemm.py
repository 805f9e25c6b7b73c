"""The probes of linear layers, MLPs and experts: a few tokens and the reference's output for them.

The output is computed while the layer loads, from its real weights as they were read. So it owes
nothing to any repacking.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from nibble.kernels.dispatch.probes.case import Case, StepLimits
from nibble.kernels.dispatch.selection import Choice
from nibble.kernels.reference import matmul as reference
from nibble.kernels.runtime.launch import cdiv
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import QuantWeight

NUM_TOKENS = 11  # Larger batches repeat these, with a period that no tile has.
NUM_EXPERTS = 8  # The tokens are routed to about this many, or to top_k.
ROWS_AT_ONCE = 8192  # The reference dequantizes what it multiplies by, and lm_head is large.
MAX_OUTPUTS = 1 << 26  # The most in one batch. lm_head never gets all of a step's tokens.


@dataclass(frozen=True)
class Example:
    """A layer's arguments and the reference's output, each with a row for each token."""

    inputs: tuple[Tensor, ...]
    expected: Tensor

    def batch(self, num_tokens: int) -> tuple[Tensor, ...]:
        rows = self._rows(num_tokens)
        return tuple(tensor[rows] for tensor in self.inputs)

    def error(self, layer: Callable[..., Tensor], num_tokens: int) -> float:
        """Relative L2 distance from the reference, in batches of this size. It may be NaN."""
        total = num_tokens * cdiv(NUM_TOKENS, num_tokens)
        starts, inputs = range(0, total, num_tokens), self.batch(total)
        # A view into the middle may be aligned differently, and would compile another kernel.
        batches = ([tensor[at : at + num_tokens].clone() for tensor in inputs] for at in starts)
        got = torch.cat([layer(*batch) for batch in batches])
        expected = self.expected[self._rows(total)]
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            raise ValueError(f"its output is {got.dtype} {list(got.shape)}")
        # What the weights themselves spoil is no fault of the kernel's.
        spoiled = ~expected.isfinite().all(dim=1, keepdim=True)
        exact = expected.float().masked_fill_(spoiled, 0)
        difference = got.float().masked_fill_(spoiled, 0).sub_(exact)
        underflow = torch.finfo(got.dtype).tiny * got.numel() ** 0.5
        return float(difference.norm()) / (float(exact.norm()) + underflow)

    def _rows(self, count: int) -> Tensor:
        return torch.arange(count, device=self.expected.device) % NUM_TOKENS


@dataclass(frozen=True)
class GemmProbe:
    """Compares one built layer with its example."""

    choice: Choice
    layer: Any  # A kernel's Linear, MLP or Experts.
    example: Example
    unrounded: Example | None = None  # For the small batches that a rounding kernel does not round.
    num_experts: int = 1  # in the whole layer
    alike: WeakSet[Any] = field(default_factory=WeakSet)  # The model's other layers of this shape.

    @property
    def top_k(self) -> int:
        _, *routing = self.example.inputs
        return routing[0].shape[1] if routing else 1

    def example_for(self, size: int) -> Example:
        if self.unrounded and size <= self.layer.unrounded_tokens(self.top_k):
            return self.unrounded
        return self.example

    def cases(self, limits: StepLimits) -> Iterator[Case]:
        return map(self.case, self.sizes(limits))

    def sizes(self, limits: StepLimits) -> list[int]:
        """Each power of two of tokens, and the most. These meet every tile that will serve."""
        most, width = limits.max_tokens, self.example.expected.shape[1]
        sizes = sorted({*(1 << i for i in range(most.bit_length())), most})
        return [size for size in sizes if size == 1 or size * width <= MAX_OUTPUTS]

    def spread_batch(self, size: int, random: torch.Generator | None = None) -> tuple[Tensor, ...]:
        """A batch for timing: the example's tokens, routed evenly over all experts."""
        x, *routing = self.example.batch(size)
        if not routing:
            return (x,)
        scores = torch.rand(size, self.num_experts, device=x.device, generator=random)
        return x, scores.topk(self.top_k).indices.int(), routing[1]

    def case(self, size: int) -> Case:
        choice, launched = self.choice, self.layer.kernels_for(size, self.top_k)
        fast_paths = [path for path in choice.fast_paths if path.name in launched]
        only_fast_paths = fast_paths and len(fast_paths) == len(launched)
        return Case(
            tuple(fast_paths) if only_fast_paths else (*fast_paths, choice.kernel),
            choice.layer,
            f"{describe(choice)}, in a batch of {size}",
            lambda: self.layer(*self.example.batch(size)),
            partial(self.example_for(size).error, self.layer, size),
        )


def examples(choice: Choice, make: Callable[[bool], Example]) -> tuple[Example, Example | None]:
    """A `GemmProbe`'s examples. `make` is told whether to round activations."""
    example = make(choice.rounds_activations)
    return example, make(False) if choice.kernel.skips_small_batches else None


def describe(choice: Choice) -> str:
    """Name a layer and its sizes, for a failure's message."""
    assert choice.layer
    layer, part = choice.layer, "experts" if choice.layer.routed else "a linear layer"
    return f"{part} of {layer.scheme}, {layer.width} x {layer.hidden}"


def linear_example(
    weights: Sequence[QuantWeight],
    biases: Sequence[Tensor | None],
    dtype: torch.dtype,
    rounds: bool,
) -> Example:
    x, outputs = _tokens(weights[0], dtype), []
    for weight, bias in zip(weights, biases, strict=True):
        for start in range(0, weight.n, ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            part = [weight.rows(rows)], [None if bias is None else bias[rows]]
            outputs.append(reference.Linear(*part, dtype, round_activations=rounds)(x))
    return Example((x,), torch.cat(outputs, dim=1))


def mlp_example(spec: FeedForward, dtype: torch.dtype, rounds: bool) -> Example:
    x = _tokens(spec.up, dtype)
    return Example((x,), reference.MLP(spec, dtype, round_activations=rounds)(x))


def experts_example(
    spec: FeedForward,
    local_experts: Sequence[int],
    num_experts: int,
    top_k: int,
    dtype: torch.dtype,
    rounds: bool,
) -> Example:
    """Route a few tokens to some of the experts, and compute the reference's output.

    The experts are spread over the stack and include its last, where offsets overflow first.
    """
    step = max(1, len(local_experts) // max(NUM_EXPERTS, top_k))
    some = slice((len(local_experts) - 1) % step, None, step)
    pool = list(local_experts[some])
    elsewhere = sorted(set(range(num_experts)) - set(local_experts))
    pool += elsewhere[: max(1, top_k - len(pool))]
    random = torch.Generator().manual_seed(1)
    picks = torch.rand(NUM_TOKENS, len(pool), generator=random).argsort()[:, :top_k]
    topk_weights = torch.randn(NUM_TOKENS, top_k, generator=random).softmax(1)
    x = _tokens(spec.up, dtype)
    inputs = x, torch.tensor(pool, dtype=torch.int32)[picks].to(x.device), topk_weights.to(x.device)
    layer = reference.Experts(
        _some_experts(spec, some), local_experts[some], dtype, round_activations=rounds
    )
    return Example(inputs, layer(*inputs))


def _some_experts(spec: FeedForward, some: slice) -> FeedForward:
    parts = vars(spec).items()
    weights = {name: part.expert(some) for name, part in parts if isinstance(part, QuantWeight)}
    biases = {name: part[some] for name, part in parts if isinstance(part, Tensor)}
    return replace(spec, **weights, **biases)  # type: ignore[arg-type]


def _tokens(weight: QuantWeight, dtype: torch.dtype) -> Tensor:
    x = torch.randn(NUM_TOKENS, weight.k, generator=torch.Generator().manual_seed(0))
    return x.to(dtype).to(weight.codes.device)
