"""The scheduler's record of one request."""

import hashlib
from array import array
from typing import cast

from nibble.engine.grammar.matcher import Matcher
from nibble.engine.ipc.protocol import Request


class Sequence:
    """One request's progress: each step brings `num_computed` closer to `num_known`.

    Both counts move when a step is scheduled, so `num_known` is one more than `len(tokens)` while
    the newest token is still on the device. A verify step moves them by the one token that is
    certain, so they are lower bounds until its result is read. The device has the true length,
    which is at most `num_unverified` more.
    """

    def __init__(self, request: Request, arrival: int, matcher: Matcher | None) -> None:
        self.id, self.sampling, self.salt = request.id, request.sampling, request.cache_salt
        self.order = (request.priority, arrival)
        # Until `start`, this is the prompt itself, which a request's choices share.
        self.tokens = cast(list[int], request.prompt_token_ids)
        self.prompt_len = len(self.tokens)
        self.max_len = self.prompt_len + self.sampling.max_tokens
        self.stop_ids = frozenset[int]()

        self.num_known = self.prompt_len
        self.num_computed = 0
        self.num_unverified = 0  # draft tokens in the steps in flight
        self.drafts: list[int] = []  # in a pipeline, those that its last step has proposed
        self.last_sample = 0  # its position among the samples of the last step that sampled for it
        self.row: int | None = None  # of the page tables and the sampler's state; None if waiting
        self.started = self.ended = False

        # Prompt logprobs: how many are wanted, how many have been scheduled, and the results.
        wanted = self.sampling.prompt_logprobs is not None
        self.num_prompt_logprobs = self.prompt_len - 1 if wanted else 0
        self.num_scheduled_prompt_logprobs = 0
        self.prompt_logprobs: list[bytes] = []  # packed, a span each

        self.matcher = matcher
        self.paused = False  # it waits for its matcher's next mask

        # Maintained by the KV cache manager.
        self.pages: list[dict[int, int]] = []  # for each cache group: page index to page number
        self.num_pages = 0  # including those that a sliding window has freed
        self.page_hashes: list[bytes] = []  # of its full pages, computed on demand
        self.num_cached_pages = 0  # the pages that have been entered in the prefix cache
        self.allocated_len = 0  # up to this length, no page has to be allocated or freed

        # Maintained by the state cache, if the model has recurrent layers.
        self.read_state_slot = self.write_state_slot = -1  # those of its last chunk
        self.chunk_start = 0  # the length before its last chunk
        self.checkpoint_lengths: list[int] = []  # where it is yet to save a checkpoint, ascending
        self.last_checkpoint_len = 0  # of its newest checkpoint that is not a rolling one

        # Maintained by the host tier, if there is one.
        self.num_loads = 0  # since it last ran
        self.num_device_hits: int | None = None  # the tokens that were cached before any load

    @property
    def is_constrained(self) -> bool:
        """Whether each of its masks depends on the token before, so that it can accept no draft."""
        matcher = self.matcher
        return matcher is not None and not matcher.idle and matcher.free_until is None

    def start(self) -> None:
        """Build what a running sequence needs. A queued one holds little memory of its own."""
        self.tokens, self.stop_ids = list(self.tokens), frozenset(self.sampling.stop_token_ids)
        self.started = True

    @property
    def max_cached(self) -> int:
        """The longest usable prefix hit. Tokens whose logits are still needed must be computed."""
        if self.num_scheduled_prompt_logprobs < self.num_prompt_logprobs:
            return self.num_scheduled_prompt_logprobs
        return self.num_known - 1

    def extend_hashes(self, count: int, page_size: int) -> None:
        """Hash the first `count` pages, as an unforgeable SHA-256 chain over salt and tokens."""
        hashes = self.page_hashes
        for index in range(len(hashes), count):
            parent = hashes[-1] if index else hashlib.sha256(ascii(self.salt).encode()).digest()
            tokens = array("i", self.tokens[index * page_size : (index + 1) * page_size])
            hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
