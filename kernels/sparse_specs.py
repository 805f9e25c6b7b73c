"""Descriptions of sparse attention, which the kernels and their torch twins both take.

An *indexer* scores a token's *candidates* with small queries and keys of its own, and attention
reads only the best, the token's *picks*. A candidate is one token, or a group of consecutive ones.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nibble.kernels.specs import AttentionMetadata, Rotary


@dataclass(frozen=True)
class TokenRows:
    """Where each of a step's T tokens finds its sequence. Both tensors are int32 [T]."""

    rows: Tensor  # its row of the page tables
    lengths: Tensor  # its position plus 1, or 0 for padding
    decode_only: bool  # no token reads what another of this step writes

    @classmethod
    def of(cls, metadata: AttentionMetadata) -> "TokenRows":
        count, ends = len(metadata.positions), metadata.query_start_loc[1:]
        if not metadata.may_prefill:
            return cls(metadata.rows[:count], metadata.seq_lens[:count], metadata.decode_only)
        tokens = torch.arange(count, dtype=ends.dtype, device=ends.device)
        sequences = torch.searchsorted(ends, tokens, right=True).clamp_(max=len(ends) - 1)
        lengths = (metadata.positions + 1) * (tokens < ends[-1:])
        return cls(metadata.rows.index_select(0, sequences), lengths, False)


@dataclass(frozen=True)
class PagedCache:
    """A cache tensor with the page table of its group. See `CacheSpec`."""

    data: Tensor  # [pages, parts, heads, entries, width]
    page_table: Tensor
    tokens_per_entry: int = 1
    scales: Tensor | None = None  # for FP8, as in `MLA.cache_scales`

    @property
    def page_size(self) -> int:
        return self.data.shape[3] * self.tokens_per_entry

    @property
    def width(self) -> int:
        return self.data.shape[4]


@dataclass(frozen=True)
class HeadTransform:
    """A norm and then RoPE, each optional, on every head of a query or a key."""

    norm: Literal["rms", "layer"] | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-6
    rotary: Rotary | None = None
    rotates_last: bool = False  # RoPE takes the head's last channels, and not its first


@dataclass(frozen=True)
class Pooling:
    """Makes one entry of each `ratio` tokens, when the last of them comes.

    With a `position_bias`, a token has values and then as many gates. Each channel of the entry is
    the mean of its values, weighted by softmax(gates + position_bias). Otherwise it is their mean.

    With `overlap`, values and gates are twice as wide as an entry. It pools the first half of the
    previous group's with the second half of its own group's.

    Tokens wait for their group's end in a paged cache with a sliding window of `window` tokens.
    """

    ratio: int
    position_bias: Tensor | None = None  # float32 [ratio, values]
    overlap: bool = False
    transforms_first: bool = False  # each token's values are transformed, and not the entry

    @property
    def window(self) -> int:
        return self.ratio * (1 + self.overlap)

    def token_width(self, entry_width: int) -> int:
        return entry_width * (1 + self.overlap) * (1 + (self.position_bias is not None))


@dataclass(frozen=True)
class EntryWriter:
    """How a layer turns its projections into cache entries, and prepares the queries for them.

    A pooled entry is rotated by the position of its group's first token.
    """

    key: HeadTransform
    query: HeadTransform = HeadTransform()
    pooling: Pooling | None = None


@dataclass(frozen=True)
class Selection:
    """Picks a token's `top_k` best candidates. Of equal scores, the earlier candidate wins.

    Candidate c covers the `span` tokens from c * span on. Only those that end before the last
    `local` tokens compete. Attention to tokens also reads all that follow the last candidate.

    A candidate has one key, and scores the sum over the heads of weight * relu(query @ key). With
    `by_head`, each of its tokens has a key, and each head picks alone by its largest query @ key.
    """

    top_k: int
    span: int = 1  # a power of two
    local: int = 0
    by_head: bool = False

    @property
    def max_tokens(self) -> int:
        """The most tokens that the picks and the tokens after the last candidate can cover."""
        return self.top_k * self.span + self.local + self.span - 1


@dataclass(frozen=True)
class Picks:
    """The cache entries that each token attends to, in ascending order of position.

    `slots[t, list, i]` is the first of `run` consecutive slots. Token t attends to `counts[t]`
    entries, so its last run may be cut short, and the rest of its list is arbitrary.
    """

    slots: Tensor  # int32 [T, lists, runs]; there is one list, or one for each KV head
    counts: Tensor  # int32 [T]
    run: int

    @staticmethod
    def layout(selection: Selection, target: PagedCache) -> tuple[int, int]:
        """The `run`, and the length of a list, for picks among the entries of `target`."""
        if target.tokens_per_entry > 1:
            return 1, selection.top_k
        run = min(selection.span, target.page_size)
        return run, -(-selection.max_tokens // run)


@dataclass(frozen=True)
class CompressedAttention:
    """DeepSeek-V4's attention, in which all heads share one vector as both key and value.

    A token attends to the last `window` tokens and to compressed entries, in one softmax. Its
    output is rotated back by its own position, since the values carry RoPE too.
    """

    scale: float
    window: int
    ratio: int  # the tokens in a compressed entry, or 0 without any
    sinks: Tensor  # float32 [heads]
    rotary: Rotary  # interleaved, on the last channels
