"""Pipeline stages in real processes give what one rank gives, and fail as one engine."""

import contextlib
import os
import re
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.lib.tiny import FAMILIES, oracle, tiny_checkpoint
from nibble.engine import LLM, SamplingParams, StructuredOutputsParams
from nibble.engine.config import EngineConfig
from nibble.engine.errors import EngineError
from nibble.engine.frontend.replicas import Replicas
from nibble.engine.ipc.protocol import Request, Sampling
from tests.engine.drafts.random_drafts import with_mtp
from tests.engine.drafts.test_draft_models import trained
from tests.engine.launcher.launching import eventually, free_port, launcher, running
from tests.engine.launcher.test_data_parallel import (
    CROWD,
    GPU_LOAD,
    HUNG_UP,
    LONG,
    SHORT,
    SIZES,
    assert_same_answers,
    generate,
    on_cpu,
    serving,
)
from tests.engine.models import sparse_layouts
from tests.engine.models.published_layouts import LAYOUTS, write
from tests.engine.worker.test_loop import assert_greedy, exact_logprobs, prompt, run, start


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Gives a family's folder, with layers for three stages, and what one rank says."""
    made = {}

    def model(family, **config):
        if (key := (family, *config)) not in made:
            config["num_hidden_layers"] = FAMILIES[family].get("num_hidden_layers", 3)
            folder = tiny_checkpoint(tmp_path_factory.mktemp(family), family, **config)
            engine = start(SimpleNamespace(folder=folder), overlap=False)
            made[key] = folder, run(engine, [*CROWD, LONG, SHORT])
        return made[key]

    return model


@pytest.fixture(scope="module", params=[(2, 1), (3, 1), (2, 2)], ids=["2x1", "3x1", "2x2"])
def ranks(request):
    stages, shards = request.param
    with launcher() as launch:
        engine = launch(shards, "replica_rank", pipeline_parallel_size=stages, dtype="float32")
        eventually(lambda: len(engine.pids) == stages * shards)  # See `test_results.ranks`.
        engine.shape = request.param
        yield engine


def check_uneven_load(ranks, model, **options):
    folder, expected = model
    with serving(ranks, folder, overlap=ranks.shape != (2, 2), **options) as engine:
        seen, stats = generate(engine, [*CROWD, HUNG_UP, SHORT], [LONG])
    assert_same_answers(seen, expected)
    assert stats.num_preemptions
    return stats


@pytest.mark.slow
@on_cpu
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_one_rank_result_under_uneven_load(ranks, tiny, family):
    check_uneven_load(ranks, tiny(family))


@pytest.mark.slow
@on_cpu
def test_sandwich_norms_shared_indexers_and_residual_streams_cross_the_stages(ranks, tmp_path):
    rates = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}  # for pages of 4
    families = {(2, 1): ["glm_moe_dsa", "gemma4_text"], (3, 1): ["deepseek_v4"]}
    for family in families.get(ranks.shape, ["qwen4_exp_text"]):
        layouts = LAYOUTS | sparse_layouts.LAYOUTS
        model = write(tmp_path / family, family, 0, layouts, compress_rates=rates)
        expected = run(start(model, overlap=False), [*CROWD, LONG, SHORT])
        check_uneven_load(ranks, (model.folder, expected))


@pytest.mark.slow
@on_cpu
def test_without_logprobs_the_shards_candidates_give_the_same_tokens(ranks, tiny):
    folder, expected = tiny("qwen3_moe")
    requests = [replace(each, sampling=replace(each.sampling, logprobs=None)) for each in CROWD]
    with serving(ranks, folder) as engine:
        seen, _ = generate(engine, requests)
    assert all(seen[each.id].tokens == expected[each.id].tokens for each in CROWD)


@pytest.mark.slow
@on_cpu
def test_the_stages_warm_up_steps_pair_up(ranks, tiny):
    """On a GPU, a stage that sent what the next does not receive would hang the start-up."""
    draft = {"method": "ngram", "num_speculative_tokens": 2}
    check_uneven_load(ranks, tiny("nemotron_h"), speculative_config=draft, warms_up=True)


@pytest.mark.slow
@on_cpu
def test_tied_embeddings_and_a_host_tier_give_the_one_rank_result(ranks, tiny):
    check_uneven_load(ranks, tiny("qwen3_next", tie_word_embeddings=True), kv_offloading_ratio=4)


@pytest.mark.slow
@on_cpu
@pytest.mark.parametrize(("family", "adaptive"), [("gpt_oss", True), ("qwen3_next", False)])
def test_speculation_changes_no_token_under_uneven_load(ranks, tiny, family, adaptive):
    draft = {"method": "ngram", "num_speculative_tokens": 2, "adaptive": adaptive}
    assert check_uneven_load(ranks, tiny(family), speculative_config=draft).num_drafts


@pytest.mark.slow
@on_cpu
@pytest.mark.parametrize("name", ["qwen3_moe-eagle3", "qwen3_moe-dflash", "qwen3_5_moe-mtp"])
def test_a_trained_draft_is_accepted_across_the_stages(ranks, name):
    folder, draft, expected = trained(name)
    if "mtp" in name and ranks.shape[0] > 2:
        pytest.skip("its target has two layers")
    lengths = [24, 9, 16]
    requests = [Request(i, expected["prompts"][i], Sampling(n)) for i, n in enumerate(lengths)]
    options = {"max_model_len": 128, "num_gpu_blocks_override": 128}
    draft |= {"adaptive": False, "num_speculative_tokens": 2}
    with serving(ranks, folder, speculative_config=draft, **options) as engine:
        seen, stats = generate(engine, requests)
    for request_id, length in enumerate(lengths):
        assert seen[request_id].tokens == expected["greedy_tokens"][request_id][:length]
    assert stats.num_accepted_per_position[0] > stats.num_drafts / 2


@pytest.mark.slow
@on_cpu
def test_grammars_and_prompt_logprobs_reach_the_last_stage(tiny):
    pytest.importorskip("llguidance")
    folder, ids = tiny("qwen3_moe")[0], prompt(40)
    grammar = StructuredOutputsParams(regex=r"[a-c]{12}")
    params = [SamplingParams(max_tokens=1, prompt_logprobs=0)]
    params += [SamplingParams(max_tokens=20, seed=i, structured_outputs=grammar) for i in range(3)]
    draft = {"method": "ngram", "adaptive": False}
    options = SIZES | {"dtype": "float32", "speculative_config": draft}
    with contextlib.closing(LLM(folder, pipeline_parallel_size=2, **options)) as llm:
        first, *others = llm.generate([{"prompt_token_ids": ids}, "a", "bb", "abcabc"], params)
    exact = exact_logprobs(SimpleNamespace(oracle=oracle(folder)), ids)
    got = [
        entry[token].logprob
        for entry, token in zip(first.prompt_logprobs[1:], ids[1:], strict=True)
    ]
    assert got == pytest.approx(exact[range(len(ids) - 1), ids[1:]].tolist(), abs=2e-3)
    assert all(re.fullmatch(r"[a-c]{12}", each.outputs[0].text) for each in others)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_two_stages_share_the_card_over_nccl_in_cuda_graphs(launch, tmp_path, family):
    draft = {"method": "ngram", "num_speculative_tokens": 1, "adaptive": False}
    if family == "deepseek_v3":
        with_mtp(tmp_path, family)
        draft["method"] = "mtp"
    else:
        tiny_checkpoint(tmp_path, family)
    options = {"block_size": 16, "num_gpu_blocks_override": 6, "speculative_config": draft}
    host = {"device": "cuda", "dtype": "float16", "gpu_memory_utilization": 0.1}
    host |= {"pipeline_parallel_size": 2, "nnodes": 2, "master_port": free_port()}
    first, _ = (launch(1, "replica_rank", node_rank=i, **host) for i in range(2))
    requests = [Request(i, prompt(n, n), Sampling(k)) for i, (n, k) in enumerate(GPU_LOAD)]
    with serving(first, tmp_path, kv_cache_memory_bytes=1 << 26, **options) as engine:
        seen, stats = generate(engine, [*requests[:-1], HUNG_UP], requests[-1:])
        assert engine.num_graphs and stats.num_drafts
    assert_greedy(SimpleNamespace(oracle=oracle(tmp_path)), requests, seen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGSTOP, "rank 1 hangs"), (signal.SIGKILL, r"rank 1 \(pid.*died")]
)
def test_a_last_stage_that_freezes_or_dies_ends_everything(launch, tiny, number, words):
    options = {"pipeline_parallel_size": 2, "distributed_timeout_seconds": 3} | SIZES
    folder = str(tiny("qwen3_moe")[0])
    process = launch(1, "nibble.engine.worker", folder, **options)
    with contextlib.closing(Replicas(EngineConfig(folder), process)) as engine:
        engine.wait_ready()
        os.kill(process.pids[1], number)
        with pytest.raises(EngineError, match=f"^{words}"):
            generate(engine, [SHORT])
    assert not running(process.pids)
