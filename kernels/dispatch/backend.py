"""The one door to the kernels: layers get every operation from a `Backend`."""

import importlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from nibble.configs.gpus import Gpu, architecture
from nibble.kernels.attention import paged
from nibble.kernels.dispatch.machine import Machine, aiter_switches, detect
from nibble.kernels.dispatch.probe import Probe, probe_experts, probe_linear, probe_mlp
from nibble.kernels.dispatch.selection import Choice, Layer, Options, check_wanted, choose_kernel
from nibble.kernels.dispatch.self_check import Case, SelfCheck
from nibble.kernels.elementwise import gates, norm
from nibble.kernels.moe import router as routing
from nibble.kernels.recurrent import conv, delta, gated_norm, mamba
from nibble.kernels.reference import attention as reference_attention
from nibble.kernels.reference import conv as reference_conv
from nibble.kernels.reference import delta as reference_delta
from nibble.kernels.reference import gated_norm as reference_gated_norm
from nibble.kernels.reference import gates as reference_gates
from nibble.kernels.reference import mamba as reference_mamba
from nibble.kernels.reference import matmul as reference_matmul
from nibble.kernels.reference import norm as reference_norm
from nibble.kernels.reference import routing as reference_routing
from nibble.kernels.reference import sampling as reference_sampling
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.sampling import sample
from nibble.kernels.specs import (
    Attention,
    AttentionMetadata,
    Convolution,
    DeltaRule,
    FeedForward,
    GatedNorm,
    Mamba,
    RecurrentMetadata,
    Router,
)
from nibble.kernels.weight import QuantWeight

CPU = torch.device("cpu")
_MODULES = {"aiter": "aiter", "native": "native.layers", "dequant": "dequant.layers"}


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

    Matrix kernels are chosen for `machine`, which by default is the one that `device` is in, and
    never among the `failed`. With `checking`, layers are entered in `self_check` as they are built.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        moe_backend: str = "auto",
        triton: bool | None = None,
        *,
        emulate_activations: bool = False,
        fp8_cache: bool = False,
        failed: Mapping[str, str] | None = None,
        machine: Machine | None = None,
        checking: bool = False,
    ) -> None:
        self.device, self.dtype = device, dtype
        self.triton = device.type == "cuda" if triton is None else triton
        self.options = Options(moe_backend, emulate_activations, aiter_switches(), failed or {})
        self.machine = machine or self._detect()
        fnuz = self.machine.gpu.arch.name == "gfx942"
        fp8 = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
        self.cache_dtype = fp8 if fp8_cache else None  # for `CacheSpec.dtype`
        self.checking, self.self_check = checking, SelfCheck(self.machine)
        self.workspace = Workspace(device)
        self._choices: dict[Layer, Choice] = {}

    @property
    def capturable(self) -> bool:
        """Whether the layers built so far never wait for the device, as a CUDA graph requires."""
        waits = any(choice.kernel == "reference" for choice in self._choices.values())
        return self.device.type == "cuda" and self.triton and not waits

    def check_wanted(self) -> None:
        """Raise KernelError if the user's kernel cannot run here, whatever the checkpoint."""
        check_wanted(self.machine, self.options)

    def choices(self) -> list[str]:
        """For the log: the kernel that each scheme runs on and why, one line for each."""
        return sorted(set(map(str, self._choices.values())))

    def linear(
        self, weights: Sequence[QuantWeight], biases: Sequence[Tensor | None] | None = None
    ) -> Dense:
        """The outputs of several weights on one input, side by side. They may differ in format."""
        choice = self._choose(Layer.linear(weights, self.dtype))
        arguments = weights, biases or [None] * len(weights), self.dtype
        if choice.kernel == "reference":
            return reference_matmul.Linear(*arguments, round_activations=choice.rounds)
        probe = partial(probe_linear, *arguments, choice.rounds)
        return self._build(choice, "Linear", arguments, probe)

    def mlp(self, spec: FeedForward) -> Dense:
        choice = self._choose(Layer.feed_forward(spec, False, self.dtype))
        if choice.kernel == "reference":
            return reference_matmul.MLP(spec, self.dtype, round_activations=choice.rounds)
        probe = partial(probe_mlp, spec, self.dtype, choice.rounds)
        return self._build(choice, "MLP", (spec, self.dtype), probe)

    def experts(
        self, spec: FeedForward, held: Sequence[int], num_experts: int, top_k: int = 1
    ) -> Experts:
        """`held` names the expert of each of the stacked weights, out of `num_experts`.

        `top_k` is for the self-check, which routes as the model will.
        """
        choice = self._choose(Layer.feed_forward(spec, True, self.dtype))
        if choice.kernel == "reference":
            return reference_matmul.Experts(spec, held, self.dtype, round_activations=choice.rounds)
        probe = partial(probe_experts, spec, held, num_experts, top_k, self.dtype, choice.rounds)
        return self._build(choice, "Experts", (spec, held, num_experts, self.dtype), probe)

    def _build(
        self, choice: Choice, kind: str, arguments: tuple[Any, ...], probe: Callable[[], Probe]
    ) -> Any:
        """The kernel's layer. The first of each shape becomes a case of the self-check."""
        shape, cases = (choice.kernel, outline(arguments)), self.self_check.cases
        answer = probe() if self.checking and shape not in cases else None
        with self.self_check.blaming(choice):
            layer = layer_class(choice.kernel, kind)(*arguments, self.workspace)
        if answer:
            cases[shape] = Case(choice, layer, answer)
        return layer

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

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate), both [T, width]. The gate's rows may be strided."""
        return (gates if self.triton else reference_gates).sigmoid_gate(x, gate)

    def add_shared(
        self, routed: Tensor, shared: Tensor, x: Tensor, gate_weight: Tensor | None
    ) -> Tensor:
        """routed + sigmoid(x @ gate_weight) * shared, all [T, hidden]; with no weight, the sum."""
        return (gates if self.triton else reference_gates).add_shared(
            routed, shared, x, gate_weight
        )

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """Each token's experts, int32 [T, top_k], and their weights, float32 [T, top_k]."""
        if self.triton:
            return routing.route(x, router, self.workspace)
        return reference_routing.route(x, router)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        paging: AttentionMetadata,
        spec: Attention,
    ) -> Tensor:
        """Norm and turn q and k, write k and v to the cache, and attend: [T, heads * head_dim].

        q [T, heads, head_dim], k and v [T, kv_heads, head_dim] may be views of one projection's
        output, and may be overwritten. Padding tokens give finite rows.
        """
        if self.triton:
            return paged.attend(q, k, v, cache, paging, spec, self.workspace)
        return reference_attention.attend(q, k, v, cache, paging, spec)

    def attend_latent(
        self, q: Tensor, latent: Tensor, cache: Tensor, paging: AttentionMetadata, spec: Attention
    ) -> Tensor:
        """MLA with its up-projections absorbed: [T, heads, rank].

        q [T, heads, rank + rope] and latent [T, rank + rope] have their last channels turned. The
        latent is cached, and serves every head whole as the key and up to `rank` as the value.
        """
        if self.triton:
            return paged.attend_latent(q, latent, cache, paging, spec, self.workspace)
        return reference_attention.attend_latent(q, latent, cache, paging, spec)

    def sample(
        self,
        logits: Tensor,
        rows: Tensor,
        lengths: Tensor,
        masks: Tensor | None,
        settings: Tensor,
        token_state: Tensor,
    ) -> Tensor:
        """Sample a token, int32 [S], from each row of logits. See `kernels/sampling/sample.py`."""
        kernel = sample if self.triton else reference_sampling
        return kernel.sample(logits, rows, lengths, masks, settings, token_state)

    def convolve(
        self, x: Tensor, tail: Tensor, recurrence: RecurrentMetadata, spec: Convolution
    ) -> Tensor:
        """The causal convolution and SiLU of x [T, channels], whose rows may be strided.

        `tail` [slots, taps - 1, channels] keeps each sequence's last inputs, the oldest first.
        """
        return (conv if self.triton else reference_conv).convolve(x, tail, recurrence, spec)

    def mamba(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        state: Tensor,
        recurrence: RecurrentMetadata,
        spec: Mamba,
    ) -> Tensor:
        """Mamba-2's scan: [T, heads * head_dim], in float32 where x is float16.

        x [T, heads, head_dim], b and c [T, groups, state_dim] and dt [T, heads] may be views;
        `state` is [slots, heads, head_dim, state_dim].
        """
        return (mamba if self.triton else reference_mamba).scan(
            x, b, c, dt, state, recurrence, spec
        )

    def gated_norm(
        self, x: Tensor, z: Tensor, spec: GatedNorm, squares: Tensor | None = None
    ) -> Tensor:
        """The norm of x [T, width], gated by z [T, width], in z's dtype. Rows may be strided.

        Where a group spans ranks, `squares` is the sum over the ranks of `gated_squares`.
        """
        return (gated_norm if self.triton else reference_gated_norm).gated_norm(x, z, spec, squares)

    def gated_squares(self, x: Tensor, z: Tensor, spec: GatedNorm) -> Tensor:
        """This rank's part of each group's sum of squares: float32 [T, num_groups]."""
        return (gated_norm if self.triton else reference_gated_norm).gated_squares(x, z, spec)

    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        a: Tensor,
        b: Tensor,
        state: Tensor,
        recurrence: RecurrentMetadata,
        spec: DeltaRule,
    ) -> Tensor:
        """The gated delta rule, [T, heads * value_dim]; `state` is updated in place.

        q, k [T, key_heads, key_dim], v [T, heads, value_dim] and a, b [T, heads] may be views of
        wider rows. state is float32 [slots, heads, value_dim, key_dim].
        """
        rule = delta.delta_rule if self.triton else reference_delta.delta_rule
        return rule(q, k, v, a, b, state, recurrence, spec)


def layer_class(kernel: str, kind: str) -> Any:
    """A kernel's Linear, MLP or Experts. On the meta device they only count their bytes."""
    return getattr(importlib.import_module(f"nibble.kernels.gemm.{_MODULES[kernel]}"), kind)


def outline(value: Any) -> Hashable:
    """What sets a layer's arguments apart, but for the numbers in them."""
    if isinstance(value, QuantWeight):
        return value.kind, value.codes.shape
    if isinstance(value, FeedForward):
        return outline(list(vars(value).values()))
    if isinstance(value, Sequence):
        return tuple(outline(item) for item in value)
    return type(value).__name__ if isinstance(value, Tensor | int) else value
