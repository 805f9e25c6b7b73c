"""A draft that guesses nonsense, or computes NaN, costs acceptance and changes no token."""

import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.lib.tiny import VOCAB_SIZE
from nibble.engine.ipc.protocol import Request, Sampling
from nibble.engine.worker.speculation.proposer import Proposer, Speculation
from tests.engine.drafts import random_drafts
from tests.engine.drafts.test_draft_models import trained
from tests.engine.worker.test_loop import assert_greedy, assert_idle, prompt, run, start, tiny_model
from tests.engine.worker.test_speculation import slow
from tests.support import DEVICE, ON_GPU

# The trained targets keep their greedy tokens in bfloat16, which has fused kernels of its own.
DTYPE = "bfloat16" if ON_GPU else "float32"
NUM_TOKENS = 64 if ON_GPU else 12


def start_trained(folder, options):
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 32}
    return start(SimpleNamespace(folder=folder), speculative_config=options, dtype=DTYPE, **limits)


def assert_few_drafts_and_the_targets_tokens(engine, expected):
    prompts = expected["prompts"][:4]
    seen = run(engine, [Request(i, ids, Sampling(NUM_TOKENS)) for i, ids in enumerate(prompts)])
    wanted = [tokens[:NUM_TOKENS] for tokens in expected["greedy_tokens"][:4]]
    assert [seen[i].tokens for i in range(4)] == wanted
    stats = engine.scheduler.stats
    assert stats.num_accepted_per_position[0] < stats.num_drafts / 2
    assert_idle(engine)


@pytest.mark.parametrize("adaptive", [False, True])
def test_dflash2_with_random_convolutions_gives_the_targets_tokens(tmp_path, adaptive):
    folder, options, expected = trained("qwen3_moe-dflash")
    shutil.copyfile(f"{options['model']}/config.json", tmp_path / "config.json")
    tensors = load_file(f"{options['model']}/model.safetensors")
    random_drafts.add_dflash2_parts(tmp_path, tensors, 320, {})
    engine = start_trained(folder, {"model": str(tmp_path), "adaptive": adaptive})
    assert engine.runner.speculation.proposer.draft.selector
    assert_few_drafts_and_the_targets_tokens(engine, expected)


@pytest.mark.parametrize(
    "name", ["qwen3_moe-dspark", "qwen3_moe-eagle3", "qwen3_5_moe-mtp", slow("deepseek_v3-mtp")]
)
def test_a_draft_that_computes_nan_gives_the_targets_tokens(name):
    folder, options, expected = trained(name)
    engine = start_trained(folder, options | {"adaptive": False})
    proposer = engine.runner.speculation.proposer
    proposer.draft.norms[0].fill_(torch.nan)  # in place, so that the CUDA graphs see it
    for cache in proposer.cache_specs:
        engine.runner.caches[cache].fill_(torch.nan)
    assert_few_drafts_and_the_targets_tokens(engine, expected)


class Wild(Proposer):
    """Drafts numbers that are no tokens, and last of all the vocabulary's last token."""

    def allocate(self, limits):
        drafts = [-(2**31), -1, 2**31 - 1, VOCAB_SIZE - 1]
        self.drafts = torch.tensor(drafts, dtype=torch.int32, device=DEVICE)

    def observe(self, step):
        pass

    def propose(self, ahead, count):
        return self.drafts[:count].expand(len(ahead.tokens), -1)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", {"head_dim": 64}),  # a size that Hopper's decode attention takes
        *(
            pytest.param(family, {}, marks=pytest.mark.slow)
            for family in ("qwen3_next", "nemotron_h", "deepseek_v3")
        ),
    ],
)
def test_nan_that_a_rejected_token_causes_in_the_model_reaches_no_other(
    tmp_path_factory, family, config
):
    model = tiny_model(tmp_path_factory, family, **config)
    with mock.patch(
        "nibble.engine.worker.startup.load_speculation.load_speculation",
        return_value=Speculation(Wild(), 4, adaptive=False),
    ):
        engine = start(model)
    # The last token is poison, and neither the engine nor the oracle ever chooses it.
    engine.runner.model.embedding.table[-1] = torch.nan
    model.oracle.lm_head.weight.data[-1] = 0
    sampling = Sampling(10, logit_bias={VOCAB_SIZE - 1: -100})
    requests = [Request(i, prompt(length, i), sampling) for i, length in enumerate([20, 1, 5])]
    assert_greedy(model, requests, run(engine, requests))
    assert engine.scheduler.stats.num_drafts > 0
    assert_idle(engine)
