"""The one door to the kernels: layers get every operation from a `Backend`."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from nibble.kernels import norm, routing
from nibble.kernels.attention import paged
from nibble.kernels.dequant import layers as dequant
from nibble.kernels.reference import attention as reference_attention
from nibble.kernels.reference import matmul as reference_matmul
from nibble.kernels.reference import norm as reference_norm
from nibble.kernels.reference import routing as reference_routing
from nibble.kernels.selection import Choice, choose_kernel
from nibble.kernels.specs import Attention, FeedForward, Paging, Router
from nibble.kernels.weight import Format, QuantWeight, Scheme


class Dense(Protocol):
    nbytes: int

    def __call__(self, x: Tensor) -> Tensor:
        """[T, K] to [T, N]. The rows of `x` may be strided."""


class Experts(Protocol):
    nbytes: int

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum [T, hidden] over those of a token's experts that are held here.

        x [T, hidden]; ids int32 [T, top_k], distinct in a row; weights float32 [T, top_k].
        """


class Backend:
    """Triton kernels on a GPU and their torch twins on the CPU, unless `triton` says otherwise."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        moe_backend: str = "auto",
        triton: bool | None = None,
    ) -> None:
        self.device, self.dtype, self.moe_backend = device, dtype, moe_backend
        self.triton = device.type == "cuda" if triton is None else triton
        self._choices: dict[tuple[str, Scheme], Choice] = {}
        choose_kernel(Scheme(Format.PLAIN), self.triton, moe_backend)  # fails before any loading

    @property
    def capturable(self) -> bool:
        """Whether the layers built so far never wait for the device, as a CUDA graph requires."""
        on_triton = all(choice.kernel == "dequant" for choice in self._choices.values())
        return self.device.type == "cuda" and self.triton and on_triton

    def choices(self) -> list[str]:
        """For the log: the kernel that each scheme runs on and why, one line for each."""
        return [f"{part}: {choice}" for (part, _), choice in self._choices.items()]

    def linear(
        self, weights: Sequence[QuantWeight], biases: Sequence[Tensor | None] | None = None
    ) -> Dense:
        """The outputs of several weights on one input, side by side. They may differ in format."""
        kind = dequant.Linear if self._packs("Linear layers", weights) else reference_matmul.Linear
        return kind(weights, biases or [None] * len(weights), self.dtype)

    def mlp(self, spec: FeedForward) -> Dense:
        packs = self._packs("Linear layers", (spec.gate, spec.up, spec.down))
        return (dequant.MLP if packs else reference_matmul.MLP)(spec, self.dtype)

    def experts(self, spec: FeedForward, held: Sequence[int], num_experts: int) -> Experts:
        """`held` names the expert of each of the stacked weights, out of `num_experts`."""
        if self._packs("Experts", (spec.gate, spec.up, spec.down)):
            return dequant.Experts(spec, held, num_experts, self.dtype)
        return reference_matmul.Experts(spec, held, self.dtype)

    def _packs(self, part: str, weights: Sequence[QuantWeight | None]) -> bool:
        for scheme in dict.fromkeys(weight.scheme for weight in weights if weight is not None):
            choice = choose_kernel(scheme, self.triton, self.moe_backend)
            self._choices[part, scheme] = choice
        return choice.kernel == "dequant"

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """The norm of x [T, width]; or, in place, `residual += x * scale` and the norm of that."""
        return (norm.rms_norm if self.triton else reference_norm.rms_norm)(
            x, weight, eps, residual, scale
        )

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """Each token's experts, int32 [T, top_k], and their weights, float32 [T, top_k]."""
        return (routing.route if self.triton else reference_routing.route)(x, router)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, paging: Paging, spec: Attention
    ) -> Tensor:
        """Norm and turn q and k, write k and v to the cache, and attend: [T, heads * head_dim].

        q [T, heads, head_dim], k and v [T, kv_heads, head_dim] may be views of one projection's
        output, and may be overwritten. Padding tokens give finite rows.
        """
        return (paged.attend if self.triton else reference_attention.attend)(
            q, k, v, cache, paging, spec
        )

    def attend_latent(
        self, q: Tensor, latent: Tensor, cache: Tensor, paging: Paging, spec: Attention
    ) -> Tensor:
        """MLA with its up-projections absorbed: [T, heads, rank].

        q [T, heads, rank + rope] and latent [T, rank + rope] have their last channels turned. The
        latent is cached, and serves every head whole as the key and up to `rank` as the value.
        """
        attend = paged.attend_latent if self.triton else reference_attention.attend_latent
        return attend(q, latent, cache, paging, spec)
