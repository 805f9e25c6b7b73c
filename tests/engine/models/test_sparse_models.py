"""The families with sparse attention, against transformers."""

import functools

import pytest
import torch

from benchmarks.lib.tiny import EOS, VOCAB_SIZE
from nibble.engine.ipc.protocol import Request, Sampling
from tests.engine.forward import load, run, run_split
from tests.engine.models.published_layouts import write
from tests.engine.models.sparse_layouts import DENSE, LAYOUTS
from tests.engine.worker import test_loop as loop
from tests.engine.worker.test_speculation import speculating
from tests.support import DEVICE, LOGIT_LIMITS, distance

IDS = torch.randint(VOCAB_SIZE, (2, 70), generator=torch.Generator().manual_seed(0))
IDS[0, [12, 29, 30]] = EOS  # N-grams restart there.
CHUNKS = [13, 17, 1, 1, 1, 34, 1, 1, 1]  # They end inside groups, and one token finishes some.
EXACT = 1e-4
SLOW = pytest.mark.slow
each_family = pytest.mark.parametrize("family", LAYOUTS)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda name: write(tmp_path_factory.mktemp(name), name, 0, LAYOUTS))


@pytest.fixture(autouse=True)
def every_tensor_is_used(caplog):
    yield
    ours = (record for record in caplog.get_records("call") if record.name.startswith("nibble"))
    assert [record.getMessage() for record in ours if "unused" in record.getMessage()] == []


@torch.no_grad()
def expected(model):
    return model.oracle(IDS, use_cache=False).logits


def typical_distance(got, wanted):
    """The median token's. Rounding changes a few tokens' picks, and a tiny model has few."""
    return float(((got.cpu() - wanted).norm(dim=2) / wanted.norm(dim=2)).median())


@each_family
def test_chunks_and_single_tokens_match_transformers_and_dense_attention_does_not(written, family):
    model = written(family)
    logits = expected(model)
    assert distance(run(load(model.folder), IDS, CHUNKS), logits) < EXACT
    assert typical_distance(run(load(model.folder, hf_overrides=DENSE), IDS), logits) > 0.05


@SLOW
@each_family
def test_any_number_of_ranks_and_transformers_own_files_match(written, family):
    model = written(family)
    logits = expected(model)
    assert distance(run_split(model.folder, IDS, 3, CHUNKS), logits) < EXACT
    assert distance(run_split(model.resaved, IDS, 7, enable_expert_parallel=True), logits) < EXACT


@SLOW
@each_family
def test_an_fp8_cache_and_quantized_experts_stay_close(written, family):
    model = written(family)
    logits = run(load(model.folder, kv_cache_dtype="fp8"), IDS, CHUNKS)
    assert EXACT < typical_distance(logits, expected(model)) < 0.25
    alone = run(load(model.folder, quantization="mxfp4"), IDS)
    assert EXACT < typical_distance(alone, expected(model)) < 0.5


@SLOW
@each_family
def test_prefix_hits_preemption_and_rejected_drafts_match_transformers(written, family):
    model, exact = written(family), {"dtype": "float32", "max_model_len": None}
    engine = loop.start(model, num_gpu_blocks_override=9, **exact)
    # The second hits inside a group of 32, and the others crowd each other out.
    first = [
        Request(index, loop.prompt(length), Sampling(6)) for index, length in [(0, 60), (1, 70)]
    ]
    for request in first:
        seen = loop.run(engine, [request])
        loop.assert_greedy(model, [request], seen)
    assert seen[1].cached == 48
    requests = [Request(i, loop.prompt(25 + i, i), Sampling(30)) for i in range(2, 6)]
    seen = loop.run(engine, requests)
    loop.assert_greedy(model, requests, seen)
    assert engine.scheduler.stats.num_preemptions > 0

    engine = speculating(model, requests, seen, dtype="float32")
    loop.assert_greedy(model, requests, loop.run(engine, requests))
    stats = engine.scheduler.stats
    assert stats.num_drafts > stats.num_accepted_per_position[0] > 0


@pytest.mark.gpu
@each_family
def test_the_kernels_match_transformers(written, family):
    model = written(family)
    logits = run(load(model.folder, torch.float16, DEVICE, triton=True), IDS[:1], CHUNKS)
    assert typical_distance(logits, expected(model)[:1]) < 4 * LOGIT_LIMITS[torch.float16]
