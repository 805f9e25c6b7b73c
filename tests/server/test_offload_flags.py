"""vLLM's and SGLang's spellings of offloading, and of KV events."""

import json
import shlex

import pytest

from nibble.engine.errors import ConfigError
from nibble.engine.frontend.llm_args import engine_config
from nibble.engine.ipc.kv_events_config import read_kv_events_config
from tests.server.test_flags import parse


def connector(name, role="kv_both", **extra):
    options = {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}
    return f"--kv-transfer-config {shlex.quote(json.dumps(options))}"


@pytest.mark.parametrize(
    ("line", "size", "ratio"),
    [
        ("--kv-offloading-size 1.5 --kv-offloading-backend native", 1.5, None),
        (connector("OffloadingConnector", cpu_bytes_to_use=2**32), 4, None),
        (connector("OffloadingConnector", cpu_bytes_to_use="X").replace('"X"', "80G"), 80, None),
        (connector("OffloadingConnector") + " --kv-offloading-size 3", 3, None),
        (connector("SimpleCPUOffloadConnector"), 8, None),
        (connector("SimpleCPUOffloadConnector", cpu_bytes_to_use_per_rank=2**30), 2, None),
        ("--kv-transfer-config.kv_connector SimpleCPUOffloadConnector", 8, None),
        ("--enable-hierarchical-cache", None, 2),
        ("--enable-hierarchical-cache --hicache-ratio 1.2 --hicache-size 0", None, 1.2),
        ("--enable-hierarchical-cache --hicache-ratio 4 --hicache-size 10", 20e9 / 2**30, None),
    ],
)
def test_every_spelling_sets_the_host_tiers_size(line, size, ratio):
    args = parse(f"m -tp 2 {line}")
    assert (args.engine.kv_offloading_size, args.engine.kv_offloading_ratio) == (size, ratio)
    assert args.warnings == []


@pytest.mark.parametrize("line", [connector("LMCacheConnectorV1"), "--enable-lmcache"])
def test_lmcaches_connector_gets_nibbles_tier_and_says_so(line, monkeypatch):
    monkeypatch.setenv("LMCACHE_MAX_LOCAL_CPU_SIZE", "20")
    args = parse(f"m -tp 2 {line}")
    assert args.engine.kv_offloading_size == 40 and "LMCache is not run" in args.warnings[0]


@pytest.mark.parametrize(
    "line",
    [
        *(f"--kv-offloading-size={value}" for value in ("lots", "-1", "nan", "inf", "")),
        "--hicache-size 10",
        "--cpu-offload-gb -3",
        "--kv-offloading-backend lmcache",
        *(f"--kv-events-config '{text}'" for text in ("{", "[]", '{"hwm": -1}', '{"topic": 1}')),
        """--kv-events-config '{"publisher": "kafka"}'""",
        """--kv-events-config '{"max_queue_size": 5}'""",
    ],
)
def test_a_value_that_cannot_work_costs_one_warning_and_not_the_launch(line):
    args = parse(f"m {line}")
    assert args.engine == parse("m").engine
    assert len(args.warnings) == 1 and args.warnings[0].startswith(line.split()[0].split("=")[0])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (connector("NixlConnector"), "--kv-offloading-size"),
        (connector("LMCacheConnectorV1", "kv_producer"), "other servers"),
        (connector("OffloadingConnector"), "cpu_bytes_to_use"),
        (connector("OffloadingConnector", cpu_bytes_to_use=[]), "not a number"),
        ("--kv-transfer-config 7", "not a JSON object"),
    ],
)
def test_a_connector_that_is_more_than_offloading_is_refused(line, words):
    with pytest.raises(ConfigError, match=words):
        parse(f"m {line}")


def test_events_are_turned_on_by_vllms_key_or_else_by_sglangs_publisher():
    zmq, key = {"publisher": "zmq"}, "enable_kv_cache_events"
    given = [{key: True}, zmq, zmq | {key: False}, {"publisher": "null"}, {"topic": "t"}]
    assert [read_kv_events_config(one).enabled for one in given] == [True] * 2 + [False] * 3


def test_llm_takes_them_as_keywords():
    events = {"enable_kv_cache_events": True, "topic": "t"}
    transfer = {"kv_connector": "SimpleCPUOffloadConnector"}
    config = engine_config("m", {"kv_events_config": events, "kv_transfer_config": transfer})
    assert (config.kv_events_config, config.kv_offloading_size) == (events, 8)
