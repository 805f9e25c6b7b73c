"""Data-parallel replicas in real processes give what one rank gives, and fail as one engine.

Each family runs on one of the meshes. With NIBBLE_TEST_EVERY_MESH=1 it runs on all three.
"""

import contextlib
import os
import signal
from collections import defaultdict
from functools import lru_cache, partial
from types import SimpleNamespace

import pytest

from benchmarks.lib.tiny import FAMILIES, oracle, tiny_checkpoint
from nibble.engine import LLM, SamplingParams
from nibble.engine.config import EngineConfig
from nibble.engine.errors import EngineError
from nibble.engine.frontend.replicas import Replicas
from nibble.engine.ipc.endpoints import connect
from nibble.engine.ipc.protocol import Abort, PackedSubmit, Request, Sampling, SchedulerStats
from tests.engine.drafts.random_drafts import with_mtp
from tests.engine.drafts.test_draft_models import trained
from tests.engine.launcher.launching import eventually, free_port, launcher, running
from tests.engine.models import published_layouts, sparse_layouts
from tests.engine.worker.test_loop import assert_greedy, prompt, run, start
from tests.support import ON_GPU

on_cpu = pytest.mark.skipif(ON_GPU, reason="it compares with one rank on the CPU, in float32")
MESHES = {"2x1": (2, 1), "3x1": (3, 1), "2x2": (2, 2)}  # replicas, and shards of each
LAYOUTS = published_layouts.LAYOUTS | sparse_layouts.LAYOUTS
# The cache holds one long sequence and little else, so the others are preempted.
SIZES = {
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "block_size": 4,
    "num_gpu_blocks_override": 16,
}
# These share a prefix, so they crowd one replica. The others run short requests, and then idle.
CROWD = [
    Request(i, prompt(16) + prompt(3 + i, i + 1), Sampling(14, i, temperature=i % 2, logprobs=0))
    for i in range(4)
]
LONG, SHORT = (Request(n, prompt(n, n), Sampling(3, logprobs=0)) for n in (45, 5))
HUNG_UP = Request(99, prompt(2, 99), Sampling(60))
GPU_LOAD = [(5, 50), (3, 4), (14, 25), (9, 8), (45, 10)]  # tokens of prompt and of output


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Gives a family's folder, and what one rank says about the requests."""
    made = {}

    def model(family, **config):
        if (key := (family, *config)) not in made:
            folder = tmp_path_factory.mktemp(family)
            if family in FAMILIES:
                tiny_checkpoint(folder, family, **config)
            else:
                folder = published_layouts.write(folder, family, 0, LAYOUTS).folder
            engine = start(SimpleNamespace(folder=folder), overlap=False)
            made[key] = folder, run(engine, [*CROWD, LONG, SHORT])
        return made[key]

    return model


@pytest.fixture(scope="module")
def ranks_of():
    """Gives a mesh's processes, which stay until another mesh is asked for."""
    with contextlib.ExitStack() as stack:

        @lru_cache(maxsize=1)
        def ranks(replicas, shards):
            stack.close()
            launch = stack.enter_context(launcher())
            engine = launch(shards, "replica_rank", data_parallel_size=replicas, dtype="float32")
            eventually(lambda: len(engine.pids) == replicas * shards)  # See `test_results.ranks`.
            engine.shape = replicas, shards
            return engine

        yield ranks


@contextlib.contextmanager
def serving(ranks, folder, overlap=True, **options):
    """Have the ranks load a model, and give the client's handle on its replicas."""
    ranks.send([{"model": str(folder)} | SIZES | options, overlap])
    ready, endpoint, num_graphs = ranks.receive()
    process = SimpleNamespace(
        channel=connect(endpoint), wait_ready=lambda: ready, wait=ranks.wait, close=lambda: None
    )
    with contextlib.closing(Replicas(EngineConfig(str(folder)), process)) as replicas:
        replicas.wait_ready()
        replicas.num_graphs = num_graphs
        yield replicas


def generate(replicas, requests, later=()):
    """Submit `requests`, and `later` after the first tokens. `HUNG_UP` is aborted at its first."""
    seen, stats = defaultdict(lambda: SimpleNamespace(tokens=[], logprobs=[])), {}
    unfinished = {request.id for request in (*requests, *later)} - {HUNG_UP.id}
    replicas.send(PackedSubmit.pack(requests))
    while unfinished:
        outputs = replicas.receive()
        assert not outputs.errors
        stats[outputs.replica] = outputs.stats
        for request_id, tokens in outputs.tokens.items():
            seen[request_id].tokens += tokens
            seen[request_id].logprobs += outputs.logprobs.get(request_id, [])
            seen[request_id].replica = outputs.replica
        if outputs.tokens and later:
            replicas.send(PackedSubmit.pack(later))
            later = ()
        if HUNG_UP.id in outputs.tokens:
            replicas.send(Abort([HUNG_UP.id]))
        unfinished -= outputs.finished.keys()
    return seen, SchedulerStats.total(list(stats.values()))


def assert_same_answers(seen, expected):
    for request in (*CROWD, LONG, SHORT):
        got, wanted = seen[request.id], expected[request.id]
        assert got.tokens == wanted.tokens
        logprobs = [pytest.approx(entry.logprob, abs=1e-3) for entry in wanted.logprobs]
        assert [entry.logprob for entry in got.logprobs] == logprobs


def check_uneven_load(ranks, model, **options):
    folder, expected = model
    with serving(ranks, folder, **options) as replicas:
        seen, stats = generate(replicas, [*CROWD, HUNG_UP, SHORT], [LONG])
    assert_same_answers(seen, expected)
    assert len({seen[request.id].replica for request in CROWD}) == 1
    assert {each.replica for each in seen.values()} == set(range(ranks.shape[0]))
    assert stats.num_preemptions
    return stats


def check_family(ranks, tiny, family):
    # Over the meshes, each family meets both splits of the experts, and padded and exact steps.
    by_expert = (len(family) + ranks.shape[1]) % 2 == 0
    overlap = ranks.shape != MESHES["3x1"]
    options = {"enable_expert_parallel": by_expert, "overlap": overlap}
    if family == "deepseek_v4":  # Its pages hold 16 tokens.
        options["num_gpu_blocks_override"] = 4
    check_uneven_load(ranks, tiny(family), **options)


def check_latent_experts_on_too_many_ranks(ranks, tiny):
    latent = {"moe_latent_size": 32, "n_routed_experts": 2, "num_experts_per_tok": 1}
    check_uneven_load(ranks, tiny("nemotron_h", **latent), enable_expert_parallel=True)


def check_adaptive_ngrams_in_a_hybrid(ranks, tiny):
    draft = {"method": "ngram", "num_speculative_tokens": 2}
    assert check_uneven_load(ranks, tiny("qwen3_next"), speculative_config=draft).num_drafts


def check_a_trained_mtp_layer_with_experts(ranks, tiny):
    folder, draft, expected = trained("qwen3_5_moe-mtp")
    lengths = [16, 6, 11]  # The replicas fall idle one after the other.
    requests = [Request(i, expected["prompts"][i], Sampling(n)) for i, n in enumerate(lengths)]
    options = {"max_model_len": 128, "num_gpu_blocks_override": 128}
    options["speculative_config"] = draft | {"adaptive": False}
    with serving(ranks, folder, **options) as replicas:
        seen, stats = generate(replicas, requests)
    for request_id, length in enumerate(lengths):
        assert seen[request_id].tokens == expected["greedy_tokens"][request_id][:length]
    assert sum(stats.num_accepted_per_position) > stats.num_drafts / 2


def cases():
    """List the checks by mesh, so that one set of processes runs all of a mesh's."""
    checks = {
        "latent": check_latent_experts_on_too_many_ranks,
        "ngram": check_adaptive_ngrams_in_a_hybrid,
        "mtp": check_a_trained_mtp_layer_with_experts,
    }
    checks |= {family: partial(check_family, family=family) for family in FAMILIES | LAYOUTS}
    for turn, mesh in enumerate(reversed(MESHES)):
        own = slice(None) if os.environ.get("NIBBLE_TEST_EVERY_MESH") else slice(turn, None, 3)
        for name in list(checks)[own]:
            yield pytest.param(mesh, checks[name], id=f"{mesh}-{name}")


@pytest.mark.slow
@on_cpu
@pytest.mark.parametrize(("mesh", "check"), list(cases()))
def test_replicas_give_the_one_rank_result_under_uneven_load(ranks_of, tiny, mesh, check):
    check(ranks_of(*MESHES[mesh]), tiny)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe"])
def test_two_replicas_share_the_card_over_nccl_in_cuda_graphs(launch, tmp_path, family):
    options = {"enable_expert_parallel": True, "block_size": 16, "num_gpu_blocks_override": 4}
    if family == "deepseek_v3":
        with_mtp(tmp_path, family)
        draft = {"method": "mtp", "num_speculative_tokens": 1, "adaptive": False}
        options |= {"speculative_config": draft, "enable_expert_parallel": False}
    else:
        tiny_checkpoint(tmp_path, family)
    host = {"device": "cuda", "dtype": "float16", "gpu_memory_utilization": 0.1}
    host |= {"data_parallel_size": 2, "data_parallel_size_local": 1, "master_port": free_port()}
    first, _ = (launch(1, "replica_rank", data_parallel_start_rank=i, **host) for i in range(2))
    requests = [Request(i, prompt(n, n), Sampling(k)) for i, (n, k) in enumerate(GPU_LOAD)]
    with serving(first, tmp_path, **options) as replicas:
        seen, stats = generate(replicas, [*requests[:-1], HUNG_UP], requests[-1:])
        assert replicas.num_graphs
    assert bool(stats.num_drafts) == ("speculative_config" in options)
    assert {each.replica for each in seen.values()} == {0, 1}
    assert_greedy(SimpleNamespace(oracle=oracle(tmp_path)), requests, seen)


@pytest.mark.slow
@on_cpu
def test_two_hosts_serve_under_vllms_flags_until_an_idle_replica_freezes(launch, tiny):
    folder, expected = tiny("qwen3_moe")
    shared = {"data_parallel_size": 2, "data_parallel_size_local": 1, "dtype": "float32"} | SIZES
    port, worker = free_port(), "nibble.engine.worker"
    second = launch(1, worker, str(folder), data_parallel_start_rank=1, master_port=port, **shared)
    own = {"data_parallel_rpc_port": port, "distributed_timeout_seconds": 10, "device": "cpu"}
    with LLM(folder, **shared, **own) as llm:
        prompts = [{"prompt_token_ids": request.prompt_token_ids} for request in (SHORT, LONG)]
        params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
        outputs = llm.generate(prompts, params, use_tqdm=False)
        tokens = [list(output.outputs[0].token_ids) for output in outputs]
        assert tokens == [expected[SHORT.id].tokens, expected[LONG.id].tokens]
        assert all(stats.prefix_cache_queries for stats in llm._client.replica_stats)
        (again,) = llm.generate(prompts[1], params, use_tqdm=False)
        assert again.num_cached_tokens == 44

        os.kill(second.pids[0], signal.SIGSTOP)
        with pytest.raises(EngineError, match=r"^rank 1 hangs"):
            llm.generate(prompts[0], params, use_tqdm=False)
    with pytest.raises(EngineError, match=r"^rank 1 hangs"):
        second.wait()
    assert not running(second.pids)
