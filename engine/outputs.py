"""A request's outputs: deltas while it runs, and vLLM's output classes once it has finished."""

from dataclasses import dataclass

from nibble.engine.errors import NibbleError


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None  # None without detokenizing


# One position's logprobs, by token id: first the token at that position, then the top ones by rank.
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
