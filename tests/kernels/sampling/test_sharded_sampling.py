"""Sampling from each shard's candidates gives the token that the whole row of logits gives."""

from itertools import pairwise

import pytest
import torch

from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.sampling import ShardedSamplingProbe
from nibble.kernels.dispatch.registry import SHARDED_SAMPLING
from nibble.kernels.sampling import sharded
from nibble.kernels.sampling.state import SamplerInputs, Settings
from tests.kernels.offline import compile_launches
from tests.kernels.sampling.test_sampling import DTYPE, VOCAB, Pair, ints
from tests.support import DEVICE

CUTS = [0, 1030, 1031, VOCAB]  # They lie inside a group, and one shard has a single token.
SETTINGS = [
    {"temperature": 0.0},
    {"temperature": 0.0, "top_p": 0.5, "repetition_penalty": 1.5, "logit_bias": {1030: 9.0}},
    {"temperature": 0.7},
    {"temperature": 30.0, "frequency_penalty": 2.0},
    {"allowed_token_ids": [5, VOCAB - 1]},
    {"temperature": 1.0},  # Its logits get a NaN.
]


@pytest.mark.parametrize("triton", [True, False])
def test_the_shards_candidates_give_the_whole_rows_token_and_count_it(triton):
    pair, device = Pair(SETTINGS), DEVICE if triton else torch.device("cpu")
    sampler = pair.kernels if triton else Pair(SETTINGS).twin
    assert not any(sampler.filtered)
    backend, generator = Backend(device, DTYPE, triton=triton), torch.Generator().manual_seed(0)
    logits = (2 * torch.randn(len(SETTINGS), VOCAB, generator=generator)).to(DTYPE)
    logits[0, [7, VOCAB - 3]], logits[-1, 2000] = 20.0, torch.nan  # The first two tie.
    padded = torch.cat([logits, logits[:1]]).to(device)
    for length in (9, 10):
        inputs = sampler.inputs(
            ints([*pair.rows, -1], device), ints([length] * len(padded), device), None
        )
        found = [
            backend.find_candidates(padded[:, start:stop], start, VOCAB - CUTS[2], inputs)
            for start, stop in pairwise(CUTS)
        ]
        tokens = backend.sample_candidates(torch.stack(found), inputs).tolist()
        assert tokens == [*pair.expected(logits, length), 0] and tokens[-2] == -1
    for row in (pair.rows[1], pair.rows[3]):
        assert torch.equal(inputs.token_state[row].cpu(), pair.twin._token_state[row])


def test_the_self_check_compares_a_ranks_own_shard():
    backend = Backend(DEVICE, DTYPE, triton=True, checking=True)
    backend.declare(ShardedSamplingProbe(VOCAB, VOCAB - 1500, 1500, 1600, 2))
    assert backend.self_check.verify(StepLimits(16)) == {SHARDED_SAMPLING: 0}


def launches():
    def empty(*shape, dtype=torch.int32):
        return torch.empty(*shape, dtype=dtype, device="meta")

    state = empty(256, len(Settings._fields), dtype=torch.float64), empty(256, 201_088)
    for count in (1, 32):
        sampler = SamplerInputs(empty(count), empty(count), None, *state)
        shard = empty(count, 25_136, dtype=torch.bfloat16)
        found = sharded.find_candidates(shard, 25_136, 25_136, sampler)
        sharded.sample_candidates(torch.stack([found] * 8), sampler)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_90", "sm_120", "gfx942"])
def test_one_compilation_serves_every_batch(gpu):
    kernels = compile_launches(launches, gpu)
    assert len({kernel.asm["llir"] for kernel in kernels}) == 2
    assert all(kernel.fits and not kernel.spilled_bytes for kernel in kernels)
