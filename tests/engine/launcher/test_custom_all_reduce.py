"""The custom all-reduce in a model, and how the ranks decide on it."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from benchmarks.lib.tiny import oracle, tiny_checkpoint
from nibble.engine.config import EngineConfig
from nibble.engine.frontend.replicas import Replicas
from nibble.engine.ipc.protocol import Request, Sampling
from nibble.engine.worker.startup.all_reduce import judge, objection
from nibble.kernels.reference.norm import rms_norm
from tests.engine import forward
from tests.engine.launcher.launching import free_port
from tests.engine.launcher.test_data_parallel import GPU_LOAD, SIZES, generate
from tests.engine.models.published_layouts import write
from tests.engine.worker.test_loop import assert_greedy, prompt
from tests.support import distance


@pytest.mark.parametrize(
    ("own", "most"), [([4] * 7, 64), ([4, 5, 6, 9, 25, 9, 9], 8), ([20] + [4] * 6, 0)]
)
def test_it_serves_up_to_the_first_size_at_which_nccl_is_as_fast(own, most):
    tokens, reason = judge([[each, 20] for each in own])
    assert tokens == most and f"{own[0]:.1f} against 20.0 at 1" in reason


@pytest.mark.parametrize(
    ("places", "dtype", "words"),
    [
        (["a0", "b1"], torch.float16, "several hosts"),
        (["a0", "a0"], torch.float16, "share a GPU"),
        ([f"a{card}" for card in range(9)], torch.float16, "up to 8 ranks"),
        (["a0", "a1"], torch.float32, "16-bit"),
        (["a0", "a1"], torch.float16, "NVIDIA GPU"),
    ],
)
def test_it_says_why_it_cannot_serve(places, dtype, words):
    assert words in objection(torch.empty(64, 128, dtype=dtype), places)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "nemotron_h", "gemma4_text"])
def test_blocks_that_are_given_their_norms_result_compute_the_same(tmp_path, family):
    is_gemma = family == "gemma4_text"
    folder = write(tmp_path, family).folder if is_gemma else tiny_checkpoint(tmp_path, family)
    ids, fused = torch.tensor([prompt(12)]), []

    def run(ranks):
        def sum_and_norm(norm):
            fused.append(len(norm.x))
            total = ranks.attention.all_reduce(norm.x)
            return rms_norm(total, norm.weight, norm.eps, norm.residual, norm.scale)

        twin = SimpleNamespace(suits=lambda x: len(x) <= 8, sum_and_norm=sum_and_norm)
        ranks.attention.custom = twin
        return forward.run(forward.load(folder, ranks=ranks), ids, [8, 3, 1])

    assert distance(forward.on_ranks(2, run)[0], forward.run(forward.load(folder), ids)) < 1e-4
    assert 8 in fused or is_gemma


@pytest.mark.gpu
def test_two_processes_on_the_card_check_it_against_nccl_and_serve_with_it(launch, tmp_path):
    """They also sample from their shards' candidates."""
    folder = str(tiny_checkpoint(tmp_path, "qwen3_moe"))
    host = {"device": "cuda", "dtype": "float16", "gpu_memory_utilization": 0.1, "nnodes": 2}
    host |= SIZES | {
        "block_size": 16,
        "master_port": free_port(),
        "distributed_timeout_seconds": 60,
    }
    first, _ = (launch(2, "all_reduce_rank", folder, node_rank=i, **host) for i in range(2))
    requests = [Request(i, prompt(n, n), Sampling(k)) for i, (n, k) in enumerate(GPU_LOAD)]
    with contextlib.closing(Replicas(EngineConfig(folder), first)) as engine:
        engine.wait_ready()
        seen, _ = generate(engine, requests)
    assert_greedy(SimpleNamespace(oracle=oracle(tmp_path)), requests, seen)
