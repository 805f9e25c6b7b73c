"""The interface between layers and kernels: a model gets every operation from a `Backend`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from nibble.configs.gpus import Gpu, architecture
from nibble.kernels.dispatch import registry
from nibble.kernels.dispatch.machine import Machine, detect
from nibble.kernels.dispatch.offload import Offloader, stack_size
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes import gemm
from nibble.kernels.dispatch.probes.fetch import FetchProbe
from nibble.kernels.dispatch.probes.operation import BoundProbe, OperationProbe
from nibble.kernels.dispatch.problem import Layer, weights_of
from nibble.kernels.dispatch.registry import REFERENCE, Kernel
from nibble.kernels.dispatch.selection import (
    Choice,
    check_wanted,
    choose_gemm,
    choose_operation,
    read_options,
)
from nibble.kernels.dispatch.self_check import SelfCheck
from nibble.kernels.gemm.dequant.layers import Linear as DequantLinear
from nibble.kernels.reference import matmul as reference_matmul
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import QuantWeight

CPU = torch.device("cpu")
# The torch twins of these read lengths or ids on the host, which a CUDA graph cannot do.
_TWINS_SYNCHRONIZE = (
    registry.ATTENTION,
    registry.CACHE_ENTRIES,
    registry.INDEXER,
    registry.SPARSE_ATTENTION,
    registry.HOST_TABLE,
    registry.CONVOLUTION,
    registry.MAMBA,
    registry.DELTA_RULE,
    registry.SAMPLING,
    registry.FETCH_EXPERTS,
)


class Dense(Protocol):
    nbytes: int

    def __call__(self, x: Tensor) -> Tensor:
        """[T, K] to [T, N]. The rows of `x` may be strided."""


class Experts(Protocol):
    nbytes: int

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum [T, hidden] over those of a token's experts that are on this rank.

        x [T, hidden]; ids int32 [T, top_k], distinct in a row; weights float32 [T, top_k].
        """


class Backend(Operations):
    """Selects the kernels for one rank's model, and builds its GEMM layers on them.

    By default they are GPU kernels on a GPU and their torch twins on the CPU; `triton` overrules
    that. Selection is for `machine`, by default the one that `device` is in, and passes over the
    `failed`. With `checking`, each distinct layer leaves a probe in `self_check`.
    `before_experts` gets the backend and the arguments of `experts`, and may change `options`.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        moe_backend: str = "auto",
        triton: bool | None = None,
        *,
        disable_kernels: str = "",
        emulate_activations: bool = False,
        fp8_cache: bool = False,
        failed: Mapping[str, str] | None = None,
        machine: Machine | None = None,
        checking: bool = False,
        before_experts: Callable[..., None] = lambda *_: None,
    ) -> None:
        self._before_experts = before_experts
        self.triton = device.type == "cuda" if triton is None else triton
        self.options = read_options(moe_backend, disable_kernels, emulate_activations, failed)
        self.machine = machine or self._detect(device)
        self._operations = {
            first: choose_operation(first, self.machine, self.options)
            for first in registry.OPERATIONS
        }
        chosen = (k for c in self._operations.values() for k in (c.kernel, *c.fast_paths))
        super().__init__(device, dtype, chosen if self.triton else ())
        fnuz = self.machine.gpu.arch.name == "gfx942"
        self.fp8_dtype = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
        self.cache_dtype = self.fp8_dtype if fp8_cache else None  # For `CacheSpec.dtype`.
        self.checking, self.self_check = checking, SelfCheck(self.machine, device)
        self._gemms: dict[Layer, Choice] = {}
        self._declared: set[Kernel] = set()
        self.offloader: Offloader | None = None  # Set while a model loads with --cpu-offload-gb.

    @property
    def capturable(self) -> bool:
        """Whether the layers built so far never wait for the device, as a CUDA graph requires."""
        twins = self._declared - self.enabled
        waits = any(kernel in twins for kernel in _TWINS_SYNCHRONIZE) or any(
            choice.kernel is REFERENCE and (layer.routed or choice.rounds_activations)
            for layer, choice in self._gemms.items()
        )
        return self.device.type == "cuda" and self.triton and not waits

    def selected(self, kernel: Kernel) -> bool:
        """Whether selection chose an operation's kernel or fast path for `machine`."""
        return any(kernel in (c.kernel, *c.fast_paths) for c in self._operations.values())

    def check_wanted(self) -> None:
        """Raise KernelError if the user's kernel cannot run here, whatever the checkpoint."""
        check_wanted(self.machine, self.options)

    def choices(self) -> list[str]:
        """The log's lines: each GEMM scheme's kernel, and other operations that lost theirs."""
        return [*sorted(set(map(str, self._gemms.values()))), *map(str, self.degraded_operations())]

    def degraded_operations(self) -> list[Choice]:
        """The model's operations, other than GEMMs, for which a GPU's kernel was passed over."""
        if self.machine.gpu.arch.name == "cpu":
            return []
        used = (choice for first, choice in self._operations.items() if first in self._declared)
        return [choice for choice in used if choice.reasons]

    def declare(self, probe: OperationProbe) -> None:
        """Note that a layer will call an operation, so that the self-check covers its shape."""
        self._declared.add(probe.kernel)
        if self.checking and probe.kernel in self.enabled:
            self.self_check.probes.setdefault(shape_key(probe), BoundProbe(probe, self))

    def linear(
        self, weights: Sequence[QuantWeight], biases: Sequence[Tensor | None] | None = None
    ) -> Dense:
        """Build a layer with several weights' outputs side by side. They may differ in format."""
        choice = self.choose(Layer.linear(weights, self.dtype))
        arguments = weights, biases or [None] * len(weights), self.dtype
        if choice.kernel is REFERENCE:
            return reference_matmul.Linear(*arguments, round_activations=choice.rounds_activations)
        example = partial(gemm.linear_example, *arguments)
        return self._build(choice, "Linear", arguments, example)

    def mlp(self, spec: FeedForward) -> Dense:
        """Build a dense feed-forward layer."""
        choice = self.choose(Layer.feed_forward(spec, False, self.dtype))
        if choice.kernel is REFERENCE:
            return reference_matmul.MLP(
                spec, self.dtype, round_activations=choice.rounds_activations
            )
        example = partial(gemm.mlp_example, spec, self.dtype)
        return self._build(choice, "MLP", (spec, self.dtype), example)

    def experts(
        self, spec: FeedForward, local_experts: Sequence[int], num_experts: int, top_k: int = 1
    ) -> Experts:
        """Build the routed experts. `local_experts` has the id of each of the stacked weights.

        `top_k` is for the self-check, which routes as the model will.
        """
        self._before_experts(self, spec, local_experts, num_experts, top_k)
        choice, dtype = self.choose(Layer.feed_forward(spec, True, self.dtype)), self.dtype
        if choice.kernel is REFERENCE:
            return reference_matmul.Experts(spec, local_experts, dtype, choice.rounds_activations)
        experts = spec, local_experts, num_experts
        example = partial(gemm.experts_example, *experts, top_k, dtype)
        layer = self._build(choice, "Experts", (*experts, dtype), example, num_experts)
        return self._offloaded(layer, *experts) if self.offloader else layer

    def choose(self, layer: Layer) -> Choice:
        """Select a layer's GEMM kernel, and remember the choice for the log."""
        if layer not in self._gemms:
            self._gemms[layer] = choose_gemm(layer, self.machine, self.options)
        return self._gemms[layer]

    def _build(
        self,
        choice: Choice,
        class_name: str,
        arguments: tuple[Any, ...],
        make_example: Callable[[bool], gemm.Example],
        num_experts: int = 1,
    ) -> Any:
        """Build a layer on its kernel. The first of each shape becomes a probe."""
        key, probes = (choice.kernel, shape_key(arguments)), self.self_check.probes
        is_probe = self.checking and key not in probes
        examples = gemm.examples(choice, make_example) if is_probe else None
        with self.self_check.blaming(choice.kernel, choice.layer, gemm.describe(choice)):
            build = getattr(choice.kernel.layers, class_name)
            layer = build(*arguments, self.workspace, disabled=choice.disabled)
        if examples:
            probes[key] = gemm.GemmProbe(choice, layer, *examples, num_experts)
        elif isinstance(first := probes.get(key), gemm.GemmProbe):
            first.alike.add(layer)
        return layer

    def _offloaded(
        self, layer: Any, spec: FeedForward, local_experts: Sequence[int], num_experts: int
    ) -> Experts:
        """Hand experts to the offloader. Their probe must then fetch them too."""
        assert self.offloader
        self.declare(FetchProbe())
        size = stack_size(layer, weights_of(spec))
        wrapped = self.offloader.wrap(layer, size, local_experts, num_experts)
        probes = self.self_check.probes
        for key, probe in probes.items():
            if isinstance(probe, gemm.GemmProbe) and probe.layer is layer:
                probes[key] = replace(probe, layer=wrapped)
        return wrapped

    def _detect(self, device: torch.device) -> Machine:
        machine = detect(device if self.triton else CPU, self.options.allows_aiter)
        if self.triton and device.type != "cuda":
            return replace(machine, gpu=Gpu("Triton's interpreter", architecture("interpreter")))
        return machine


def shape_key(value: Any) -> Hashable:
    """Reduce a layer's arguments to what decides its kernels: all but its tensors' values."""
    if isinstance(value, QuantWeight):
        return value.kind, value.codes.shape
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    if isinstance(value, DequantLinear):
        return tuple(part.weight.layout for part in value.gemms)
    if is_dataclass(value):
        parts = tuple(shape_key(getattr(value, field.name)) for field in fields(value))
        return type(value).__name__, parts
    if isinstance(value, Sequence) and not isinstance(value, str):
        is_ids = all(isinstance(item, int) for item in value)  # Such as the local experts.
        return len(value) if is_ids else tuple(map(shape_key, value))
    return value
