"""A step as tensors: one buffer at a fixed address, filled by one transfer.

    drawn | draw_rows draw_lengths | last query_start_loc seq_lens rows state_sources state_targets
          | sources tokens positions | slots of each group | table_cells table_pages

`drawn` stays on the device: the last step's tokens. The model's input is `buffer[sources]`, where
a source points into `drawn` or into `tokens`. Up to `slots`, offsets depend on the shape alone.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.engine.scheduler.step import CacheGroup, Limits, Step
from nibble.engine.worker.runner.buckets import Shape, round_up
from nibble.kernels.specs import AttentionMetadata, RecurrentMetadata

_ALIGN = 4  # Triton compiles other kernels for pointers that are not multiples of 16 bytes
_PER_SEQUENCE = (
    *("drawn", "draw_rows", "draw_lengths"),
    *("last", "query_start_loc", "seq_lens", "rows", "state_sources", "state_targets"),
)


class Inputs:
    def __init__(self, limits: Limits, groups: Sequence[CacheGroup], device: torch.device) -> None:
        self._page_size, self._groups = limits.page_size, groups
        table_shape = (len(groups), limits.max_num_seqs, limits.table_width)
        self._tables = torch.zeros(table_shape, dtype=torch.int32, device=device)
        self._host_tables = np.zeros(table_shape, np.int32)

        stride = round_up(limits.max_num_seqs + 1, _ALIGN)
        self._at = {name: index * stride for index, name in enumerate(_PER_SEQUENCE)}
        self._tokens_at = len(_PER_SEQUENCE) * stride
        per_token = (3 + len(groups)) * round_up(limits.max_num_batched_tokens, 16)
        size = self._tokens_at + per_token + 2 * self._tables.numel()
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        # The host fills one while the transfer from the other may still be queued.
        self._staging = itertools.cycle(
            [torch.empty(size, dtype=torch.int32, pin_memory=device.type == "cuda") for _ in "ab"]
        )

    def upload(self, step: Step, shape: Shape) -> None:
        """The step before the last must have finished."""
        staging = next(self._staging)
        host = staging.numpy()
        num_writes = len(step.table_cells)
        writes_at = self._tokens_at + (3 + len(self._groups)) * round_up(shape.num_tokens, _ALIGN)
        end = writes_at + 2 * num_writes
        if num_writes:
            cells, pages = host[writes_at:end].reshape(2, num_writes)
            cells[:], pages[:] = step.table_cells, step.table_pages
            self._host_tables.reshape(-1)[cells] = pages
        self._fill(host[:writes_at], step)

        start = self._at["draw_rows"]
        self._buffer[start:end].copy_(staging[start:end], non_blocking=True)
        if num_writes:
            writes = self._buffer[writes_at:end].view(2, num_writes)
            self._tables.view(-1).index_put_((writes[0],), writes[1])

    def view(self, name: str, count: int) -> Tensor:
        """The start of one of the arrays that have an entry for each sequence or draw."""
        return self._buffer[self._at[name] : self._at[name] + count]

    def batch(self, shape: Shape, caches: Mapping[str, Tensor]) -> tuple[Tensor, Batch]:
        """The model's arguments for the step that was uploaded last."""
        stride = round_up(shape.num_tokens, _ALIGN)
        per_token = self._buffer.narrow(0, self._tokens_at, (3 + len(self._groups)) * stride)
        sources, _, positions, *slots = per_token.view(-1, stride)[:, : shape.num_tokens]
        query_start_loc = self.view("query_start_loc", shape.num_seqs + 1)
        attention = {
            group.name: AttentionMetadata(
                query_start_loc,
                self.view("seq_lens", shape.num_seqs),
                self.view("rows", shape.num_seqs),
                self._tables[index],
                positions,
                slots[index],
                shape.decode_only,
            )
            for index, group in enumerate(self._groups)
        }
        recurrent = RecurrentMetadata(
            query_start_loc,
            self.view("state_sources", shape.num_seqs),
            self.view("state_targets", shape.num_seqs),
            shape.decode_only,
        )
        return self._buffer.index_select(0, sources), Batch(caches, attention, recurrent)

    def _fill(self, host: np.ndarray, step: Step) -> None:
        rows, counts, lengths = np.array([step.rows, step.counts, step.lengths], np.int32)
        draws, ends = np.array(step.draws, np.intp), counts.cumsum()
        num_tokens = len(step.tokens)

        per_sequence = host[: self._tokens_at].reshape(len(_PER_SEQUENCE), -1)
        _, draw_rows, draw_lengths, last, query_start_loc, seq_lens, seq_rows, *states = (
            per_sequence
        )
        _pad(draw_rows, rows[draws], -1)
        _pad(draw_lengths, lengths[draws], 0)
        _pad(last, ends[draws] - 1, 0)
        _pad(query_start_loc, ends - counts, num_tokens)
        _pad(seq_lens, lengths, 0)
        _pad(seq_rows, rows, 0)
        _pad(states[0], step.sources, -1)
        _pad(states[1], step.targets, -1)

        per_token = host[self._tokens_at :].reshape(3 + len(self._groups), -1)
        sources, tokens, positions, *slots = per_token
        _pad(tokens, step.tokens, 0)
        index = np.arange(len(tokens))
        sources[:] = np.where(tokens < 0, ~tokens, index + self._tokens_at + len(tokens))
        _pad(positions, index[:num_tokens] + (lengths - ends).repeat(counts), 0)
        page_index, offset = np.divmod(positions[:num_tokens], self._page_size)
        token_rows = rows.repeat(counts)
        for group, table, out in zip(self._groups, self._host_tables, slots, strict=True):
            mapping = table[token_rows, page_index] * self._page_size + offset
            if (ratio := group.tokens_per_entry) > 1:  # only an entry's last token writes it
                mapping = np.where(offset % ratio == ratio - 1, mapping // ratio, -1)
            _pad(out, mapping, -1)


def _pad(out: np.ndarray, values: np.ndarray | list[int], padding: int) -> None:
    out[: len(values)] = values
    out[len(values) :] = padding
