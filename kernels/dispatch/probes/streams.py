"""The probes of the mixers of residual streams, and of reading a table in host memory."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.operation import Call, OperationProbe, Random, Step
from nibble.kernels.dispatch.registry import HOST_TABLE, RESIDUAL_STREAMS
from nibble.kernels.elementwise import host_table
from nibble.kernels.stream_specs import GatedResidual, HyperConnection


@dataclass(frozen=True)
class HyperConnectionProbe(OperationProbe):
    """It runs a mixer before the first block, and after another."""

    kernel = RESIDUAL_STREAMS

    spec: HyperConnection

    def __str__(self) -> str:
        return f"a hyper-connection with {len(self.spec.weight)} logits"

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, layer, hidden = Random(ops), self.spec, len(self.spec.norm)
        spec = replace(
            layer,
            weight=random.like(layer.weight, std=layer.weight.shape[1] ** -0.5),
            scale=random.like(layer.scale, 1, 0.2),
            base=random.like(layer.base),
            norm=random.like(layer.norm, 1, 0.2),
        )
        count = layer.weight.shape[1] // hidden
        streams = random.normal(step.num_tokens, count, hidden)
        output = random.normal(step.num_tokens, hidden)
        mix = random.normal(step.num_tokens, count + count**2, dtype=torch.float32)

        def results(on: Operations) -> list[Tensor]:
            first = on.hyper_connect(streams, None, None, spec)
            later = on.hyper_connect(streams, output, mix, spec)
            return [result for result in (*first, *later) if result.numel()]

        return Call(results, results)


@dataclass(frozen=True)
class GatedResidualProbe(OperationProbe):
    kernel = RESIDUAL_STREAMS

    spec: GatedResidual

    def __str__(self) -> str:
        return f"a gated residual of {len(self.spec.norm)} streams"

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        random, layer, rank = Random(ops), self.spec, self.spec.up.shape[1]
        up, norm = random.like(layer.up, std=rank**-0.5), random.like(layer.norm, 1, 0.2)
        spec, (count, hidden) = replace(layer, norm=norm, up=up), layer.norm.shape
        streams = random.normal(step.num_tokens, count, hidden)
        output = random.normal(step.num_tokens, hidden)
        low_rank, logits = (random.normal(step.num_tokens, n, std=count) for n in (rank, count))

        def results(on: Operations) -> list[Tensor]:
            first = on.inject_and_norm(streams, None, None, spec)
            later = on.inject_and_norm(streams, output, logits, spec)
            return [*first, *later, on.gate_streams(streams, low_rank, spec)]

        return Call(results, results)


@dataclass(frozen=True)
class HostTableProbe(OperationProbe):
    kernel = HOST_TABLE

    row_bytes: int

    def __str__(self) -> str:
        return f"a table with rows of {self.row_bytes} bytes"

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        table = host_table.allocate(101, self.row_bytes, ops.device)
        table.random_(generator=torch.Generator().manual_seed(0))
        ids = torch.arange(step.num_tokens, device=ops.device) * 37 % len(table)

        def results(on: Operations) -> list[Tensor]:
            # The copy waits for the kernel, which must not outlive the table.
            return [on.gather_rows(table, ids).cpu()]

        return Call(results, results)
