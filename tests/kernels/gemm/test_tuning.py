import json
import logging
from concurrent.futures import Future

import pytest
import torch

from nibble.configs import tiles as tuned
from nibble.kernels.gemm.dequant import heuristics, sm90_persistent_gemm, tuning
from nibble.kernels.gemm.dequant.candidates import candidates
from nibble.kernels.gemm.dequant.layers import Experts, Product
from nibble.kernels.gemm.dequant.tiles import (
    GemvTile,
    GroupedTile,
    PersistentTile,
    from_text,
    to_text,
)
from nibble.kernels.specs import FeedForward
from tests.kernels.weights import random_weight
from tests.support import DEVICE, HALF_DTYPES, WORKSPACE

DTYPE = HALF_DTYPES[0]


class NoPool:
    def submit(self, *arguments):
        future = Future()
        future.set_result(True)
        return future


def small_product():
    return Product([random_weight("nvfp4", 32, 64)], [None], DTYPE, WORKSPACE)


def test_every_candidate_survives_being_written_down():
    problem = heuristics.Problem(small_product().weight.form, 8, 2, down=True)
    tiles = {tile for tokens in tuning.BUCKETS for tile in candidates(problem, tokens)}
    assert {type(tile) for tile in tiles} >= {GroupedTile, GemvTile}
    assert all(from_text(to_text(tile)) == tile for tile in tiles)


def test_the_shipped_tiles_are_readable():
    tables = [tuned.read(path) for path in tuned.SHIPPED.glob("*.json")]
    tiles = [(int(n), from_text(t)) for tb in tables for row in tb.values() for n, t in row.items()]
    assert tiles
    assert all(tokens in tuning.BUCKETS for tokens, _ in tiles)


def test_the_tuner_keeps_the_fastest_tile_of_each_product_and_never_a_wrong_one(monkeypatch):
    gate, up, down = (random_weight("nvfp4", 3, 32, 32) for _ in range(3))
    layer = Experts(FeedForward(gate, up, down), range(3), 3, DTYPE, WORKSPACE)
    good, better, wrong = GroupedTile(stages=2), GroupedTile(stages=3), GroupedTile(stages=5)
    costs = [{good: 1, better: 2, wrong: 0}, {good: 2, better: 1, wrong: 0}]
    call = Product.__call__

    def time_graph(calls, seconds):
        tiles = [product.forced_tile for product in calls[0].func.products]
        return sum(cost.get(tile, 5) for cost, tile in zip(costs, tiles, strict=True))

    monkeypatch.setattr(Product, "__call__", lambda p, *a: call(p, *a) * (p.forced_tile != wrong))
    monkeypatch.setattr(tuning, "candidates", lambda *problem: [good, better, wrong])
    monkeypatch.setattr(tuning, "time_graph", time_graph)
    tuner = tuning.Tuner(NoPool())
    (timing,) = tuner.tune(tuning.Job(layer, DTYPE, 2, [16]))
    assert list(tuner.table.values()) == [{"16": to_text(good)}, {"16": to_text(better)}]
    assert (timing.untuned, timing.tuned) == (10, 2)


@pytest.mark.parametrize(("pair_us", "paired"), [(1, True), (3, False)])
def test_a_pair_races_the_best_separate_launches(pair_us, paired, monkeypatch):
    """Half a pair is slow, so changing one tile at a time would never leave the first two."""
    weights = (random_weight("nvfp4", 3, 64, 64) for _ in range(3))
    layer, turns = Experts(FeedForward(*weights), range(3), 3, DTYPE, WORKSPACE), PersistentTile()
    costs = {(turns, turns): pair_us, (GroupedTile(), GroupedTile()): 2}
    offered = [GroupedTile(), turns] if paired else [turns, GroupedTile()]
    monkeypatch.setattr(tuning, "_tiles", lambda *problem: offered)
    monkeypatch.setattr(tuning, "_measurer", lambda *job: lambda tiles: costs.get(tuple(tiles), 9))
    tuner = tuning.Tuner(NoPool())
    (timing,) = tuner.tune(tuning.Job(layer, DTYPE, 2, [16]))
    assert list(tuner.table.values()) == [{"16": to_text(offered[1])}] * 2
    assert timing.tuned == min(pair_us, 2)
    assert timing.trials[-1] == {turns: pair_us}


def tiles_of_experts(experts, top_k, hidden, width, down="int4"):
    """Up's and down's, for each bucket."""
    shapes = ("int4", width, hidden), ("int4", width, hidden), (down, hidden, width)
    weights = (
        random_weight(kind, experts, n, k, dtype=torch.bfloat16, device="meta")
        for kind, n, k in shapes
    )
    layer = Experts(FeedForward(*weights), range(experts), experts, torch.bfloat16, WORKSPACE)
    problems, choose = (
        [p.problem(top_k) for p in layer.products],
        heuristics.choose_tile.__wrapped__,
    )
    return {n: [choose(p, n, DEVICE, torch.bfloat16) for p in problems] for n in tuning.BUCKETS}


@pytest.mark.parametrize("shape", [(8, 2, 4096, 14336), (385, 9, 7168, 256), (128, 8, 2048, 192)])
def test_up_and_down_choose_by_turns_together(shape, as_on_an_h100):
    for tokens, (up, down) in tiles_of_experts(*shape).items():
        if tokens >= 16 or PersistentTile in (type(up), type(down)):
            assert isinstance(up, PersistentTile)
            assert up == down


def test_experts_that_cannot_pair_do_not_count_on_a_cut_of_k(as_on_an_h100):
    assert all(tile.split_k > 1 for tile in tiles_of_experts(8, 2, 4096, 14336)[1])
    mixed = tiles_of_experts(8, 2, 4096, 14336, down="int8-channel")
    assert all(isinstance(tile, GemvTile) for tile in mixed[1])


def test_a_users_tiles_lie_over_the_shipped_ones_and_add_up(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path)
    tuned.add(tmp_path / "sm_90.json", "H100", {"a": {"1": "shipped", "2": "shipped"}})
    tuned.add(tuned.cache_path("My GPU/1"), "My GPU/1", {"a": {"2": "mine"}})
    tuned.add(tuned.cache_path("My GPU/1"), "My GPU/1", {"b": {"1": "mine"}})
    assert tuned.load("sm_90", "My GPU/1") == {
        "a": {"1": "shipped", "2": "mine"},
        "b": {"1": "mine"},
    }


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 2, "tiles": {}}'])
def test_a_damaged_or_newer_cache_costs_one_warning(text, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nibble"), "propagate", True)
    (tmp_path / "gpu.json").write_text(text)
    assert tuned.read(tmp_path / "gpu.json") == {}
    assert "nibble tune" in caplog.text


def test_a_version_1_cache_chooses_the_tile(tmp_path, monkeypatch):
    text = "by_tile block_m=32 block_n=64 block_k=64 warps=4 stages=2 split_k=2 prefetch=1"
    tiles = {"nvfp4/16 32x64": {"16": text, "32": "by_nothing"}}
    (tmp_path / "gpu.json").write_text(json.dumps({"version": 1, "gpu": "", "tiles": tiles}))
    monkeypatch.setattr(heuristics, "_table", lambda device: tuned.read(tmp_path / "gpu.json"))
    problem, choose = small_product().problem(1), heuristics.choose_tile.__wrapped__
    assert choose(problem, 16, DEVICE, DTYPE) == GroupedTile(
        32, 64, 64, 4, 2, split_k=2, prefetch=True
    )
    assert choose(problem, 32, DEVICE, DTYPE) == heuristics.rule_of_thumb(
        problem, 32, DEVICE, DTYPE
    )


def test_a_version_1_tile_with_a_short_height_still_opens():
    assert from_text("by_turns block_m=128 stages=6 short_m=64 band=4") == PersistentTile(128, 6, 4)


@pytest.mark.gpu
def test_tuning_runs_for_real():
    job = tuning.Job(small_product(), torch.bfloat16, buckets=[16])
    with tuning.tuner() as tuner:
        (timing,) = tuner.tune(job)
    assert 0 < timing.tuned < float("inf")
    assert from_text(tuner.table[job.key]["16"]) in timing.trials[0]


@pytest.mark.gpu
def test_tuning_experts_times_their_pairs_too():
    if not sm90_persistent_gemm.is_available(DEVICE):
        pytest.skip("needs Hopper and NVRTC")
    weights = (random_weight("nvfp4", 8, 256, 256) for _ in range(3))
    layer = Experts(FeedForward(*weights), range(8), 8, torch.bfloat16, WORKSPACE)
    with tuning.tuner() as tuner:
        few, many = tuner.tune(tuning.Job(layer, torch.bfloat16, 2, [16, 8192]))
    for timing in (few, many):
        assert len(timing.trials[-1]) > 1
        assert all(0 < us < float("inf") for us in timing.trials[-1].values())
    assert len({row["8192"] for row in tuner.table.values()}) == 1
