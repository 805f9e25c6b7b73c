from concurrent.futures import Future

import pytest
import torch

from nibble.configs import tiles as tuned
from nibble.kernels.gemm.dequant import heuristics, sm90_persistent_gemm, tuning
from nibble.kernels.gemm.dequant.candidates import candidates
from nibble.kernels.gemm.dequant.layers import Experts, Gemm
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


def small_gemm():
    return Gemm([random_weight("nvfp4", 32, 64)], [None], DTYPE, WORKSPACE)


def test_every_candidate_survives_being_written_down():
    problem = heuristics.Problem(small_gemm().weight.layout, 8, 2, down=True)
    tiles = {tile for tokens in tuning.BUCKETS for tile in candidates(problem, tokens)}
    assert {type(tile) for tile in tiles} >= {GroupedTile, GemvTile}
    assert all(from_text(to_text(tile)) == tile for tile in tiles)


def test_the_tuner_keeps_the_fastest_tile_of_each_gemm_and_never_a_wrong_one(monkeypatch):
    gate, up, down = (random_weight("nvfp4", 3, 32, 32) for _ in range(3))
    layer = Experts(FeedForward(gate, up, down), range(3), 3, DTYPE, WORKSPACE)
    good, better, wrong = (
        GroupedTile(num_stages=4),
        GroupedTile(num_stages=3),
        GroupedTile(num_stages=5),
    )
    costs = [{good: 1, better: 2, wrong: 0}, {good: 2, better: 1, wrong: 0}]
    call = Gemm.__call__

    def time_graph(calls, seconds):
        tiles = [gemm.forced_tile for gemm in calls[0].func.gemms]
        return sum(cost.get(tile, 5) for cost, tile in zip(costs, tiles, strict=True))

    monkeypatch.setattr(Gemm, "__call__", lambda p, *a: call(p, *a) * (p.forced_tile != wrong))
    monkeypatch.setattr(tuning, "candidates", lambda *problem: [good, better, wrong])
    monkeypatch.setattr(tuning, "time_graph", time_graph)
    tuner = tuning.Tuner(NoPool())
    (timing,) = tuner.tune(tuning.Job(layer, DTYPE, 2, [16]))
    assert list(tuner.results.tiles.values()) == [{"16": to_text(good)}, {"16": to_text(better)}]
    assert (timing.untuned, timing.tuned) == (10, 2)


@pytest.mark.parametrize(("fused_us", "fused"), [(1, True), (3, False)])
def test_a_fused_launch_is_timed_against_the_best_separate_launches(fused_us, fused, monkeypatch):
    """One persistent tile alone is slow, so changing one tile at a time would never find this."""
    weights = (random_weight("nvfp4", 3, 64, 64) for _ in range(3))
    layer, persistent = (
        Experts(FeedForward(*weights), range(3), 3, DTYPE, WORKSPACE),
        PersistentTile(),
    )
    costs = {(persistent, persistent): fused_us, (GroupedTile(), GroupedTile()): 2}
    offered = [GroupedTile(), persistent] if fused else [persistent, GroupedTile()]
    monkeypatch.setattr(tuning, "_tiles", lambda *problem: offered)
    monkeypatch.setattr(tuning, "_measurer", lambda *job: lambda tiles: costs.get(tuple(tiles), 9))
    tuner = tuning.Tuner(NoPool())
    (timing,) = tuner.tune(tuning.Job(layer, DTYPE, 2, [16]))
    assert list(tuner.results.tiles.values()) == [{"16": to_text(offered[1])}] * 2
    assert timing.tuned == min(fused_us, 2)
    assert timing.trials[-1] == {persistent: fused_us}


def tiles_of_experts(experts, top_k, hidden, width, down="int4"):
    """The tiles of up and down, for each bucket."""
    shapes = ("int4", width, hidden), ("int4", width, hidden), (down, hidden, width)
    weights = (
        random_weight(kind, experts, n, k, dtype=torch.bfloat16, device="meta")
        for kind, n, k in shapes
    )
    layer = Experts(FeedForward(*weights), range(experts), experts, torch.bfloat16, WORKSPACE)
    problems, choose = (
        [p.problem(top_k) for p in layer.gemms],
        heuristics.choose_tile.__wrapped__,
    )
    return {n: [choose(p, n, DEVICE, torch.bfloat16) for p in problems] for n in tuning.BUCKETS}


@pytest.mark.parametrize("shape", [(8, 2, 4096, 14336), (385, 9, 7168, 256), (128, 8, 2048, 192)])
def test_up_and_down_choose_the_persistent_kernel_together(shape, as_on_an_h100):
    for tokens, (up, down) in tiles_of_experts(*shape).items():
        if tokens >= 16 or PersistentTile in (type(up), type(down)):
            assert isinstance(up, PersistentTile)
            assert up == down


def test_experts_that_cannot_fuse_do_not_count_on_split_k(as_on_an_h100):
    assert all(tile.split_k > 1 for tile in tiles_of_experts(8, 2, 4096, 14336)[1])
    mixed = tiles_of_experts(8, 2, 4096, 14336, down="int8-channel")
    assert all(isinstance(tile, GemvTile) for tile in mixed[1])


@pytest.mark.parametrize("shipped_us", [1, 3])
def test_the_tuner_times_the_shipped_tile_and_records_that(shipped_us, tmp_path, monkeypatch):
    gemm, shipped, other = small_gemm(), GroupedTile(num_stages=7), GroupedTile(num_stages=2)
    job, costs = tuning.Job(gemm, DTYPE, buckets=[16]), {shipped: shipped_us, other: 2}
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path)
    table = {job.key: {"16": to_text(shipped)}}
    tuned.add(tuned.shipped_path("sm_90"), "H100", tuned.TileFile(table))
    monkeypatch.setattr(heuristics, "tuned_tiles", lambda device: tuned.TunedTiles("sm_90"))
    monkeypatch.setattr(tuning, "candidates", lambda *problem: [other])
    monkeypatch.setattr(tuning, "_measurer", lambda *job: lambda tiles: costs.get(tiles[0], 9))
    tuner = tuning.Tuner(NoPool())
    (timing,) = tuner.tune(job)
    assert (timing.untuned, timing.tuned) == (shipped_us, min(shipped_us, 2))
    best = to_text(min(costs, key=costs.get))
    assert tuner.results == tuned.TileFile({job.key: {"16": best}}, timed_against=table)


@pytest.mark.gpu
def test_tuning_runs_for_real():
    job = tuning.Job(small_gemm(), torch.bfloat16, buckets=[16])
    with tuning.tuner() as tuner:
        (timing,) = tuner.tune(job)
    assert 0 < timing.tuned < float("inf")
    assert from_text(tuner.results.tiles[job.key]["16"]) in tuning._tiles(job, job.layer, 16)


@pytest.mark.gpu
def test_tuning_experts_times_their_fused_launches_too():
    if not sm90_persistent_gemm.is_available(DEVICE):
        pytest.skip("needs Hopper and NVRTC")
    weights = (random_weight("nvfp4", 8, 256, 256) for _ in range(3))
    layer = Experts(FeedForward(*weights), range(8), 8, torch.bfloat16, WORKSPACE)
    with tuning.tuner() as tuner:
        few, many = tuner.tune(tuning.Job(layer, torch.bfloat16, 2, [16, 8192]))
    for timing in (few, many):
        assert len(timing.trials[-1]) > 1
        assert all(0 < us < float("inf") for us in timing.trials[-1].values())
    assert len({row["8192"] for row in tuner.results.tiles.values()}) == 1
