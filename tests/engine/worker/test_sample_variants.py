"""Each step takes the right variant of the LM head and the sampler, with the same tokens."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.lib.tiny import VOCAB_SIZE, tiny_checkpoint
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.ipc.protocol import Sampling
from nibble.engine.scheduler.step import Admission, Masks, Step
from nibble.engine.worker.runner.model_runner import SampleVariant
from nibble.engine.worker.speculation.ngram import NgramProposer
from nibble.engine.worker.speculation.proposer import Speculation
from nibble.engine.worker.speculation.runner import SpeculativeRunner, VerifyBucket
from nibble.engine.worker.startup.load_model import load_model
from nibble.engine.worker.startup.start import start_runner
from nibble.kernels.dispatch.machine import profile
from nibble.kernels.lm_head import screen
from tests.support import DEVICE, ON_GPU

# The interpreter runs the head's kernels alone.
TWINS = "" if ON_GPU else "dequant,paged_attention,rms_norm,sampling"
GREEDY, TOP_K = Sampling(9), Sampling(9, 1, temperature=1.0, top_k=3)
TOP_P = Sampling(9, 2, temperature=1.0, top_p=0.9)


@pytest.fixture(scope="module", params=["untied", pytest.param("tied", marks=pytest.mark.slow)])
def runners(request, tmp_path_factory):
    """A runner that screens its head, and one that does not."""
    folder = tmp_path_factory.mktemp("model")
    tied = request.param == "tied"
    tiny_checkpoint(folder, "llama", num_hidden_layers=1, tie_word_embeddings=tied)
    sizes = {"max_model_len": 16, "max_num_seqs": 4, "num_gpu_blocks_override": 4}

    def start(disabled):
        config = EngineConfig(str(folder), dtype="float16", disable_kernels=disabled, **sizes)
        machine = None if ON_GPU else profile("a100")
        model = load_model(config, Ranks(), DEVICE, True, machine=machine, checking=ON_GPU)
        runner = start_runner(config, model, Ranks(), Control())
        runner.buckets.padded = True
        return runner

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screen, "MIN_WEIGHTS", 0)
        return start(TWINS), start(f"{TWINS},screened_lm_head")


def run(runner, samplings, allowed=None, logprobs=None):
    """Run one token of each new sequence. `allowed` has some samples' only allowed token."""
    rows, ones = list(range(len(samplings))), [1] * len(samplings)
    step = Step(
        admissions=[Admission(row, samplings[row], [row], []) for row in rows],
        table_indices=[row * runner.limits.table_width for row in rows],
        table_pages=rows,
        rows=rows,
        query_lens=ones,
        seq_lens=ones,
        tokens=rows,
        sample_indices=rows,
        logprobs=logprobs or {},
    )
    masks = None
    if allowed:
        bits = np.arange(-(-VOCAB_SIZE // 32) * 32) == np.array([*allowed.values()])[:, None]
        masks = Masks(list(allowed), np.packbits(bits, bitorder="little").tobytes())
    runner.forward(step)
    with pytest.MonkeyPatch.context() as patch:
        keys, replay = [], runner.graphs.run
        patch.setattr(runner.graphs, "run", lambda key, call: keys.append(key) or replay(key, call))
        if ON_GPU:
            patch.setattr(runner.model, "logits", None)  # Only a graph can run the head now.
        result = runner.sample(step, masks).read()
    assert keys[0] in runner.sample_variants()
    return keys[0], result


@pytest.mark.parametrize(
    ("samplings", "options", "expected"),
    [
        ([GREEDY], {}, SampleVariant(1, masked=False, screened=True)),
        ([TOP_K, GREEDY, TOP_K], {"allowed": {1: 70}}, SampleVariant(4, True, True)),
        ([GREEDY, TOP_P], {}, SampleVariant(2, False, False)),
        ([GREEDY, TOP_K], {"logprobs": {1: 2}, "allowed": {0: 9}}, SampleVariant(2, True, False)),
    ],
)
def test_a_step_is_screened_if_all_its_samples_allow_it(runners, samplings, options, expected):
    (variant, result), (unscreened, same) = (run(each, samplings, **options) for each in runners)
    assert variant == expected and unscreened == replace(expected, screened=False)
    assert result == same


def test_each_bucket_and_each_variant_has_a_graph_of_its_own(runners):
    runner = runners[0]
    assert len(runner.captures()) == len(runner.buckets.small()) + len(runner.sample_variants())


def test_a_mask_binds_only_its_own_sample_and_step(runners):
    runner = runners[0]
    free = run(runner, [GREEDY] * 2)[1].tokens
    assert run(runner, [GREEDY] * 2, {0: 258})[1].tokens == [[258], free[1]] != free
    assert run(runner, [GREEDY] * 2, {1: 31})[1].tokens == [free[0], [31]] != free


def test_logprobs_come_from_the_steps_own_logits_and_only_for_those_who_ask(runners):
    _, result = run(runners[0], [GREEDY] * 3, logprobs={2: VOCAB_SIZE})
    ((entry,),) = result.logprobs.values()
    assert list(result.logprobs) == [2] and entry.rank == 1
    exact = runners[0].model.logits(runners[0]._hidden[2:3])[0].float().log_softmax(0)
    torch.testing.assert_close(torch.tensor(entry.top_logprobs), exact[entry.top_ids].cpu())


@pytest.mark.parametrize("penalty", [0, 0.5])
def test_a_verify_step_is_screened_unless_a_penalty_links_its_places(runners, penalty):
    sampling = Sampling(9, 3, temperature=1.0, frequency_penalty=penalty)
    admitted = Step([Admission(0, sampling, [7], [])], [0], [0], [0], [1], [1], tokens=[7])
    verify = Step(rows=[0], query_lens=[1], seq_lens=[2], tokens=[7], sample_indices=[0])
    keys, results = [], []
    for plain in runners:
        proposer = NgramProposer(plain.model.backend, 1, 2)
        speculation = Speculation(proposer, 2, synthetic_rates=(1, 0))
        runner = SpeculativeRunner(plain.model, plain.limits, plain.num_pages, True, speculation)
        runner.graphs.run = lambda key, call: keys.append(key) or call()
        for step in (admitted, replace(verify, num_drafts=2)):
            runner.forward(step)
            results.append(runner.sample(step).read())
    verified = [key for key in keys if isinstance(key, VerifyBucket)]
    assert verified == [VerifyBucket(1, 2, screened=not penalty), VerifyBucket(1, 2)]
    assert results[1] == results[3] and len(results[1].tokens[0]) == 2
