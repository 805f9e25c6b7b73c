"""A few tokens and the reference's answer to them, with which a kernel's layer can be tried.

The answer is computed from the weights as they were read, so it owes nothing to any repacking.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibble.kernels.reference import matmul as reference
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import QuantWeight

NUM_TOKENS = 11  # larger batches repeat these, with a period that no tile has
NUM_EXPERTS = 8  # about this many are routed to, or top_k
ROWS_AT_ONCE = 8192  # the reference expands what it multiplies by, and an output head is large


@dataclass(frozen=True)
class Probe:
    inputs: tuple[Tensor, ...]  # a layer's arguments, each with a row for each token
    expected: Tensor

    def batch(self, num_tokens: int) -> tuple[Tensor, ...]:
        rows = self._rows(num_tokens)
        return tuple(tensor[rows] for tensor in self.inputs)

    def error(self, layer: Callable[..., Tensor], num_tokens: int) -> float:
        """Relative L2 distance from the reference, in batches of this size. It may be NaN."""
        total = num_tokens * -(-NUM_TOKENS // num_tokens)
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


def probe_linear(
    weights: Sequence[QuantWeight],
    biases: Sequence[Tensor | None],
    dtype: torch.dtype,
    rounds: bool,
) -> Probe:
    x, outputs = _tokens(weights[0], dtype), []
    for weight, bias in zip(weights, biases, strict=True):
        for start in range(0, weight.n, ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            part = [weight.rows(rows)], [None if bias is None else bias[rows]]
            outputs.append(reference.Linear(*part, dtype, round_activations=rounds)(x))
    return Probe((x,), torch.cat(outputs, dim=1))


def probe_mlp(spec: FeedForward, dtype: torch.dtype, rounds: bool) -> Probe:
    x = _tokens(spec.up, dtype)
    return Probe((x,), reference.MLP(spec, dtype, round_activations=rounds)(x))


def probe_experts(
    spec: FeedForward,
    held: Sequence[int],
    num_experts: int,
    top_k: int,
    dtype: torch.dtype,
    rounds: bool,
) -> Probe:
    """The experts are spread over the stack and include its last, where offsets overflow first."""
    step = max(1, len(held) // max(NUM_EXPERTS, top_k))
    some = slice((len(held) - 1) % step, None, step)
    pool = list(held[some])
    elsewhere = sorted(set(range(num_experts)) - set(held))
    pool += elsewhere[: max(1, top_k - len(pool))]
    random = torch.Generator().manual_seed(1)
    picks = torch.rand(NUM_TOKENS, len(pool), generator=random).argsort()[:, :top_k]
    shares = torch.randn(NUM_TOKENS, top_k, generator=random).softmax(1)
    x = _tokens(spec.up, dtype)
    inputs = x, torch.tensor(pool, dtype=torch.int32)[picks].to(x.device), shares.to(x.device)
    layer = reference.Experts(
        _some_experts(spec, some), held[some], dtype, round_activations=rounds
    )
    return Probe(inputs, layer(*inputs))


def _some_experts(spec: FeedForward, some: slice) -> FeedForward:
    parts = vars(spec).items()
    weights = {name: part.expert(some) for name, part in parts if isinstance(part, QuantWeight)}
    biases = {name: part[some] for name, part in parts if isinstance(part, Tensor)}
    return replace(spec, **weights, **biases)  # type: ignore[arg-type]


def _tokens(weight: QuantWeight, dtype: torch.dtype) -> Tensor:
    x = torch.randn(NUM_TOKENS, weight.k, generator=torch.Generator().manual_seed(0))
    return x.to(dtype).to(weight.codes.device)
