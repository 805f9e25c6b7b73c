"""What the probes of operations other than GEMMs share.

They keep a layer's shapes and dtypes, and replace its parameters with random ones of ordinary size.
A checkpoint's own, such as a huge norm weight, could make correct 16-bit arithmetic look wrong.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar

import torch
from torch import Tensor

from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.case import Case, StepLimits
from nibble.kernels.dispatch.registry import Kernel


@dataclass(frozen=True)
class Step:
    """The sequences of a batch: each one's new tokens, and its length with them."""

    query_lens: tuple[int, ...]
    seq_lens: tuple[int, ...]
    padding: int = 0  # So many more tokens, and as many more sequences, as a CUDA graph has.
    run_len: int = 1  # That of a verify step, as `AttentionMetadata` or `RecurrentMetadata` has it.

    @property
    def decode_only(self) -> bool:
        return max(self.query_lens) == self.run_len == 1

    @property
    def num_real_tokens(self) -> int:
        return sum(self.query_lens)

    @property
    def num_tokens(self) -> int:
        return self.num_real_tokens + self.padding

    @property
    def query_start_loc(self) -> list[int]:
        return list(itertools.accumulate([0, *self.query_lens, *[0] * self.padding]))

    def __str__(self) -> str:
        kind = "decode" if self.decode_only else "verify" if self.run_len > 1 else "mixed"
        return f"a {kind} batch of {self.num_tokens}"


@dataclass(frozen=True)
class Call:
    """An operation with its inputs made."""

    launch: Callable[[Operations], object]
    # It runs the operation on copies of the inputs, and gives what to compare, a row at a time.
    results: Callable[[Operations], Sequence[Tensor]]


class Random:
    """Seeded random tensors on the operations' device, which leave torch's own seed alone."""

    def __init__(self, ops: Operations) -> None:
        self.device, self.dtype = ops.device, ops.dtype
        self._generator = torch.Generator(ops.device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None, std: float = 1.0) -> Tensor:
        values = torch.randn(shape, device=self.device, generator=self._generator)
        return (values * std).to(dtype or self.dtype)

    def like(self, tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return (self.normal(*tensor.shape, dtype=torch.float32, std=std) + mean).to(tensor.dtype)

    def like_optional(
        self, tensor: Tensor | None, mean: float = 0.0, std: float = 1.0
    ) -> Tensor | None:
        return None if tensor is None else self.like(tensor, mean, std)

    def ints(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


class OperationProbe(ABC):
    """One layer's use of an operation, as far as that decides which variants get compiled."""

    kernel: ClassVar[Kernel]  # The operation's first choice.

    @abstractmethod
    def __str__(self) -> str:
        """Its sizes, for a failure's message."""

    @abstractmethod
    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        """Make random inputs for a step."""

    def steps(self, limits: StepLimits) -> list[Step]:
        """One stream, then a padded decode batch, and then a padded mixed batch.

        The long sequence makes decode attention split its keys. The mixed batch has a new prompt,
        a decoding sequence and a prompt's later chunk, none of them a whole number of tiles.
        """
        long, short = (min(length, limits.max_context) for length in (2100, 450))
        prompt = max(min(301, short, limits.max_tokens // 2), 2)
        chunk = max(prompt * 4 // 9, 1)
        return [
            Step((1,), (long,)),
            Step((1, 1, 1), (1, short, min(37, short)), padding=1),
            Step((prompt, 1, chunk), (prompt, min(37, short), short), padding=2),
        ]

    def extra_steps(self, ops: Operations, limits: StepLimits) -> list[Step]:
        """The steps that are needed too because of the fast paths that `ops` has."""
        return []

    def kernels(self, ops: Operations, step: Step) -> tuple[Kernel, ...]:
        """The kernels that a step launches, with the fast paths first."""
        return (self.kernel,)

    def distance(self, got: Tensor, expected: Tensor) -> Tensor:
        """The root mean square of the rows' relative L2 distances, so that small rows count too."""
        got, expected = got.flatten(1).float(), expected.flatten(1).float()
        sizes = expected.norm(dim=1)
        floor = 0.01 * sizes.mean() + torch.finfo(torch.float32).tiny
        return ((got - expected).norm(dim=1) / (sizes + floor)).square().mean().sqrt()


@dataclass(frozen=True)
class BoundProbe:
    """An operation's probe with the backend whose kernels it compares with their torch twins."""

    probe: OperationProbe
    ops: Operations

    def cases(self, limits: StepLimits) -> Iterator[Case]:
        steps = *self.probe.steps(limits), *self.probe.extra_steps(self.ops, limits)
        return (self.case(step, limits.page_size) for step in steps)

    def case(self, step: Step, page_size: int) -> Case:
        call = cache(partial(self.probe.prepare, self.ops, step, page_size))

        def error() -> float:
            twin = Operations(self.ops.device, self.ops.dtype)
            pairs = zip(call().results(self.ops), call().results(twin), strict=True)
            return float(torch.stack([self.probe.distance(*pair) for pair in pairs]).max())

        kernels, description = self.probe.kernels(self.ops, step), f"{self.probe} in {step}"
        return Case(kernels, None, description, lambda: call().launch(self.ops), error)
