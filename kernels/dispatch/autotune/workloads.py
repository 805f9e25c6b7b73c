"""The batches on which a model's kernels are checked and timed, made from its probes."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from nibble.kernels.dispatch.offload import OffloadedExperts
from nibble.kernels.dispatch.probes.attention import AttentionProbe, MlaProbe
from nibble.kernels.dispatch.probes.case import Case, Probe, StepLimits
from nibble.kernels.dispatch.probes.gemm import GemmProbe
from nibble.kernels.dispatch.probes.operation import BoundProbe, Step
from nibble.kernels.runtime.timing import time_graph

# These sizes come first, in case time runs out: one stream, a batch, a long prompt, and so on.
_SIZES_FIRST = (1, 32, 8192, 256, 2048, 8, 64)
_DECODE_BATCHES = ((1, 4096), (16, 2048), (128, 512))  # sequences, and the context of each
_PROMPTS, _PROMPT_LEN = 2, 2048
_TOKENS_IN_TURN = 1 << 18  # With Qwen3's heads, twice the last cache of an MI300X.
_SECONDS = 0.002  # for one batch, which is replayed at least three times

Calls = Sequence[Callable[[], object]]


@dataclass(frozen=True)
class Workload:
    """A layer at one kind of step."""

    priority: int  # The lowest is timed first.
    cases: Sequence[Case]  # These compare it with the reference.
    make_batches: Callable[[], list[Calls]]  # For each batch to time, the calls of one graph.

    def launch(self) -> None:
        """Launch its kernels and read no result, as a dry run requires."""
        for case in self.cases:
            case.launch()

    def is_right(self) -> bool:
        return all(case.error() <= case.kernels[0].tolerance for case in self.cases)


def microseconds(batches: Sequence[Calls]) -> float:
    """The geometric mean of the batches' times, so that a small batch counts as much as a large."""
    return statistics.geometric_mean(time_graph(calls, _SECONDS) for calls in batches)


def model_workloads(probes: Iterable[Probe], limits: StepLimits) -> list[Workload]:
    """The workloads of a model's GEMMs and attention, the most important first."""
    found: list[Workload] = []
    for probe in probes:
        if isinstance(probe, GemmProbe):
            found += (gemm_workload(probe, size) for size in probe.sizes(limits))
        elif isinstance(probe, BoundProbe) and isinstance(probe.probe, AttentionProbe | MlaProbe):
            found += _attention_workloads(probe, limits)
    return sorted(found, key=lambda workload: workload.priority)


def gemm_workload(probe: GemmProbe, size: int) -> Workload:
    order = _SIZES_FIRST.index(size) if size in _SIZES_FIRST else len(_SIZES_FIRST)
    is_dense = probe.num_experts == 1
    return Workload(2 * order + is_dense, [probe.case(size)], lambda: [_gemm_calls(probe, size)])


def _gemm_calls(probe: GemmProbe, size: int) -> Calls:
    """Calls that take turns among the layers of this shape, so that no cache holds the weights."""
    # Fetching offloaded experts would hide the GEMMs' time, so they run on what is already staged.
    first = probe.layer.layer if isinstance(probe.layer, OffloadedExperts) else probe.layer
    layers = [first, *probe.alike]
    count = 16 if size <= 64 else 4 if size <= 512 else 2
    generator = torch.Generator(probe.example.expected.device).manual_seed(0)
    batches = (probe.spread_batch(size, generator) for _ in range(count))
    return [partial(layers[i % len(layers)], *batch) for i, batch in enumerate(batches)]


def _attention_workloads(bound: BoundProbe, limits: StepLimits) -> Iterator[Workload]:
    """Decoding, and then prefill, whose mixed steps launch the decode kernel too."""

    def in_turn(step: Step) -> Calls:
        """Calls on caches of their own. On one cache, decoding would be served by the GPU's L2."""
        count = min(max(_TOKENS_IN_TURN // sum(step.seq_lens), 4), 32) if step.decode_only else 4
        calls = (bound.probe.prepare(bound.ops, step, limits.page_size) for _ in range(count))
        return [partial(call.launch, bound.ops) for call in calls]

    def batches(steps: Sequence[Step]) -> list[Calls]:
        return [*map(in_turn, steps)]

    checked = bound.probe.steps(limits)
    decoding = [
        Step((1,) * sequences, (min(context, limits.max_context),) * sequences)
        for sequences, context in _DECODE_BATCHES
    ]
    lengths = (min(_PROMPT_LEN, limits.max_context, limits.max_tokens),) * _PROMPTS
    for priority, decodes, timed in (2, True, decoding), (4, False, [Step(lengths, lengths)]):
        cases = [
            bound.case(step, limits.page_size) for step in checked if step.decode_only == decodes
        ]
        yield Workload(priority, cases, partial(batches, timed))
