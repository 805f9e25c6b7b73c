"""What comes back: deltas while a request runs, and vLLM's output classes once it has ended."""

from dataclasses import dataclass

from nibble.engine.errors import NibbleError


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None  # None without detokenizing


# One position, by token id: first the token that stands there, then the alternatives by rank.
Logprobs = dict[int, Logprob]


@dataclass(slots=True)
class Delta:
    """What one step added to one choice. Its text may be empty while its tokens are not."""

    index: int  # of the choice
    text: str
    token_ids: list[int]
    num_tokens: int  # that this choice has generated, these included
    logprobs: list[Logprobs] | None = None  # one for each token, if asked for
    finish_reason: str | None = None  # stop, length or error, on a choice's last delta
    stop_reason: int | str | None = None  # the stop string or id that matched; None for EOS
    error: NibbleError | None = None  # ends every choice: no delta follows


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
