"""The periodic log line of throughput, queue and KV cache, with vLLM's field names."""

import asyncio
import logging
import time
from typing import NamedTuple, NoReturn

from nibble.server.serving.metrics import EngineState, Metrics

logger = logging.getLogger(__name__)


class _Counters(NamedTuple):
    seconds: float
    computed_prompt_tokens: float
    generation_tokens: float
    finished: float
    preemptions: float
    cache_queries: float
    cache_hits: float
    drafts: float
    draft_tokens: float
    accepted_tokens: float
    host_queries: float
    host_hits: float


class StatsLogger:
    def __init__(self, client: EngineState, metrics: Metrics) -> None:
        self._client, self._metrics = client, metrics
        self._previous = self._read()
        self._was_active = False
        self._hit_rate = 0.0  # in the latest interval that looked a prompt up

    async def run(self, interval: float) -> NoReturn:
        while True:
            await asyncio.sleep(interval)
            self.log()

    def log(self) -> None:
        """Log the interval since the last call. An idle server says so once, then at DEBUG."""
        current, stats = self._read(), self._client.stats
        change = _Counters(*(new - old for new, old in zip(current, self._previous, strict=True)))
        if change.cache_queries:
            self._hit_rate = change.cache_hits / change.cache_queries
        fields = [
            f"Avg prompt throughput: {change.computed_prompt_tokens / change.seconds:.1f} tokens/s",
            f"Avg generation throughput: {change.generation_tokens / change.seconds:.1f} tokens/s",
            f"Running: {stats.num_running} reqs",
            f"Waiting: {self._metrics.num_waiting} reqs",
            f"Finished: {change.finished:.0f} reqs",
            *([f"Preemptions: {change.preemptions:.0f}"] if change.preemptions else []),
            f"KV cache usage: {stats.cache_usage:.1%}",
            f"Prefix cache hit rate: {self._hit_rate:.1%}",
        ]
        if change.host_queries:
            rate = change.host_hits / change.host_queries
            fields.append(f"External prefix cache hit rate: {rate:.1%}")
        if change.draft_tokens:
            fields += [
                f"Mean acceptance length: {1 + change.accepted_tokens / change.drafts:.2f}",
                f"Avg Draft acceptance rate: {change.accepted_tokens / change.draft_tokens:.1%}",
            ]
        active = any(change[1:]) or self._client.num_unfinished > 0
        logger.log(logging.INFO if active or self._was_active else logging.DEBUG, ", ".join(fields))
        self._previous, self._was_active = current, active

    def _read(self) -> _Counters:
        replicas, stats = self._metrics.replicas, self._client.stats
        return _Counters(
            time.monotonic(),
            sum(each.prompt_tokens - each.prompt_tokens_cached for each in replicas),
            sum(each.generation_tokens for each in replicas),
            sum(sum(each.finished.values()) for each in replicas),
            stats.num_preemptions,
            stats.prefix_cache_queries,
            stats.prefix_cache_hits,
            stats.num_drafts,
            stats.num_draft_tokens,
            sum(stats.num_accepted_per_position),
            stats.host_queries,
            stats.host_hits,
        )
