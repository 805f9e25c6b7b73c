"""A request's progress."""

import hashlib
from array import array

from nibble.engine.grammar.matcher import Matcher
from nibble.engine.ipc.protocol import Request, TokenLogprobs


class Sequence:
    """A request has tokens known and tokens computed, and each step narrows the gap.

    Both counts move when a step is scheduled, so `num_known` is one more than `len(tokens)` while
    the newest token is still on the device.
    """

    def __init__(self, request: Request, arrival: int, matcher: Matcher | None) -> None:
        self.id, self.sampling, self.salt = request.id, request.sampling, request.cache_salt
        self.order = (request.priority, arrival)
        self.tokens = list(request.prompt_token_ids)
        self.prompt_len = len(self.tokens)
        self.max_len = self.prompt_len + self.sampling.max_tokens
        self.stop_ids = frozenset(self.sampling.stop_token_ids)

        self.num_known = self.prompt_len
        self.num_computed = 0
        self.draw = 0  # its place among the draws of the last step in which it drew
        self.row: int | None = None  # None while it waits
        self.started = self.ended = False

        # Prompt logprobs: the positions that have been scheduled for scoring, and the results.
        self.num_to_score = 0 if self.sampling.prompt_logprobs is None else self.prompt_len - 1
        self.num_scored = 0
        self.scores: list[TokenLogprobs] = []

        self.matcher = matcher
        self.paused = False  # it waits for its matcher's next mask

        # Kept by the cache
        self.pages: list[dict[int, int]] = []  # for each group: index in the sequence to page
        self.num_pages = 0  # those that a window has left behind included
        self.keys: list[bytes] = []  # of its whole pages, as far as they have been needed
        self.num_published = 0  # pages offered to the prefix cache
        self.settled_len = 0  # up to this length its pages need no attention

        # Kept by the cache, if the model has recurrent layers
        self.source = self.target = -1  # the slots that its last chunk read and wrote
        self.chunk_start = 0  # the length that the source stands for
        self.stops: list[int] = []  # the lengths ahead at which it is to save a state, in order
        self.last_kept = 0  # the length of its newest saved state that is meant to stay

    @property
    def max_cached(self) -> int:
        """The last token is always computed, for its logits; so is each yet to be scored."""
        return self.num_scored if self.num_scored < self.num_to_score else self.num_known - 1

    def extend_keys(self, count: int, page_size: int) -> None:
        """A key is a SHA-256 chain over the salt and every token so far: none can be forged."""
        for index in range(len(self.keys), count):
            parent = self.keys[-1] if index else hashlib.sha256(ascii(self.salt).encode()).digest()
            tokens = array("i", self.tokens[index * page_size : (index + 1) * page_size])
            self.keys.append(hashlib.sha256(parent + tokens.tobytes()).digest())
