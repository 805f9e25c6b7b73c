"""The benchmarks of offloading, at a tiny size."""

import pytest

from benchmarks.engine import multi_turn
from benchmarks.lib.models import MODELS
from tests.test_benchmarks import SMALL


@pytest.mark.slow
def test_the_multi_turn_load_misses_the_devices_cache_and_hits_the_hosts():
    config = MODELS["qwen3-30b-nvfp4"] | SMALL | {"dtype": "bfloat16"}
    load = multi_turn.Load(6, 160, 8, 4, streams=2, stream_tokens=8, turn_seconds=0, host_gib=0.01)
    tiered, plain = (multi_turn.measure(config, load, tier) for tier in (True, False))
    assert (tiered["cached_tokens"], plain["cached_tokens"]) == (160, 0)
    assert min(tiered.values()) > 0 and len(tiered) == 6
