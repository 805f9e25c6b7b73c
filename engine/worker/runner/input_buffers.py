"""A step's inputs on the device: one int32 buffer at a fixed address, filled by one transfer.

The buffer holds these arrays, in this order:

    per sample    sampled_tokens, sample_rows, sample_lens, logits_indices
    per sequence  query_start_loc, seq_lens, rows, read_state_slots, write_state_slots
    per token     input_indices, tokens, positions, and a slot mapping for each cache group
    page tables   the step's table_indices and table_pages

`sampled_tokens` is never uploaded: the previous step's sampler wrote it. The model's input ids are
`buffer[input_indices]`, where an index points into `sampled_tokens` or into `tokens`. The offsets
of all but the page table writes depend only on the bucket, so a CUDA graph can read them.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.engine.scheduler.step import CacheGroup, Limits, Step
from nibble.engine.worker.runner.buckets import Bucket, round_up
from nibble.kernels.specs import AttentionMetadata, RecurrentMetadata

_ALIGN = 4  # Triton compiles other kernels for pointers that are not multiples of 16 bytes
_PER_SEQUENCE = (
    *("sampled_tokens", "sample_rows", "sample_lens", "logits_indices"),
    *("query_start_loc", "seq_lens", "rows", "read_state_slots", "write_state_slots"),
)


class InputBuffers:
    def __init__(self, limits: Limits, groups: Sequence[CacheGroup], device: torch.device) -> None:
        self._page_size, self._groups = limits.page_size, groups
        table_shape = (len(groups), limits.max_num_seqs, limits.table_width)
        self._tables = torch.zeros(table_shape, dtype=torch.int32, device=device)
        self._host_tables = np.zeros(table_shape, np.int32)

        stride = round_up(limits.max_num_seqs + 1, _ALIGN)
        self._offsets = {name: index * stride for index, name in enumerate(_PER_SEQUENCE)}
        self._tokens_at = len(_PER_SEQUENCE) * stride
        per_token = (3 + len(groups)) * round_up(limits.max_num_batched_tokens, 16)
        size = self._tokens_at + per_token + 2 * self._tables.numel()
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        # Two pinned buffers: the host fills one while the transfer from the other may be queued.
        self._staging = itertools.cycle(
            [torch.empty(size, dtype=torch.int32, pin_memory=device.type == "cuda") for _ in "ab"]
        )

    def upload(self, step: Step, bucket: Bucket) -> None:
        """Copy a step's inputs to the device, and apply its page table writes, without waiting.

        The step before the previous one must have finished, since its staging buffer is reused.
        """
        staging = next(self._staging)
        host = staging.numpy()
        num_writes = len(step.table_indices)
        writes_at = self._tokens_at + (3 + len(self._groups)) * round_up(bucket.num_tokens, _ALIGN)
        end = writes_at + 2 * num_writes
        if num_writes:
            indices, pages = host[writes_at:end].reshape(2, num_writes)
            indices[:], pages[:] = step.table_indices, step.table_pages
            self._host_tables.reshape(-1)[indices] = pages
        self._fill(host[:writes_at], step)

        start = self._offsets["sample_rows"]
        self._buffer[start:end].copy_(staging[start:end], non_blocking=True)
        if num_writes:
            writes = self._buffer[writes_at:end].view(2, num_writes)
            self._tables.view(-1).index_put_((writes[0],), writes[1])

    def view(self, name: str, count: int) -> Tensor:
        """Return the first `count` entries of a per-sample or per-sequence array."""
        return self._buffer[self._offsets[name] : self._offsets[name] + count]

    def tokens(self, bucket: Bucket) -> Tensor:
        """Return the input ids of the step that was uploaded last."""
        return self._buffer.index_select(0, self._per_token(bucket)[0])

    def batch(self, bucket: Bucket, caches: Mapping[str, Tensor]) -> Batch:
        """Return the rest of the model's arguments for that step."""
        _, _, positions, *slot_mappings = self._per_token(bucket)
        query_start_loc = self.view("query_start_loc", bucket.num_seqs + 1)
        attention = {
            group.name: AttentionMetadata(
                query_start_loc,
                self.view("seq_lens", bucket.num_seqs),
                self.view("rows", bucket.num_seqs),
                self._tables[index],
                positions,
                slot_mappings[index],
                bucket.decode_only,
            )
            for index, group in enumerate(self._groups)
        }
        recurrent = RecurrentMetadata(
            query_start_loc,
            self.view("read_state_slots", bucket.num_seqs),
            self.view("write_state_slots", bucket.num_seqs),
            bucket.decode_only,
        )
        return Batch(caches, attention, recurrent)

    def _per_token(self, bucket: Bucket) -> Tensor:
        stride = round_up(bucket.num_tokens, _ALIGN)
        arrays = self._buffer.narrow(0, self._tokens_at, (3 + len(self._groups)) * stride)
        return arrays.view(-1, stride)[:, : bucket.num_tokens]

    def _fill(self, host: np.ndarray, step: Step) -> None:
        rows, counts, lengths = np.array([step.rows, step.query_lens, step.seq_lens], np.int32)
        samples, ends = np.array(step.sample_indices, np.intp), counts.cumsum()
        num_tokens = len(step.tokens)

        per_sequence = host[: self._tokens_at].reshape(len(_PER_SEQUENCE), -1)
        _, sample_rows, sample_lens, logits_indices = per_sequence[:4]
        query_start_loc, seq_lens, seq_rows, read_state_slots, write_state_slots = per_sequence[4:]
        _pad(sample_rows, rows[samples], -1)
        _pad(sample_lens, lengths[samples], 0)
        _pad(logits_indices, ends[samples] - 1, 0)
        _pad(query_start_loc, ends - counts, num_tokens)
        _pad(seq_lens, lengths, 0)
        _pad(seq_rows, rows, 0)
        _pad(read_state_slots, step.read_state_slots, -1)
        _pad(write_state_slots, step.write_state_slots, -1)

        per_token = host[self._tokens_at :].reshape(3 + len(self._groups), -1)
        input_indices, tokens, positions, *slot_mappings = per_token
        _pad(tokens, step.tokens, 0)
        index = np.arange(len(tokens))
        input_indices[:] = np.where(tokens < 0, ~tokens, index + self._tokens_at + len(tokens))
        _pad(positions, index[:num_tokens] + (lengths - ends).repeat(counts), 0)
        page_index, offset = np.divmod(positions[:num_tokens], self._page_size)
        token_rows = rows.repeat(counts)
        for group, table, out in zip(self._groups, self._host_tables, slot_mappings, strict=True):
            mapping = table[token_rows, page_index] * self._page_size + offset
            if (ratio := group.tokens_per_entry) > 1:  # only an entry's last token writes it
                mapping = np.where(offset % ratio == ratio - 1, mapping // ratio, -1)
            _pad(out, mapping, -1)


def _pad(out: np.ndarray, values: np.ndarray | list[int], padding: int) -> None:
    out[: len(values)] = values
    out[len(values) :] = padding
