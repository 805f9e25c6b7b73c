"""The messages between a client and the engine's process. Prompts and outputs are token ids."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from statistics import fmean
from typing import Any, Literal

from nibble.engine.ipc.codec import message
from nibble.engine.ipc.endpoints import Endpoint


@message
@dataclass(frozen=True)
class Grammar:
    """A grammar that the output must match, from the token after `after_token_ids` if given."""

    source: str  # in llguidance's Lark, which also holds JSON schemas, regexes and choices
    after_token_ids: list[int] = field(default_factory=list)  # they end the model's reasoning
    param: str = "structured_outputs"  # the request's field that an error names
    fallback: "Grammar | None" = None  # takes this one's place if this one does not compile


@message
@dataclass(frozen=True)
class ThinkingBudget:
    """A limit on the tokens of a reply's reasoning. It needs the GrammarVocabulary."""

    num_tokens: int
    start: str  # the output has reasoning if it begins with this; empty if the prompt opened it
    end: str  # the model's own way to end it
    closing_ids: list[int]  # forced once the budget is spent
    reopening_ids: list[int] = field(default_factory=list)  # banned directly after those


@message
@dataclass(frozen=True)
class Sampling:
    """One sequence's sampling parameters. The client has checked them and filled in defaults."""

    max_tokens: int  # at least 1, and with the prompt at most the context
    seed: int = 0  # 0 to 2**63 - 1; with the position, it decides every sampled token
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_tokens: int = 0  # until then, stop_token_ids cannot be sampled
    stop_token_ids: list[int] = field(default_factory=list)  # with EOS, unless that is ignored
    logprobs: int | None = None  # how many top logprobs to return with each token
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    # Empty allows all. Never with a grammar, nor with a stop token that min_tokens holds back.
    allowed_token_ids: list[int] = field(default_factory=list)
    bad_words_token_ids: list[list[int]] = field(default_factory=list)  # the output has none whole
    thinking_budget: ThinkingBudget | None = None


# From a client to the engine


@message
@dataclass(frozen=True)
class Request:
    """One sequence to generate. An API request with `n` choices becomes `n` of these."""

    id: int  # unique among one client's requests
    prompt_token_ids: Sequence[int]  # other requests may share it
    sampling: Sampling
    cache_salt: str | None = None  # only requests with the same salt share cached prefixes
    priority: int = 0  # lower runs sooner


@message
@dataclass(frozen=True)
class GrammarVocabulary:
    """The bytes of each token. The client sends it before its first request with a grammar."""

    tokens: list[bytes]  # empty for an id that the tokenizer lacks
    special_ids: list[int]  # a grammar can name these, but no text matches them


@message
@dataclass(frozen=True)
class Submit:
    """Add these requests to the queue."""

    requests: list[Request]


@message
@dataclass(frozen=True)
class PackedSubmit:
    """A Submit in which each request leaves out what it shares with the one before it.

    So `n` choices send their prompt once, and many prompts their grammar, and the engine keeps one
    copy of each.
    """

    # id, prompt as int32 or None for the same, changed fields of Sampling, cache_salt, priority
    rows: list[tuple[int, bytes | None, dict[str, Any], str | None, int]]

    @classmethod
    def pack(cls, requests: Iterable[Request]) -> "PackedSubmit":
        submit, prompt, before = cls([]), None, vars(Sampling(1))
        for one in requests:
            ids = None if one.prompt_token_ids is prompt else array("i", one.prompt_token_ids)
            fields = vars(one.sampling)
            changes = {k: v for k, v in fields.items() if v is not before[k] and v != before[k]}
            packed = None if ids is None else ids.tobytes()
            submit.rows.append((one.id, packed, changes, one.cache_salt, one.priority))
            prompt, before = one.prompt_token_ids, fields
        return submit

    def unpack(self) -> Submit:
        requests, prompt, sampling = [], array("i"), Sampling(1)
        for request_id, packed, changes, cache_salt, priority in self.rows:
            prompt = prompt if packed is None else array("i", packed)
            sampling = replace(sampling, **changes)
            requests.append(Request(request_id, prompt, sampling, cache_salt, priority))
        return Submit(requests)


@message
@dataclass(frozen=True)
class Abort:
    """Drop these requests and free their cache. Unknown ids are ignored; there is no reply."""

    ids: list[int]


@message
@dataclass(frozen=True)
class ResetPrefixCache:
    """Forget every cached prefix."""


# From the engine to a client


@message
@dataclass(frozen=True)
class Ready:
    """The engine's first message: it can serve, with these sizes in each replica."""

    max_model_len: int
    vocab_size: int
    max_num_seqs: int
    num_pages: int
    page_size: int
    device: str
    weight_bytes: int  # on the first rank
    lm_head_screened: bool = False
    other_replicas: list[Endpoint] = field(default_factory=list)  # They wait for the client there.
    num_host_pages: int = 0  # in the cache's host tier


@message
@dataclass(frozen=True)
class TokenLogprobs:
    """One position's raw logprobs: those before temperature, penalties and bias."""

    logprob: float
    rank: int  # 1 for the likeliest token
    top_ids: list[int]
    top_logprobs: list[float]


@message
@dataclass(frozen=True)
class SchedulerStats:
    """The state of the queue and the KV cache, for the metrics."""

    num_running: int = 0
    num_waiting: int = 0
    cache_usage: float = 0.0  # the share of pages that running requests hold
    num_preemptions: int = 0  # this and the next two count from start-up
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    # Speculative decoding, from start-up. A draft is one sequence's draft tokens in one step.
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_per_position: list[int] = field(default_factory=list)  # empty without speculation
    # The cache's host tier. The counts are from start-up.
    host_usage: float = 0.0  # the share of its pages that loads hold
    host_fill: float = 0.0  # the share that holds a cached prefix
    host_queries: int = 0  # prompt tokens that the device's cache lacked
    host_hits: int = 0
    host_stored_bytes: int = 0
    host_loaded_bytes: int = 0

    @classmethod
    def total(cls, replicas: Sequence["SchedulerStats"]) -> "SchedulerStats":
        """Sum the counts of several replicas, and average their shares."""

        def combine(values: list[Any]) -> Any:
            if isinstance(values[0], list):
                return [*map(sum, zip_longest(*values, fillvalue=0))]
            return fmean(values) if isinstance(values[0], float) else sum(values)

        return cls(**{name: combine([vars(one)[name] for one in replicas]) for name in vars(cls())})


@message
@dataclass(frozen=True)
class RequestFailure:
    """Why the engine ended a request without finishing it."""

    message: str
    # invalid_grammar is the caller's to fix (a 400). internal is not (a 500).
    kind: Literal["invalid_grammar", "internal"] = "internal"


@message
@dataclass(frozen=True)
class EngineOutputs:
    """One step's outputs, by request id. One is also sent when only the stats have changed."""

    stats: SchedulerStats
    # The requests that were scheduled for the first time, with their cached prompt tokens.
    scheduled: dict[int, int] = field(default_factory=dict)
    tokens: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)  # one for each token
    # For every prompt token but the first, as the data of outputs.PackedLogprobs. They are sent
    # once, with the request's first token.
    prompt_logprobs: dict[int, bytes] = field(default_factory=dict)
    finished: dict[int, str] = field(default_factory=dict)  # stop (the token is sent) or length
    errors: dict[int, RequestFailure] = field(default_factory=dict)  # these requests have ended too
    replica: int = 0
