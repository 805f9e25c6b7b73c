"""Routes a request to the data-parallel replica that holds its prefix, unless that is overloaded.

The router remembers the prompts and replies of each replica, and is not told what they have
evicted. A stale entry costs little, since it only ever wins against a similar load.
"""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nibble.engine.ipc.protocol import EngineOutputs, Request

# A replica's load is its open requests, and one more for so many tokens that it has yet to prefill.
PREFILL_TOKENS_PER_REQUEST = 1024
# A replica is overloaded once its load exceeds the lowest by a quarter, by so many requests, and by
# one more for every so many tokens that its cache would save.
LOAD_RATIO = 1.25
LOAD_SLACK = 4
SAVED_TOKENS_PER_REQUEST = 256
# A hit that saves less of the prompt, such as a chat template's preamble, does not count.
MIN_SAVED_SHARE = 1 / 8
FULL_CACHE = 0.9  # Above this usage, a queue means that the replica has run out of pages.
MAX_PREFIXES = 1 << 17  # for each replica, which is about a thousand prompts of 8,000 tokens
_BLOCKS_PER_PREFIX = 32  # A block is a page or this share of the tokens before it, if that is more.

Prefixes = list[tuple[int, int]]  # the hash and the length of some prefixes, the shortest first


@dataclass
class _OpenRequest:
    request: Request
    prefixes: Prefixes  # of its prompt
    reply: list[int] = field(default_factory=list)


@dataclass
class _Replica:
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)  # the stalest first
    requests: dict[int, _OpenRequest] = field(default_factory=dict)
    prefills: dict[int, int] = field(default_factory=dict)  # uncached tokens, until a first output
    num_prefill_tokens: int = 0
    is_out_of_pages: bool = False
    last_chosen: int = 0

    @property
    def load(self) -> float:
        return len(self.requests) + self.num_prefill_tokens / PREFILL_TOKENS_PER_REQUEST

    def longest_hit(self, prefixes: Prefixes) -> int:
        held = itertools.takewhile(lambda prefix: prefix[0] in self.prefixes, prefixes)
        return max((length for _, length in held), default=0)

    def remember(self, prefixes: Prefixes) -> None:
        for key, _ in reversed(prefixes):  # so that a prompt is forgotten from its end
            self.prefixes[key] = None
            self.prefixes.move_to_end(key)
        while len(self.prefixes) > MAX_PREFIXES:
            self.prefixes.popitem(last=False)

    def end_prefill(self, request_id: int) -> None:
        self.num_prefill_tokens -= self.prefills.pop(request_id, 0)


class Router:
    """Tracks each replica's load and prefixes. It is for one thread at a time."""

    def __init__(self, size: int, max_num_seqs: int, page_size: int, prefix_caching: bool) -> None:
        self._replicas = [_Replica() for _ in range(size)]
        self._max_num_seqs, self._page_size = max_num_seqs, page_size
        self._prefix_caching = prefix_caching
        self._clock = itertools.count(1)

    def route(self, requests: Iterable[Request]) -> list[list[Request]]:
        """Choose a replica for each new request, and return each replica's requests."""
        routed: list[list[Request]] = [[] for _ in self._replicas]
        prompt, salt, prefixes = None, None, []
        for request in requests:
            if request.prompt_token_ids is not prompt or request.cache_salt != salt:
                prompt, salt = request.prompt_token_ids, request.cache_salt
                prefixes = self._prefixes(prompt, hash(salt)) if self._prefix_caching else []
            hits = [replica.longest_hit(prefixes) for replica in self._replicas]
            index = self._choose(hits, len(prompt))
            replica, uncached = self._replicas[index], len(prompt) - hits[index]
            replica.remember(prefixes)
            replica.requests[request.id] = _OpenRequest(request, prefixes)
            replica.prefills[request.id] = uncached
            replica.num_prefill_tokens += uncached
            replica.last_chosen = next(self._clock)
            routed[index].append(request)
        return routed

    def abort(self, ids: Sequence[int]) -> list[list[int]]:
        """Forget these requests, and return those of them that each replica had."""
        found = [[id_ for id_ in ids if id_ in replica.requests] for replica in self._replicas]
        for replica, own in zip(self._replicas, found, strict=True):
            for request_id in own:
                self._end(replica, request_id)
        return found

    def observe(self, outputs: EngineOutputs) -> None:
        """Update a replica's load from its outputs."""
        replica, stats = self._replicas[outputs.replica], outputs.stats
        for request_id in replica.prefills.keys() & outputs.tokens.keys():
            replica.end_prefill(request_id)
        for request_id in replica.requests.keys() & outputs.tokens.keys():
            replica.requests[request_id].reply.extend(outputs.tokens[request_id])
        for request_id in (*outputs.finished, *outputs.errors):
            self._end(replica, request_id)
        replica.is_out_of_pages = stats.num_waiting > 0 and stats.cache_usage > FULL_CACHE

    def forget_prefixes(self) -> None:
        for replica in self._replicas:
            replica.prefixes.clear()

    def _end(self, replica: _Replica, request_id: int) -> None:
        replica.end_prefill(request_id)
        ended = replica.requests.pop(request_id, None)
        if ended and ended.reply and self._prefix_caching:  # The next prompt begins with both.
            request, known = ended.request, ended.prefixes
            key, start = known[-1] if known else (hash(request.cache_salt), 0)
            rest = [*request.prompt_token_ids[start:], *ended.reply]
            replica.remember(known + self._prefixes(rest, key, start))

    def _choose(self, hits: list[int], prompt_len: int) -> int:
        replicas = self._replicas
        with_room = [index for index, replica in enumerate(replicas) if self._has_room(replica)]
        # Equal replicas take turns, so that new prefixes fill all of the caches.
        lightest, *others = sorted(
            with_room or range(len(replicas)),
            key=lambda index: (replicas[index].load, replicas[index].last_chosen),
        )
        limit = LOAD_RATIO * replicas[lightest].load + LOAD_SLACK
        chosen = lightest
        for index in others:
            is_worth = hits[index] - hits[chosen] >= max(1, MIN_SAVED_SHARE * prompt_len)
            saved = hits[index] - hits[lightest]
            if is_worth and replicas[index].load < limit + saved / SAVED_TOKENS_PER_REQUEST:
                chosen = index
        return chosen

    def _has_room(self, replica: _Replica) -> bool:
        return len(replica.requests) < self._max_num_seqs and not replica.is_out_of_pages

    def _prefixes(self, ids: Sequence[int], key: int, offset: int = 0) -> Prefixes:
        """Hash tokens in growing blocks, so that a million of them need only 300 hashes.

        They follow a prefix of `offset` tokens whose hash is `key`.
        """
        tokens, page, start = array("i", ids), self._page_size, 0
        prefixes: Prefixes = []
        while True:
            end = start + page * max(1, (offset + start) // page // _BLOCKS_PER_PREFIX)
            if end >= len(tokens):  # The last token is never taken from the cache.
                return prefixes
            key, start = hash((key, tokens[start:end].tobytes())), end
            prefixes.append((key, offset + end))
