"""Where a layer's experts lie when some of them are in the host's memory.

A *row* is one expert's packed weights, as one run of int32 words. Each expert is in exactly one
row, on the device or on the host. Before the GEMMs, the experts that a batch uses are *fetched*
into a *staging buffer*, which layers share, and in which the GEMMs find their usual layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# An expert's score counts the recent batches that used it: it is multiplied by DECAY after each.
# A fetched expert trades rows with the device's coldest one if it scores SWAP_MARGIN more.
# benchmarks/engine/expert_routing.py compares these on real and on uniform routing.
DECAY, SWAP_MARGIN = 0.97, 3.0


@dataclass(frozen=True, eq=False)
class ExpertRows:
    """One stack of E local experts. The tensors, but for the host's rows, are on the device."""

    rows: Sequence[Tensor]  # first the device's, then the host's
    num_resident: int  # the device's
    # The words that each of the layer's stacked tensors has of one expert, in multiples of 4. A row
    # has them one after another, and the staging buffer all its experts' of each.
    part_words: tuple[int, ...]
    expert_map: Tensor  # int32 [num_experts]: each expert's local index, or -1
    row_of: Tensor  # int32 [E]
    scores: Tensor  # float32 [E]
    landing: Tensor  # int32 [host rows, words]: where the host's rows may be copied ahead
    addresses: Tensor  # int64 [2, E]: of each row; and the same with `landing` for the host's
    scratch: Tensor  # int64 [5, E], whose first row is zero between fetches

    @classmethod
    def of(
        cls,
        resident: Tensor,
        on_host: Sequence[Tensor],
        landing: Tensor,
        part_words: tuple[int, ...],
        local_experts: Sequence[int],
        num_experts: int,
    ) -> "ExpertRows":
        """Describe a stack whose first experts are `on_host`, in blocks of rows.

        The last ones start on the device, since shared experts are among those.
        """
        rows, device = [*resident, *(row for block in on_host for row in block)], resident.device
        count, num_on_host = len(rows), len(rows) - len(resident)
        landing = landing[: num_on_host * sum(part_words)].view(num_on_host, -1)
        local = {expert: index for index, expert in enumerate(local_experts)}
        addresses = [[row.data_ptr() for row in each] for each in (rows, [*resident, *landing])]
        return cls(
            rows,
            len(resident),
            part_words,
            resident.new_tensor([local.get(expert, -1) for expert in range(num_experts)]),
            resident.new_tensor([(index + len(resident)) % count for index in range(count)]),
            torch.zeros(count, dtype=torch.float32, device=device),
            landing,
            torch.tensor(addresses, dtype=torch.int64, device=device),
            torch.zeros(5, count, dtype=torch.int64, device=device),
        )

    def capacity(self, staging: Tensor) -> int:
        """Return the number of experts that the staging buffer has room for, at least E."""
        return len(staging) // sum(self.part_words)

    def parts(self, staging: Tensor) -> list[Tensor]:
        """Return the views [E, words] of the staging buffer, one for each part."""
        capacity = self.capacity(staging)
        parts = staging.split([capacity * words for words in self.part_words])
        return [part.view(capacity, -1)[: len(self.rows)] for part in parts]
