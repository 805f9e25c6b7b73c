"""The positions and slots of a verify step, which only the device knows.

The host schedules a verify step before it has read how many drafts the previous one accepted. So
it sends a lower bound on each length, allocates pages up to an upper bound, and leaves the rest to
the tensor operations here.
"""

from dataclasses import replace

import torch
from torch import Tensor

from nibble.engine.layers.batch import Batch
from nibble.kernels.specs import AttentionMetadata


class Lookahead:
    """Each sequence's newest token, not cached yet, and the `width - 1` positions after it.

    tokens     int32 [S], the newest token
    positions  int32 [S], its position
    rows       int32 [S], each sequence's row; padding has the spare row, `Limits.max_num_seqs`
    lengths    int32 [width, S], the length up to and including each position; 0 for padding
    """

    def __init__(
        self,
        tokens: Tensor,
        decode: Batch,
        accepted: Tensor,
        rows: Tensor,
        width: int,
        page_size: int,
    ) -> None:
        """`decode` describes a decode step at lengths that are too short by `accepted` [S]."""
        self.tokens, self.rows, self._decode = tokens, rows, decode
        first = next(iter(decode.attention.values()))
        # One array, so that `batch` transposes all of it in one launch. It starts at offset -1.
        self._grid = tokens.new_empty(3 + len(decode.attention), 1 + width, len(tokens))
        positions, lengths, table_rows, *slots = self._grid
        is_padding = first.seq_lens == 0
        offsets = torch.arange(-1, width, dtype=torch.int32, device=tokens.device)
        torch.add(first.positions + accepted, offsets[:, None], out=positions).clamp_(min=0)
        torch.add(positions, 1, out=lengths).masked_fill_(is_padding, 0)
        table_rows.copy_(first.rows)
        page_index, offset = positions // page_size, positions % page_size
        for out, metadata in zip(slots, decode.attention.values(), strict=True):
            pages = metadata.page_table[table_rows, page_index]
            torch.add(offset, pages, alpha=page_size, out=out).masked_fill_(is_padding, -1)
        self.positions, self.lengths = positions[1], lengths[1:]

    def batch(self, offset: int, query_len: int = 1, causal: bool = True) -> Batch:
        """Describe a pass over `query_len` tokens of each sequence, from `positions + offset` on.

        Its tokens are [S * query_len], a sequence's together. Unless `causal`, each of them attends
        to all the others. `offset` is at least -1, and `offset + query_len` is at most `width`.
        """
        grid = self._grid.narrow(1, 1 + offset, query_len)
        starts = self._decode.recurrent.query_start_loc
        positions, lengths, rows, *slots = grid.transpose(1, 2).flatten(1)
        if query_len > 1:
            if not causal:
                lengths = grid[1, -1, :, None].expand(-1, query_len).flatten().contiguous()
            every = torch.arange(len(positions) + 1, dtype=torch.int32, device=starts.device)
            starts = torch.minimum(every, starts[-1] * query_len)
        attention = {
            group: AttentionMetadata(
                starts, lengths, rows, old.page_table, positions, slot, query_len == 1, query_len
            )
            for (group, old), slot in zip(self._decode.attention.items(), slots, strict=True)
        }
        return replace(self._decode, attention=attention)
