"""What an idle data-parallel replica runs, and how tokens reach the experts of other replicas."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Group
from nibble.engine.layers import token_exchange
from nibble.engine.scheduler.step import Limits, Shape, Step
from nibble.engine.worker.runner.model_runner import ModelRunner
from nibble.engine.worker.startup import memory
from tests.engine.forward import load
from tests.support import DEVICE, ON_GPU


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h", *["qwen3_next"] * ON_GPU])
def test_the_kernels_leave_every_cache_alone_in_a_step_without_sequences(tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family)
    model = load(folder, torch.float16, DEVICE, triton=True).with_distinct_blocks()
    groups = memory.page_bytes(model.cache_specs, torch.float16, 16)
    limits = Limits(32, 2, 16, 16, num_state_slots=2)
    runner = ModelRunner(model, limits, dict.fromkeys(groups, 2), padded=True)
    before = {name: cache.normal_().clone() for name, cache in runner.caches.items()}
    for shape in Shape(2, 2, True), Shape(16, 1, False):
        runner.forward(step := Step(padded_to=shape))
        assert runner.sample(step).read().tokens == []
    assert all(cache.equal(before[name]) for name, cache in runner.caches.items())


@pytest.mark.parametrize("takes_padding", [True, False])
def test_many_tokens_are_dispatched_in_parts_and_padding_gets_no_expert(monkeypatch, takes_padding):
    monkeypatch.setattr(token_exchange, "MAX_GATHERED_TOKENS", 12)
    x, weights = torch.randn(11, 8, device=DEVICE).half(), torch.rand(11, 2, device=DEVICE)
    ids = torch.randint(2, 9, (11, 2), dtype=torch.int32, device=DEVICE)
    is_padding, sizes = torch.arange(11, device=DEVICE)[:, None] >= 7, []

    class Experts(SimpleNamespace):
        def __call__(self, x, ids, weights):
            assert all(tensor.is_contiguous() for tensor in (x, ids, weights))
            sizes.append(len(x))
            return x * (ids * weights).sum(1, keepdim=True)

    experts = token_exchange.taking_padding(Experts(nbytes=0, takes_padding=takes_padding))
    alone = Group(1, 3, skipping=True)  # The other replicas have the same tokens.
    got = token_exchange.across_replicas(experts, alone, x, ids, weights, is_padding)
    assert sizes == [12, 12, 9]
    ids[7:] = -1 if takes_padding else torch.arange(2, device=DEVICE)
    assert got.equal(experts(x, ids, weights))


def test_replicas_in_lockstep_take_short_steps_unless_the_user_sets_their_size():
    def budget(num_replicas, **options):
        config = EngineConfig("model", **options)
        return memory.choose_limits(config, 65536, True, {}, num_replicas).max_num_batched_tokens

    assert (budget(1), budget(8), budget(8, max_num_batched_tokens=4096)) == (8192, 2048, 4096)
