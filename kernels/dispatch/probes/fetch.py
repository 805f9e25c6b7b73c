"""The probe of fetching experts from the host's memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nibble.kernels.dispatch import registry
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.operation import Call, OperationProbe, Step
from nibble.kernels.moe.expert_rows import SWAP_MARGIN, ExpertRows

LOCAL_EXPERTS, NUM_EXPERTS, NUM_ON_HOST = (1, 2, 4, 5, 6), 7, 3
PART_WORDS = (4100, 12)


@dataclass(frozen=True)
class FetchProbe(OperationProbe):
    """A small stack of its own. The experts' probes then fetch the model's real rows."""

    kernel = registry.FETCH_EXPERTS

    def __str__(self) -> str:
        return "experts in the host's memory"

    def steps(self, limits: StepLimits) -> list[Step]:
        return [Step((1,), (1,))]

    def prepare(self, ops: Operations, step: Step, page_size: int) -> Call:
        shape = len(LOCAL_EXPERTS), sum(PART_WORDS)
        words = torch.randint(99, shape, generator=torch.Generator().manual_seed(0)).int()

        def results(on: Operations) -> list[Tensor]:
            host = words[:NUM_ON_HOST].clone()
            host = host.pin_memory() if ops.device.type == "cuda" else host
            resident = words[NUM_ON_HOST:].to(ops.device, copy=True)
            landing = host.to(ops.device).flatten() + 1
            rows = ExpertRows.of(resident, [host], landing, PART_WORDS, LOCAL_EXPERTS, NUM_EXPERTS)
            rows.scores[1] = 2 * SWAP_MARGIN  # Expert 2 is about to be traded.
            staged = resident.new_zeros(2, words.numel())
            on.fetch_experts(resident.new_tensor([[6, 0], [2, -1]]), rows, staged[0])
            on.fetch_experts(resident.new_tensor([[2, 4]]), rows, staged[1], landed=True)
            row_of = rows.row_of.tolist()  # This waits for the kernels' writes to the host.
            return [staged, torch.stack([rows.rows[row].to(ops.device) for row in row_of])]

        return Call(results, results)
