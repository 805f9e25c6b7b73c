"""The description of a step that the scheduler sends to every model runner, and its result."""

from dataclasses import dataclass, field

from nibble.engine.ipc.codec import message
from nibble.engine.ipc.protocol import Sampling, TokenLogprobs

ANY_TOKEN = -1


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
    """The sizes that the scheduler and the model runners agree on."""

    max_model_len: int
    max_num_seqs: int  # also the number of rows of the page tables and the sampler's state
    max_num_batched_tokens: int  # at least max_num_seqs
    page_size: int
    max_tokens_while_decoding: int | None = None  # a lower token budget while any sequence decodes
    num_state_slots: int = 0  # for recurrent states, if the model has any
    num_reserved_state_slots: int = 0  # of those, the ones that only checkpoints may use
    has_host_tier: bool = False  # the runners then lay their caches out for copying
    max_windowed_pages: int = 2**31  # in the pool of each sliding-window group

    @property
    def max_running(self) -> int:
        if not self.num_state_slots:
            return self.max_num_seqs
        return min(self.max_num_seqs, self.num_state_slots - self.num_reserved_state_slots)

    def pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def peak_pages(self, num_tokens: int, window: int | None) -> int:
        """Return the most pages of a group that a sequence holds while growing to `num_tokens`."""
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
    """A sequence that starts running in a row, for the first time or after a preemption."""

    row: int
    sampling: Sampling
    prompt_ids: list[int]
    output_ids: list[int]


@message
@dataclass(frozen=True)
class PromptLogprobsSpan:
    """Asks for the logprobs of `targets`: the tokens that follow the step's, from `first` on."""

    first: int
    targets: list[int]
    top: int  # the number of top logprobs for each


@message
@dataclass(frozen=True)
class Shape:
    """What decides a step's padded size, and so its kernels and its CUDA graph."""

    num_tokens: int
    num_seqs: int
    decode_only: bool


@message
@dataclass
class Step:
    """One forward pass, and the changes to the device's state that come before it.

    A *verify step* is described as a decode step, with `num_drafts` above 0. The device drafts that
    many tokens after each sequence's own, and computes them too. If a sequence's token is a
    placeholder, its length lacks the drafts that the previous step accepted.
    """

    admissions: list[Admission] = field(default_factory=list)
    # Writes to the page tables, which are seen as one flat array [group, row, table_width].
    table_indices: list[int] = field(default_factory=list)
    table_pages: list[int] = field(default_factory=list)
    # For each sequence: its row, its number of tokens in this step, and its length with them.
    rows: list[int] = field(default_factory=list)
    query_lens: list[int] = field(default_factory=list)
    seq_lens: list[int] = field(default_factory=list)
    # With recurrent layers: where its state is before the step (-1 for zeros) and after it.
    read_state_slots: list[int] = field(default_factory=list)
    write_state_slots: list[int] = field(default_factory=list)
    # The input token ids. ~i is a placeholder for sample i of the previous step, whose token the
    # host has not seen yet.
    tokens: list[int] = field(default_factory=list)
    # Sample i is the next token of the sequence at index sample_indices[i] in the lists above.
    sample_indices: list[int] = field(default_factory=list)
    # For each sample that asks for logprobs, its number of top logprobs.
    logprobs: dict[int, int] = field(default_factory=dict)
    prompt_logprobs: list[PromptLogprobsSpan] = field(default_factory=list)
    has_masks: bool = False  # a `Masks` message follows, between the forward pass and sampling
    num_drafts: int = 0
    skips_draft_model: bool = False  # its cache gets a gap, as its drafts are hardly ever right
    # For each sequence that is not sampled, by index: the token after its chunk, for a draft model.
    next_tokens: dict[int, int] = field(default_factory=dict)
    # Of the tokens of each earlier step that rank 0 has read since it sent the previous step.
    token_checksums: list[int] = field(default_factory=list)
    # The shape that data-parallel replicas have agreed on. Such a step may have no sequence.
    padded_to: Shape | None = None
    # In a pipeline's verify step, each sequence's drafts. It may have fewer than `num_drafts`.
    drafts: list[list[int]] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        # A newly admitted sequence may read a page that another writes in the same step. The decode
        # kernel writes the cache and attends in one launch, so it cannot take such a step.
        decode_only = len(self.tokens) == len(self.rows) and not self.admissions
        return self.padded_to or Shape(len(self.tokens), len(self.rows), decode_only)


@message
@dataclass(frozen=True)
class Masks:
    """The grammar bitmasks of some of a step's samples. The others are unconstrained."""

    samples: list[int]
    bits: bytes  # int32 [len(samples), ceil(vocab_size / 32)]
    # A verify step masks only its first position. So it accepts no draft that equals a sample's
    # entry here: the token after which its mask may change, or `ANY_TOKEN`.
    last_tokens: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class HostPool:
    """The host tier's counterpart of a cache group's pages, or of the state slots."""

    size: int
    page_bytes: int  # of all ranks
    num_ranks: int = 1


@message
@dataclass(frozen=True)
class Transfer:
    """Copies between the device's cache and the host tier. It is sent between two steps.

    The copies start once the steps before them are done, the stores first. Transfers that have
    copies are numbered from 1, and run one after another.
    """

    # For each cache group, and then for the state slots: host page to device page.
    stores: list[dict[int, int]]
    loads: list[dict[int, int]]
    wait_for: int  # later steps start once the transfers up to this number are done

    @property
    def has_copies(self) -> bool:
        return any(self.stores) or any(self.loads)


@message
@dataclass(frozen=True)
class Result:
    """A step's output."""

    # For each sample: its accepted drafts, and one token more; -1 where the logits were not finite.
    tokens: list[list[int]]
    # For the samples that asked. An entry may have more top logprobs than they asked for.
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    prompt_logprobs: list[bytes] = field(default_factory=list)  # for each span, packed
    drafts: list[list[int]] = field(default_factory=list)  # in a pipeline, for the next verify step
