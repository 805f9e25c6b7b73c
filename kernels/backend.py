"""The one door to the kernels: layers get every operation from a `Backend`."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from nibble.configs.gpus import Gpu, architecture
from nibble.kernels import norm, routing
from nibble.kernels.attention import paged
from nibble.kernels.machine import Machine, aiter_switches, detect
from nibble.kernels.reference import attention as reference_attention
from nibble.kernels.reference import matmul as reference_matmul
from nibble.kernels.reference import norm as reference_norm
from nibble.kernels.reference import routing as reference_routing
from nibble.kernels.selection import Choice, Layer, Options, check_wanted, choose_kernel
from nibble.kernels.specs import Attention, FeedForward, Paging, Router
from nibble.kernels.weight import QuantWeight

CPU = torch.device("cpu")
_MODULES = {
    "aiter": "aiter",
    "native": "native.layers",
    "dequant": "dequant.layers",
    "reference": "reference.matmul",
}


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
    """Triton kernels on a GPU and their torch twins on the CPU, unless `triton` says otherwise.

    Matrix kernels are chosen for `machine`, which by default is the one that `device` is in.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        moe_backend: str = "auto",
        triton: bool | None = None,
        *,
        emulate_activations: bool = False,
        failed: Mapping[str, str] | None = None,
        machine: Machine | None = None,
    ) -> None:
        self.device, self.dtype = device, dtype
        self.triton = device.type == "cuda" if triton is None else triton
        self.options = Options(moe_backend, emulate_activations, aiter_switches(), failed or {})
        self.machine = machine or self._detect()
        self._choices: dict[Layer, Choice] = {}
        check_wanted(self.machine, self.options)

    @property
    def capturable(self) -> bool:
        """Whether the layers built so far never wait for the device, as a CUDA graph requires."""
        waits = any(choice.kernel == "reference" for choice in self._choices.values())
        return self.device.type == "cuda" and self.triton and not waits

    def choices(self) -> list[str]:
        """For the log: the kernel that each scheme runs on and why, one line for each."""
        return sorted(set(map(str, self._choices.values())))

    def linear(
        self, weights: Sequence[QuantWeight], biases: Sequence[Tensor | None] | None = None
    ) -> Dense:
        """The outputs of several weights on one input, side by side. They may differ in format."""
        choice = self._choose(Layer.linear(weights, self.dtype))
        biases = biases or [None] * len(weights)
        return _layers(choice).Linear(weights, biases, self.dtype, **_rounding(choice))

    def mlp(self, spec: FeedForward) -> Dense:
        choice = self._choose(Layer.feed_forward(spec, False, self.dtype))
        return _layers(choice).MLP(spec, self.dtype, **_rounding(choice))

    def experts(self, spec: FeedForward, held: Sequence[int], num_experts: int) -> Experts:
        """`held` names the expert of each of the stacked weights, out of `num_experts`."""
        choice = self._choose(Layer.feed_forward(spec, True, self.dtype))
        if choice.kernel == "reference":
            return reference_matmul.Experts(spec, held, self.dtype, **_rounding(choice))
        return _layers(choice).Experts(spec, held, num_experts, self.dtype)

    def _choose(self, layer: Layer) -> Choice:
        if layer not in self._choices:
            self._choices[layer] = choose_kernel(layer, self.machine, self.options)
        return self._choices[layer]

    def _detect(self) -> Machine:
        machine = detect(self.device if self.triton else CPU, self.options.allows_aiter)
        if self.triton and self.device.type != "cuda":
            return replace(machine, gpu=Gpu("Triton's interpreter", architecture("interpreter")))
        return machine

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


def _layers(choice: Choice) -> Any:
    return importlib.import_module(f"nibble.kernels.{_MODULES[choice.kernel]}")


def _rounding(choice: Choice) -> dict[str, Any]:
    return {"round_activations": True} if choice.rounds and choice.kernel == "reference" else {}
