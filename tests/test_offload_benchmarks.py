"""The benchmarks of offloading, at a tiny size."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.engine import expert_offload, expert_routing, multi_turn
from benchmarks.lib.models import MODELS
from benchmarks.lib.tiny import tiny_checkpoint
from nibble.kernels.dispatch.machine import profile
from tests.test_benchmarks import SMALL


@pytest.mark.slow
def test_the_multi_turn_load_misses_the_devices_cache_and_hits_the_hosts():
    config = MODELS["qwen3-30b-nvfp4"] | SMALL | {"dtype": "bfloat16"}
    load = multi_turn.Load(6, 160, 8, 4, streams=2, stream_tokens=8, turn_seconds=0, host_gib=0.01)
    tiered, plain = (multi_turn.measure(config, load, tier) for tier in (True, False))
    assert (tiered["cached_tokens"], plain["cached_tokens"]) == (160, 0)
    assert min(tiered.values()) > 0 and len(tiered) == 6


@pytest.mark.slow
def test_offloaded_rates_are_compared_with_the_bytes_that_must_cross_the_link(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(expert_offload.GPT_OSS_120B))
    planned = expert_offload.plan(tmp_path, {"gpu_memory_utilization": 0.3}, profile("h100"))
    timer = SimpleNamespace(decode_rate=lambda *_, **__: 32, best=lambda *_, **__: 2, repeats=0)
    result = expert_offload.measure(timer, planned, planned["host_bytes"], 8, 100)
    assert 0.6 < planned["share_on_host"] < 0.9
    assert result["decode_share_of_limit"] == pytest.approx(1)  # A token uses 4 of 128 experts.
    assert result["prefill_share_of_limit"] == pytest.approx(0.5)


@pytest.mark.slow
def test_routes_are_recorded_for_each_token_and_a_skew_is_learnt(tmp_path):
    used = expert_routing.record_routes(
        str(tiny_checkpoint(tmp_path, "mixtral")), ["a" * 99] * 2, 9
    )
    assert used.shape == (2, 18, 4) and (used.sum(axis=2) == 2).all()
    last_two = np.tile(np.arange(8) >= 6, (1, 400, 1))
    quarter, *_ = expert_routing.compare(last_two)
    assert quarter["miss_rate"] < 0.02 and 0.7 < quarter["uniform_miss_rate"] < 0.8
