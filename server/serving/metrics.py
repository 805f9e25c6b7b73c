"""Prometheus metrics under vLLM's names, so that its dashboards and routers work unchanged.

Counters are plain numbers with one writer each. prometheus_client's own would take a lock for
every token.
"""

import operator
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from nibble.engine.config import EngineConfig
from nibble.engine.ipc.protocol import Ready, SchedulerStats

_SECONDS_BUCKETS = [
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2),
    *(0.25, 0.3, 0.4, 0.5, 0.75, 1, 1.5, 2, 2.5, 5, 7.5, 10, 15, 20, 30, 40, 60, 120, 240, 480),
    *(960, 1920),
]
_TOKEN_BUCKETS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class EngineState(Protocol):
    """What the metrics read of a `Client`, or of the `Hub` of several."""

    config: EngineConfig
    ready: Ready
    replica_stats: list[SchedulerStats]

    @property
    def stats(self) -> SchedulerStats: ...
    @property
    def num_unfinished(self) -> int: ...


class Histogram:
    def __init__(self, bounds: Sequence[float] = _SECONDS_BUCKETS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._total = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._total += value

    def snapshot(self) -> list[Any]:
        return [self._total, *self._counts]

    def add(self, snapshot: Sequence[Any]) -> None:
        self._total += snapshot[0]
        self._counts = [*map(operator.add, self._counts, snapshot[1:])]

    def add_to(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        family.add_metric(labels, buckets, self._total)


class HttpMetrics(Collector):
    """Requests by route, method and status class. The caller keeps the labels' values bounded."""

    def __init__(self) -> None:
        self._requests: Counter[tuple[str, str, str]] = Counter()
        self._durations: dict[tuple[str, str], Histogram] = defaultdict(Histogram)

    def observe(self, handler: str, method: str, status: int, seconds: float) -> None:
        self._requests[handler, method, f"{status // 100}xx"] += 1
        self._durations[handler, method].observe(seconds)

    def snapshot(self) -> list[Any]:
        durations = [(route, each.snapshot()) for route, each in self._durations.copy().items()]
        return [list(self._requests.items()), durations]

    def add(self, snapshot: Sequence[Any]) -> None:
        for (handler, method, status), count in snapshot[0]:
            self._requests[handler, method, status] += count
        for (handler, method), durations in snapshot[1]:
            self._durations[handler, method].add(durations)

    def collect(self) -> Iterator[Metric]:
        names = ["handler", "method"]
        requests = CounterMetricFamily("http_requests", "Requests.", labels=[*names, "status"])
        for labels, count in list(self._requests.items()):
            requests.add_metric(labels, count)
        durations = HistogramMetricFamily(
            "http_request_duration_seconds", "Arrival to the response's end.", labels=names
        )
        for route, histogram in self._durations.copy().items():
            histogram.add_to(durations, route)
        yield from (requests, durations)


class RequestMetrics:
    """The counters and histograms of the requests that one data-parallel replica has run."""

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.prompt_tokens_cached = 0
        self.generation_tokens = 0
        self.finished = dict.fromkeys(["stop", "length", "abort", "error"], 0)
        self.histograms: list[tuple[str, str, Histogram]] = []
        add = self._add_histogram
        self.first_token = add("time_to_first_token_seconds", "Arrival to first token.")
        self.between_tokens = add("inter_token_latency_seconds", "Token to token.")
        self.latency = add("e2e_request_latency_seconds", "Arrival to last token.")
        self.queued = add("request_queue_time_seconds", "Waiting to be scheduled.")
        self.prefill = add("request_prefill_time_seconds", "Scheduled to first token.")
        self.decode = add("request_decode_time_seconds", "First token to last.")
        self.inference = add("request_inference_time_seconds", "Scheduled to last token.")
        self.per_token = add("request_time_per_output_token_seconds", "Mean token to token.")
        self.prompt_length = add("request_prompt_tokens", "Tokens in a prompt.", _TOKEN_BUCKETS)
        self.output_length = add("request_generation_tokens", "Tokens generated.", _TOKEN_BUCKETS)
        self.longest = add("request_max_num_generation_tokens", "Longest choice.", _TOKEN_BUCKETS)

    def _add_histogram(
        self, name: str, description: str, bounds: Sequence[float] = _SECONDS_BUCKETS
    ) -> Histogram:
        histogram = Histogram(bounds)
        self.histograms.append((name, description, histogram))
        return histogram

    def snapshot(self) -> list[Any]:
        counters = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        return [counters, self.finished, [each.snapshot() for _, _, each in self.histograms]]

    def add(self, snapshot: Sequence[Any]) -> None:
        counters, finished, histograms = snapshot
        for name, value in counters.items():
            setattr(self, name, getattr(self, name) + value)
        self.finished = {reason: self.finished[reason] + n for reason, n in finished.items()}
        for (_, _, histogram), counts in zip(self.histograms, histograms, strict=True):
            histogram.add(counts)


class _Sample(NamedTuple):
    """One replica's value of a metric."""

    name: str  # without `vllm:`
    description: str
    value: float | Histogram
    labels: Mapping[str, str] = {}  # besides the replica's and the model's


class Metrics(Collector):
    """All of a server's metrics. The label `engine` has the index of a data-parallel replica."""

    def __init__(self, client: EngineState, model_name: str) -> None:
        self._client, self._model_name = client, model_name
        self.replicas = [RequestMetrics() for _ in client.replica_stats]
        self.http = HttpMetrics()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    @property
    def num_waiting(self) -> int:
        """Sequences in the queue. The engine's own count misses those that it has yet to read."""
        return max(self._client.num_unfinished - self._client.stats.num_running, 0)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def snapshot(self) -> list[Any]:
        """Return what this process has counted, as a message. Any thread may call this."""
        return [self.http.snapshot(), *(replica.snapshot() for replica in self.replicas)]

    def set_to_sum(self, snapshots: Iterable[Sequence[Any]]) -> None:
        self.http, self.replicas = HttpMetrics(), [RequestMetrics() for _ in self.replicas]
        for http, *replicas in snapshots:
            self.http.add(http)
            for replica, counts in zip(self.replicas, replicas, strict=True):
                replica.add(counts)

    def collect(self) -> Iterator[Metric]:
        yield from self._families(GaugeMetricFamily, self._gauges)
        yield from self._families(CounterMetricFamily, self._counters)
        if self._client.config.speculative_config:
            yield from self._families(CounterMetricFamily, self._speculation)
        if self._client.ready.num_host_pages:
            yield from self._families(GaugeMetricFamily, self._host_tier_gauges)
            yield from self._families(CounterMetricFamily, self._host_tier_counters)
        yield from self._families(HistogramMetricFamily, self._histograms)
        yield from self.http.collect()

    def _families(self, kind: Any, samples: Callable[[int], Iterable[_Sample]]) -> Iterable[Metric]:
        """Group the samples of every replica by their names."""
        families = {}
        for replica in range(len(self.replicas)):
            for name, description, value, extra in samples(replica):
                labels = {"engine": str(replica), "model_name": self._model_name, **extra}
                if name not in families:
                    families[name] = kind(f"vllm:{name}", description, labels=list(labels))
                if isinstance(value, Histogram):
                    value.add_to(families[name], list(labels.values()))
                else:
                    families[name].add_metric(list(labels.values()), value)
        return families.values()

    def _gauges(self, replica: int) -> list[_Sample]:
        client = self._client
        stats = client.replica_stats[replica]
        waiting = self.num_waiting if len(self.replicas) == 1 else stats.num_waiting
        cache = {
            "block_size": str(client.ready.page_size),
            "cache_dtype": client.config.kv_cache_dtype,
            "num_gpu_blocks": str(client.ready.num_pages),
            "num_cpu_blocks": str(client.ready.num_host_pages),
            "enable_prefix_caching": str(client.config.enable_prefix_caching),
            "gpu_memory_utilization": str(client.config.gpu_memory_utilization),
        }
        return [
            _Sample("num_requests_running", "Sequences in the batch.", stats.num_running),
            _Sample("num_requests_waiting", "Sequences in the queue.", waiting),
            _Sample("kv_cache_usage_perc", "KV cache in use, 0 to 1.", stats.cache_usage),
            _Sample("gpu_cache_usage_perc", "Old name of kv_cache_usage_perc.", stats.cache_usage),
            _Sample("cache_config_info", "The cache's settings, as labels.", 1, cache),
        ]

    def _counters(self, replica: int) -> Iterator[_Sample]:
        stats, requests = self._client.replica_stats[replica], self.replicas[replica]
        for name, description, value in [
            ("prompt_tokens", "Prompt tokens, cached or not.", requests.prompt_tokens),
            ("prompt_tokens_cached", "Prompt tokens not computed.", requests.prompt_tokens_cached),
            ("generation_tokens", "Tokens generated.", requests.generation_tokens),
            ("num_preemptions", "Sequences put back in the queue.", stats.num_preemptions),
            ("prefix_cache_queries", "Tokens looked up in the cache.", stats.prefix_cache_queries),
            ("prefix_cache_hits", "Tokens found in the cache.", stats.prefix_cache_hits),
            ("gpu_prefix_cache_queries", "Old name of the queries.", stats.prefix_cache_queries),
            ("gpu_prefix_cache_hits", "Old name of the hits.", stats.prefix_cache_hits),
        ]:
            yield _Sample(name, description, value)
        for reason, count in requests.finished.items():
            labels = {"finished_reason": reason}
            yield _Sample("request_success", "Sequences that have ended.", count, labels)

    def _host_tier_gauges(self, replica: int) -> Iterator[_Sample]:
        stats, prefix = self._client.replica_stats[replica], "kv_offload_cpu_cache"
        yield _Sample(f"{prefix}_usage_perc", "Host tier held by loads, 0 to 1.", stats.host_usage)
        yield _Sample(f"{prefix}_fill_perc", "Host tier with a prefix, 0 to 1.", stats.host_fill)

    def _host_tier_counters(self, replica: int) -> Iterator[_Sample]:
        stats, prefix = self._client.replica_stats[replica], "external_prefix_cache"
        yield _Sample(f"{prefix}_queries", "Tokens looked up on the host.", stats.host_queries)
        yield _Sample(f"{prefix}_hits", "Tokens loaded from the host.", stats.host_hits)
        yield _Sample("kv_offload_store_bytes", "Copied to the host.", stats.host_stored_bytes)
        yield _Sample("kv_offload_load_bytes", "Copied from the host.", stats.host_loaded_bytes)

    def _speculation(self, replica: int) -> Iterator[_Sample]:
        stats, prefix = self._client.replica_stats[replica], "spec_decode_num"
        accepted = stats.num_accepted_per_position
        for name, description, value in [
            ("drafts", "Drafts verified, one for each sequence and step.", stats.num_drafts),
            ("draft_tokens", "Draft tokens verified.", stats.num_draft_tokens),
            ("accepted_tokens", "Draft tokens accepted.", sum(accepted)),
        ]:
            yield _Sample(f"{prefix}_{name}", description, value)
        for position, count in enumerate(accepted):
            yield _Sample(
                f"{prefix}_accepted_tokens_per_pos",
                "Draft tokens accepted, by their place in the draft.",
                count,
                {"position": str(position)},
            )

    def _histograms(self, replica: int) -> list[_Sample]:
        return [_Sample(*histogram) for histogram in self.replicas[replica].histograms]
