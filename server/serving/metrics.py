"""Prometheus metrics under vLLM's names, so that its dashboards and routers work unchanged.

Counts are plain numbers with one writer each: prometheus_client's own take a lock for every token.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from nibble.engine.frontend.client import Client

_SECONDS = [
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2),
    *(0.25, 0.3, 0.4, 0.5, 0.75, 1, 1.5, 2, 2.5, 5, 7.5, 10, 15, 20, 30, 40, 60, 120, 240, 480),
    *(960, 1920),
]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Histogram:
    def __init__(self, name: str, about: str, bounds: Sequence[float] = _SECONDS) -> None:
        self.name, self.about, self.bounds = name, about, bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Metrics(Collector):
    def __init__(self, client: Client, model_name: str) -> None:
        self._client = client
        self._labels = {"engine": "0", "model_name": model_name}
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.finished = dict.fromkeys(["stop", "length", "abort", "error"], 0)
        self.first_token = Histogram("time_to_first_token_seconds", "Arrival to first token.")
        self.between_tokens = Histogram("inter_token_latency_seconds", "Token to token.")
        self.latency = Histogram("e2e_request_latency_seconds", "Arrival to last token.")
        self.queued = Histogram("request_queue_time_seconds", "Waiting to be scheduled.")
        self.prefill = Histogram("request_prefill_time_seconds", "Scheduled to first token.")
        self.decode = Histogram("request_decode_time_seconds", "First token to last.")
        self.inference = Histogram("request_inference_time_seconds", "Scheduled to last token.")
        self.per_token = Histogram("request_time_per_output_token_seconds", "Mean token to token.")
        self.prompt_length = Histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self.output_length = Histogram("request_generation_tokens", "Tokens generated.", _TOKENS)
        self.longest = Histogram("request_max_num_generation_tokens", "Longest choice.", _TOKENS)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._counters()
        names, values = list(self._labels), list(self._labels.values())
        for histogram in vars(self).values():
            if isinstance(histogram, Histogram):
                bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
                buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
                family = HistogramMetricFamily(
                    f"vllm:{histogram.name}", histogram.about, labels=names
                )
                family.add_metric(values, buckets, histogram.total)
                yield family

    def _gauges(self) -> Iterator[Metric]:
        client = self._client
        stats = client.stats
        # The engine's own count is a step old, and misses a burst that it has yet to read.
        waiting = max(client.num_unfinished - stats.num_running, 0)
        cache = {
            "block_size": str(client.ready.page_size),
            "cache_dtype": client.config.kv_cache_dtype,
            "num_gpu_blocks": str(client.ready.num_pages),
            "enable_prefix_caching": str(client.config.enable_prefix_caching),
            "gpu_memory_utilization": str(client.config.gpu_memory_utilization),
        }
        gauges: list[tuple[str, str, float, dict[str, str]]] = [
            ("num_requests_running", "Sequences in the batch.", stats.num_running, {}),
            ("num_requests_waiting", "Sequences in the queue.", waiting, {}),
            ("kv_cache_usage_perc", "Share of the cache in use, 0 to 1.", stats.cache_usage, {}),
            ("gpu_cache_usage_perc", "Old name of kv_cache_usage_perc.", stats.cache_usage, {}),
            ("cache_config_info", "The cache's settings, as labels.", 1, cache),
        ]
        for name, about, value, extra in gauges:
            labels = self._labels | extra
            family = GaugeMetricFamily(f"vllm:{name}", about, labels=list(labels))
            family.add_metric(list(labels.values()), value)
            yield family

    def _counters(self) -> Iterator[Metric]:
        stats = self._client.stats
        names, values = list(self._labels), list(self._labels.values())
        for name, about, value in [
            ("prompt_tokens", "Prompt tokens taken in.", self.prompt_tokens),
            ("generation_tokens", "Tokens generated.", self.generation_tokens),
            ("num_preemptions", "Sequences put back in the queue.", stats.num_preemptions),
            ("prefix_cache_queries", "Tokens looked up in the cache.", stats.prefix_cache_queries),
            ("prefix_cache_hits", "Tokens found in the cache.", stats.prefix_cache_hits),
            ("gpu_prefix_cache_queries", "Old name of the queries.", stats.prefix_cache_queries),
            ("gpu_prefix_cache_hits", "Old name of the hits.", stats.prefix_cache_hits),
        ]:
            family = CounterMetricFamily(f"vllm:{name}", about, labels=names)
            family.add_metric(values, value)
            yield family
        family = CounterMetricFamily(
            "vllm:request_success", "Sequences that have ended.", labels=[*names, "finished_reason"]
        )
        for reason, count in self.finished.items():
            family.add_metric([*values, reason], count)
        yield family
