"""A block with two caches, one of them compressed, through sizing, scheduling and the runner."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.ipc.protocol import Request, Sampling
from nibble.engine.layers.architecture import MLPConfig
from nibble.engine.layers.decoder import load_block
from nibble.engine.tools.explain import explain
from nibble.engine.worker.loop import Engine
from nibble.kernels.dispatch.machine import profile
from nibble.kernels.specs import CacheSpec
from tests.engine import forward
from tests.engine.worker.test_loop import assert_idle, prompt, run


def attend(x, entries):
    return (x @ entries.T * len(x) ** -0.5).softmax(0) @ entries


class PlainPooledAttention:
    """Each token attends to the means of the complete groups of `ratio` tokens up to itself.

    This is the reference. It has no cache, and takes one whole sequence.
    """

    def __init__(self, build, name, ratio):
        self.fuses_norm = False
        self.group, self.ratio, self.cache_specs = build.ranks.attention, ratio, {}

    def __call__(self, x, batch):
        entries = x.unfold(0, self.ratio, self.ratio).mean(2) if len(x) >= self.ratio else x[:0]
        return torch.stack([attend(x[i], entries[: (i + 1) // self.ratio]) for i in range(len(x))])


class PooledAttention(PlainPooledAttention):
    """The same with two caches: a sliding window for the unfinished group, and the means."""

    def __init__(self, build, name, ratio):
        super().__init__(build, name, ratio)
        self.cache_specs = {
            f"{name}.recent": CacheSpec(1, build.hidden_size, latent=True, window=ratio),
            f"{name}.pooled": CacheSpec(1, build.hidden_size, latent=True, tokens_per_entry=ratio),
        }

    def __call__(self, x, batch):
        recent, pooled = (PagedView(batch, *item) for item in self.cache_specs.items())
        starts = recent.metadata.query_start_loc.tolist()
        tokens = [
            (token, row, int(recent.metadata.positions[token]))
            for seq, row in enumerate(recent.metadata.rows.tolist())
            for token in range(starts[seq], starts[seq + 1])
        ]
        for token, _, _ in tokens:
            recent.write(token, x[token])
        for token, row, position in tokens:
            if pooled.metadata.slot_mapping[token] >= 0:
                group = recent.read(row, position + 1 - self.ratio, position + 1)
                pooled.write(token, group.mean(0))
        out = torch.zeros_like(x)
        for token, row, position in tokens:
            out[token] = attend(x[token], pooled.read(row, 0, (position + 1) // self.ratio))
        return out


class PagedView:
    def __init__(self, batch, name, spec):
        self.pages, self.metadata = batch.caches[name][:, 0, 0], batch.attention[spec.group]

    def write(self, token, value):
        self.pages.flatten(0, 1)[self.metadata.slot_mapping[token]] = value

    def read(self, row, start, stop):
        entries, per_page = torch.arange(start, stop), self.pages.shape[1]
        return self.pages[self.metadata.page_table[row, entries // per_page], entries % per_page]


@contextmanager
def in_place_of_mlps(block, ratio):
    def load(build, index, config):
        if not isinstance(config, MLPConfig):
            return load_block(build, index, config)
        build.weights.skip(f"model.layers.{index}.mlp.")
        return block(build, f"pooling.{index}", ratio)

    with patch("nibble.engine.worker.startup.load_model.load_block", load):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


def start(folder, ratio, **options):
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 23}  # so that chunks end inside an entry
    config = EngineConfig(str(folder), device="cpu", dtype="float32", **sizes, **options)
    with in_place_of_mlps(PooledAttention, ratio):
        engine = Engine(config, Ranks(), Control(), forward.CPU)
    engine.overlap = engine.runner.buckets.padded = True
    return config, engine


def assert_matches_reference(folder, ratio, requests, seen):
    with in_place_of_mlps(PlainPooledAttention, ratio):
        reference = forward.load(folder)
    for request in requests:
        tokens, logprobs = seen[request.id].tokens, seen[request.id].logprobs
        assert len(tokens) == request.sampling.max_tokens
        logits = forward.run(reference, torch.tensor([request.prompt_token_ids + tokens[:-1]]))
        exact = logits[0, -len(tokens) :].log_softmax(1)[range(len(tokens)), tokens]
        assert [entry.logprob for entry in logprobs] == pytest.approx(exact.tolist(), abs=1e-3)


@pytest.mark.parametrize(("ratio", "page_size"), [(4, 16), (32, 32)])
def test_chunks_and_prefix_hits_give_what_one_pass_without_a_cache_gives(folder, ratio, page_size):
    _, engine = start(folder, ratio, num_gpu_blocks_override=32)
    assert engine.ready.page_size == page_size
    how = Sampling(6, logprobs=0)
    first = [Request(i, prompt(length, i), how) for i, length in enumerate([70, 2, 29])]
    again = [Request(3, prompt(70) + prompt(9, 3), how)]
    seen = run(engine, first) | run(engine, again)
    assert seen[3].cached == 64
    assert_matches_reference(folder, ratio, first + again, seen)
    assert_idle(engine)


def test_preemption_gives_what_one_pass_without_a_cache_gives(folder):
    _, engine = start(folder, 4, num_gpu_blocks_override=5)
    requests = [Request(i, prompt(10 + i, i), Sampling(25, logprobs=0)) for i in range(3)]
    assert_matches_reference(folder, 4, requests, run(engine, requests))
    assert engine.scheduler.stats.num_preemptions > 0
    assert_idle(engine)


@pytest.mark.parametrize("ratio", [4, 32])
def test_explain_predicts_the_pages_with_which_the_engine_fills_its_budget(folder, ratio):
    budget = 1 << 22
    config, engine = start(folder, ratio, kv_cache_memory_bytes=budget)
    groups = [group.name for group in engine.runner.num_pages]
    assert groups == ["full", f"full_compressed_{ratio}", f"sliding_{ratio}"]
    assert 0.98 * budget < sum(cache.nbytes for cache in engine.runner.caches.values()) <= budget
    with in_place_of_mlps(PooledAttention, ratio):
        (rank,) = explain(config, profile("cpu")).ranks
    assert rank.kv_cache_tokens == engine.ready.num_pages * engine.ready.page_size
