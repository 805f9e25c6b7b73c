"""Times the GEMM kernels that could all run a model's experts, such as `native` and `dequant`.

Each has a layout of its own, and only one is kept. So they are timed while the model loads, on its
first layer of experts, and one kernel then serves every batch.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from nibble.kernels.dispatch.autotune.contests import passes
from nibble.kernels.dispatch.autotune.workloads import gemm_workload, microseconds
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.probes import gemm
from nibble.kernels.dispatch.problem import Layer
from nibble.kernels.dispatch.registry import GEMMS, REFERENCE, Kernel
from nibble.kernels.dispatch.selection import all_objections, choose_gemm
from nibble.kernels.runtime.precompile import compiling_only
from nibble.kernels.specs import FeedForward

SIZES = (1, 32, 256, 4096)  # tokens: two sizes of decode step, a full batch and a prefill
MIN_GAIN = 1.05  # A kernel must be this much faster than one that is preferred to it.


@dataclass(frozen=True)
class RoutedLayer:
    """One rank's share of a layer of experts, as `Backend.experts` is given it."""

    spec: FeedForward
    local_experts: Sequence[int]
    num_experts: int
    top_k: int


def rivals(backend: Backend, layer: Layer) -> list[Kernel]:
    """The kernels with no objection to a layer, in order of preference, or the user's choice."""
    arguments = layer, backend.machine, backend.options
    able = [
        kernel
        for kernel in GEMMS
        if kernel is not REFERENCE
        and kernel.applies(*arguments)
        and not any(all_objections(kernel, *arguments))
    ]
    return able if backend.options.wanted == "auto" else able[:1]


def time_kernel(backend: Backend, kernel: Kernel, routed: RoutedLayer) -> float | None:
    """Build the layer on a kernel, and give its mean microseconds, or None if it fails a check."""
    probes: list[gemm.GemmProbe] = []

    def is_right() -> bool:
        probes.append(_probe(backend, kernel, routed))
        workloads = [gemm_workload(probes[0], size) for size in SIZES]
        if backend.device.type == "cuda":
            with compiling_only():
                for workload in workloads:
                    workload.launch()
        return all(workload.is_right() for workload in workloads)

    if passes(is_right, backend.workspace, kernel.name):
        with contextlib.suppress(torch.OutOfMemoryError):
            workloads = (gemm_workload(probes[0], size) for size in SIZES)
            return microseconds([calls for each in workloads for calls in each.make_batches()])
    return None


def losers(times: Mapping[str, float | None]) -> dict[str, str]:
    """For each kernel that is preferred to the winner, why it loses. `times` is in that order.

    If the first has no time, it is left to the self-check, which says what is wrong with it.
    """
    timed = {name: micros for name, micros in times.items() if micros is not None}
    if next(iter(times), None) not in timed:
        return {}
    fastest = min(timed.values())
    winner = next(name for name, micros in timed.items() if micros <= MIN_GAIN * fastest)
    as_long = f"times as long as {winner} on this card, from {SIZES[0]} to {SIZES[-1]} tokens"
    return {
        name: f"it took {timed[name] / timed[winner]:.2f} {as_long}"
        if name in timed
        else f"it could not be timed against {winner}"
        for name in list(times)[: list(times).index(winner)]
    }


def _probe(backend: Backend, kernel: Kernel, routed: RoutedLayer) -> gemm.GemmProbe:
    dtype, experts = backend.dtype, (routed.spec, routed.local_experts, routed.num_experts)
    layer = Layer.feed_forward(routed.spec, True, dtype)
    choice = choose_gemm(layer, backend.machine, replace(backend.options, wanted=kernel.name))
    make: Callable[[bool], gemm.Example] = partial(
        gemm.experts_example, *experts, routed.top_k, dtype
    )
    examples = gemm.examples(choice, make)
    assert kernel.layers
    built = kernel.layers.Experts(*experts, dtype, backend.workspace, disabled=choice.disabled)
    return gemm.GemmProbe(choice, built, *examples, num_experts=routed.num_experts)
