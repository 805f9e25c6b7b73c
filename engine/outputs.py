"""A request's outputs: deltas while it runs, and vLLM's output classes once it has finished."""

import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, replace

from nibble.engine.errors import NibbleError


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None  # None without detokenizing


# One position's logprobs, by token id: first the token at that position, then the top ones by rank.
Logprobs = dict[int, Logprob]
Position = dict[int, tuple[float, int]]  # the same, with only the logprob and the rank


@dataclass(slots=True)
class PackedLogprobs:
    """The logprobs of a run of positions, in 8 bytes an entry. As `Logprobs` they take 150.

    A position is its token's logprob (float32) and rank (int32), and then the `top` likeliest ids
    (int32) and their logprobs (float32). The engine sends prompt logprobs in this form too.
    """

    top: int
    data: bytearray

    @staticmethod
    def position_bytes(top: int) -> int:
        return 8 * (1 + top)

    def append(self, logprob: float, rank: int, ids: list[int], logprobs: list[float]) -> None:
        self.data += struct.pack(self._format(), logprob, rank, *ids, *logprobs)

    def own(self) -> Iterator[float]:
        """Yield the logprob of each position's own token."""
        return (row[0] for row in struct.iter_unpack(f"=f{4 + 8 * self.top}x", self.data))

    def positions(self, tokens: Iterable[int]) -> Iterator[Position]:
        """Yield the positions, given the token at each."""
        top, ranks = self.top, range(1, self.top + 1)
        for token, row in zip(tokens, struct.iter_unpack(self._format(), self.data), strict=True):
            position = {token: row[:2]}
            position.update(zip(row[2 : 2 + top], zip(row[2 + top :], ranks)))  # noqa: B905
            yield position

    def unpack(self, tokens: Sequence[int], name: Callable[[int], str | None]) -> list[Logprobs]:
        return [
            {id_: Logprob(logprob, rank, name(id_)) for id_, (logprob, rank) in position.items()}
            for position in self.positions(tokens)
        ]

    def _format(self) -> str:
        return f"=fi{self.top}i{self.top}f"


@dataclass(slots=True)
class Delta:
    """What one step added to one choice. Its text may be empty while its tokens are not."""

    index: int  # of the choice
    text: str
    token_ids: MutableSequence[int]
    num_tokens: int  # that this choice has generated, these included
    logprobs: PackedLogprobs | None = None  # a position for each token, if asked for
    finish_reason: str | None = None  # stop, length or error, on a choice's last delta
    stop_reason: int | str | None = None  # the stop string or id that matched; None for EOS
    error: NibbleError | None = None  # ends every choice: no delta follows

    def num_bytes(self) -> int:
        """Return what this delta adds to a DeltaBuffer."""
        logprobs = len(self.logprobs.data) if self.logprobs else 0
        return len(self.text.encode()) + 4 * len(self.token_ids) + logprobs


class DeltaBuffer:
    """Merges one choice's deltas, in about 8 bytes a token besides the logprobs."""

    __slots__ = ("_last", "_logprobs", "_text", "_token_ids")

    def __init__(self, first: Delta) -> None:
        self._text, self._token_ids = bytearray(first.text.encode()), array("i", first.token_ids)
        self._logprobs, self._last = first.logprobs, first

    def add(self, delta: Delta) -> None:
        self._text += delta.text.encode()
        self._token_ids.extend(delta.token_ids)
        if self._logprobs and delta.logprobs:
            self._logprobs.data += delta.logprobs.data
        self._last = delta

    def merged(self) -> Delta:
        text = self._text.decode()
        return replace(self._last, text=text, token_ids=self._token_ids, logprobs=self._logprobs)


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """A request's times in seconds, taken in the caller's process. `_ts` is time.monotonic()."""

    num_generation_tokens: int  # of all the choices
    arrival_time: float  # of time.time()
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    first_token_latency: float


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    metrics: RequestMetrics | None = None
    # Always None, as in vLLM when these features are not in use.
    lora_request: None = None
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None
    kv_transfer_params: None = None
