import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibble.engine.config import EngineConfig, flag
from nibble.engine.errors import ConfigError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", ""),
        ("model", None),
        ("dtype", "int8"),
        ("dtype", torch.float64),
        ("device", "tpu"),
        ("load_format", "pt"),
        ("tensor_parallel_size", 0),
        ("tensor_parallel_size", "2"),
        ("tensor_parallel_size", True),
        ("max_model_len", -5),
        ("max_num_seqs", 1.5),
        ("block_size", 24),
        ("gpu_memory_utilization", 90),
        ("gpu_memory_utilization", math.nan),
        ("enforce_eager", "false"),
        ("seed", 2**64),
        ("hf_overrides", lambda config: config),
        ("hf_overrides", {"a": object()}),
        ("master_port", 70_000),
        ("node_rank", 1),
        ("nnodes", 2),
        ("distributed_backend", "mpi"),
        ("distributed_timeout_seconds", 0),
    ],
)
def test_a_value_that_cannot_work_names_its_option(name, value):
    with pytest.raises(ConfigError, match=f"^{flag(name)} "):
        EngineConfig(**{"model": "m", name: value})


def test_what_scripts_pass_becomes_plain_values():
    config = EngineConfig(
        Path("a/b"), dtype=torch.half, max_num_seqs=np.int64(4), hf_overrides=None
    )
    assert config == EngineConfig("a/b", dtype="half", max_num_seqs=4)
    assert (config.dtype, type(config.max_num_seqs)) == ("float16", int)


@given(st.integers(1, 9), st.integers(0, 40))
def test_hosts_share_out_the_ranks_evenly_and_in_order(nnodes, extra):
    config = EngineConfig("m", tensor_parallel_size=nnodes + extra, nnodes=nnodes)
    shares = [config.ranks_of(node) for node in range(nnodes)]
    assert [rank for share in shares for rank in share] == list(range(nnodes + extra))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
