"""What the scheduler asks of every rank's runner, and what comes back. Nothing here needs torch."""

from dataclasses import dataclass, field

from nibble.engine.ipc.codec import message
from nibble.engine.ipc.protocol import Sampling, TokenLogprobs


@dataclass(frozen=True)
class CacheGroup:
    """Paged caches that share a pool of page numbers, a page table and a slot mapping.

    A page covers `Limits.page_size` tokens in every group, however many entries it stores for them.
    So a prefix hit, which ends at a page boundary, never ends inside an entry.
    """

    name: str = "full"
    window: int | None = None  # the sliding window; pages that lie wholly before it are freed
    tokens_per_entry: int = 1


@dataclass(frozen=True)
class Limits:
    """The sizes that the scheduler and the runners agree on."""

    max_model_len: int
    max_num_seqs: int  # also the number of rows of device state
    max_num_batched_tokens: int  # at least max_num_seqs
    page_size: int
    max_tokens_beside_streams: int | None = None  # a lower budget while any sequence is decoding
    num_slots: int = 0  # for recurrent states, if the model has any
    num_spare_slots: int = 0  # of those, kept for saved states however many sequences wait

    @property
    def max_running(self) -> int:
        return min(self.max_num_seqs, self.num_slots - self.num_spare_slots or self.max_num_seqs)

    def pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def peak_pages(self, num_tokens: int, window: int | None) -> int:
        """The most pages of a group that a sequence holds on its way to `num_tokens`."""
        if window is None:
            return self.pages(num_tokens)
        return min(self.pages(num_tokens), self.pages(window - 1 + self.max_num_batched_tokens) + 1)

    @property
    def table_width(self) -> int:
        """The length of a row of a page table. Triton compiles one kernel for multiples of 16."""
        return -(-self.pages(self.max_model_len) // 16) * 16


@message
@dataclass(frozen=True)
class Admission:
    """A sequence takes a row, for the first time or after a preemption."""

    row: int
    sampling: Sampling
    prompt_ids: list[int]
    output_ids: list[int]


@message
@dataclass(frozen=True)
class Scoring:
    """Prompt logprobs: the step's tokens from `first` on are followed by `targets`."""

    first: int
    targets: list[int]
    top: int


@message
@dataclass
class Step:
    """One forward pass, and the changes to the device's state that come before it."""

    admissions: list[Admission] = field(default_factory=list)
    # Writes to the page tables, which are seen as one flat array [group, row, table_width].
    table_cells: list[int] = field(default_factory=list)
    table_pages: list[int] = field(default_factory=list)
    # For each sequence: its row, its number of tokens in this step, and its length with them.
    rows: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    # With recurrent layers, the slots of its state before the step (-1: zeros) and after it.
    sources: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    # ~i stands for draw i of the step before, which the host has not seen yet.
    tokens: list[int] = field(default_factory=list)
    draws: list[int] = field(default_factory=list)  # the sequences that draw a token, by index
    logprobs: int | None = None  # the most alternatives that any draw asks for
    scorings: list[Scoring] = field(default_factory=list)
    masked: bool = False  # `Masks` follow, before the draws


@message
@dataclass(frozen=True)
class Masks:
    """The tokens that grammars allow. Draws that are not named are free."""

    draws: list[int]
    bits: bytes  # int32 [len(draws), ceil(vocab_size / 32)]


@dataclass(frozen=True)
class Result:
    """What a step brought: one entry for each of its draws, or for each of its scorings."""

    tokens: list[list[int]]  # -1 where the logits were not finite
    logprobs: list[list[TokenLogprobs]] = field(default_factory=list)
    scores: list[list[TokenLogprobs]] = field(default_factory=list)
