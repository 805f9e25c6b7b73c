"""Whole models with --cpu-offload-gb."""

import json
import logging
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.engine.expert_offload import GPT_OSS_120B
from benchmarks.lib.models import MODELS
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.distributed.host_memory import GIB, HostMemory
from nibble.engine.errors import EngineError
from nibble.engine.ipc.protocol import Request, Sampling
from nibble.engine.layers.feed_forward import MoE
from nibble.engine.tools.explain import explain
from nibble.engine.worker.main import _OUT_OF_MEMORY_ADVICE
from nibble.engine.worker.startup import offload_experts
from nibble.engine.worker.startup.load_model import load_model
from nibble.engine.worker.startup.offload_experts import OffloadRequest, request_offload
from nibble.kernels.dispatch.machine import profile
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.fetch import FetchProbe
from nibble.kernels.dispatch.probes.gemm import GemmProbe
from nibble.kernels.dispatch.probes.operation import BoundProbe
from nibble.server.cli.main import main
from tests.engine import forward
from tests.engine.worker.test_loop import prompt, run, start
from tests.support import DEVICE

PLENTY = HostMemory("the host", 0, GIB)


def write_config(folder, size, layers, experts):
    config = MODELS["qwen3-30b-nvfp4"] | {"vocab_size": 256, "num_hidden_layers": layers}
    config |= {"hidden_size": size, "moe_intermediate_size": size, "head_dim": max(size // 2, 32)}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"num_experts": experts, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder, request, **options):
    config = EngineConfig(str(folder), load_format="dummy", dtype="float16", max_model_len=64)
    return load_model(config, Ranks(), DEVICE, True, request, **options)


@pytest.mark.slow
def test_a_model_gives_the_same_logits_passes_its_check_and_counts_what_it_frees(tmp_path):
    folder, ids = write_config(tmp_path, 32, 4, 4), torch.tensor([prompt(2)])
    whole, split = load(folder, None), load(folder, OffloadRequest(4000, PLENTY), checking=True)
    assert 4000 <= whole.weight_bytes - split.weight_bytes < 8000
    assert torch.equal(forward.run(whole, ids), forward.run(split, ids))
    check = split.backend.self_check
    check.probes = {
        key: probe
        for key, probe in check.probes.items()
        if (isinstance(probe, GemmProbe) and probe.choice.layer.routed)
        or (isinstance(probe, BoundProbe) and isinstance(probe.probe, FetchProbe))
    }
    assert {kernel.name for kernel in check.verify(StepLimits(1))} >= {"fetch_experts", "moe_gemv"}


def test_a_size_beyond_the_hosts_memory_or_the_experts_is_cut_down_and_reported(tmp_path, caplog):
    folder, small = write_config(tmp_path, 32, 8, 4), HostMemory("the container", 0, 40_000)
    with caplog.at_level(logging.WARNING):
        model = load(folder, OffloadRequest(GIB, small))
        assert "cut down" in caplog.text and "the container has" in caplog.text
        stacks = [block.stacks[0] for block in model.blocks if isinstance(block, MoE)]
        assert 30_000 < sum(rows.nbytes for stack in stacks for rows in stack.on_host) <= 40_000
        load(folder, OffloadRequest(GIB // 2, PLENTY))
        assert "frees only" in caplog.text


@pytest.mark.slow
def test_explain_foresees_the_loaders_split(tmp_path):
    folder, request = write_config(tmp_path, 32, 8, 8), OffloadRequest(30_000, PLENTY)
    config = EngineConfig(str(folder), dtype="float16", cpu_offload_gb=request.nbytes / GIB)
    (rank,) = explain(config, profile("h100")).ranks
    model = load(folder, request)
    stacks = [block.stacks[0] for block in model.blocks if isinstance(block, MoE)]
    assert rank.offload.host_bytes == sum(rows.nbytes for s in stacks for rows in s.on_host)
    assert rank.offload.bytes_per_token == rank.offload.host_bytes * 2 / 8
    assert rank.offload.saved_bytes == load(folder, None).weight_bytes - model.weight_bytes
    assert explain(config, profile("spark")).ranks[0].offload.host_bytes == 0


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_told_the_least_size_that_does(tmp_path, capsys, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_120B))

    def ask(size, *flags):
        line = ["explain", tmp_path, "--gpu", "l4", "--cpu-offload-gb", size, *flags]
        assert main([*map(str, line)]) == 0
        return capsys.readouterr().out

    least, whole = map(int, re.findall(r"--cpu-offload-gb (\d+) is the least", ask(0)))
    assert 40 < least < whole < 56
    assert "It does not fit" in ask(least - 1) and "context shortened" in ask(least)
    assert re.search(r"limits one stream to \d\d tokens/s.*context of 131,072", ask(whole), re.S)
    for fixed in ("--kv-cache-memory-bytes", "6G"), ("--num-gpu-blocks-override", 10_000):
        assert "It does not fit" in ask(least, *fixed)
    one, two = (re.search(r"stream to (\d+)", ask(40 // n, "-pp", n))[1] for n in (1, 2))
    assert int(two) == pytest.approx(int(one), rel=0.15)  # The stages fetch one after the other.

    def exhausted(*_):
        raise EngineError(f"rank 0 ran out of memory. {_OUT_OF_MEMORY_ADVICE['starting']}")

    monkeypatch.setattr("nibble.server.cli.serve.launch_engine", mock.Mock())
    monkeypatch.setattr("nibble.engine.frontend.client.Client", exhausted)
    monkeypatch.setattr("nibble.engine.tools.explain.explain", lambda c: explain(c, profile("l4")))
    assert main(["serve", str(tmp_path), "--port", "0"]) == 1
    assert f"--cpu-offload-gb {least} is the least" in capsys.readouterr().err


@pytest.mark.parametrize(("device", "words"), [("cpu", "on the CPU"), ("cuda", "shares the host")])
def test_where_it_cannot_help_the_log_says_so(device, words, monkeypatch, caplog):
    monkeypatch.setattr(offload_experts, "has_unified_memory", lambda _: True)
    config = EngineConfig("m", cpu_offload_gb=1)
    assert request_offload(config, torch.device(device), Control()) is None
    assert words in caplog.text


@pytest.mark.gpu
def test_cuda_graphs_fetch_and_stream_without_waiting_and_change_no_bit(tmp_path):
    model = SimpleNamespace(folder=write_config(tmp_path, 256, 8, 16))
    options = {"load_format": "dummy", "dtype": "bfloat16", "max_num_batched_tokens": 128}
    requests = [Request(i, prompt(n, i), Sampling(40, logprobs=1)) for i, n in enumerate([200, 9])]
    outputs = []
    for size in (0, 0.004):
        engine = start(model, cpu_offload_gb=size, max_num_seqs=2, **options)
        torch.cuda.set_sync_debug_mode("error")
        try:
            seen = run(engine, requests)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        outputs.append([(seen[i].tokens, seen[i].logprobs) for i in range(2)])
    stacks = [block.stacks[0] for block in engine.runner.model.blocks if isinstance(block, MoE)]
    assert len(engine.runner.graphs) and all(0 < s.rows.num_resident < 16 for s in stacks)
    assert outputs[0] == outputs[1]
