"""The files of tuned tiles, and which of their entries a layer uses.

tiles_v1.json was written by the first release's own code. Its entry for 1024 tokens has the
`short_m` that earlier builds gave the Hopper kernel.
"""

import json
import logging
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nibble.configs import tiles as tuned
from nibble.kernels.gemm.dequant import heuristics, layers
from nibble.kernels.gemm.dequant.tiles import (
    GemvTile,
    GroupedTile,
    PersistentTile,
    RegisterGemvTile,
    from_text,
    to_text,
)
from nibble.kernels.gemm.dequant.tuning import BUCKETS
from nibble.kernels.runtime.target import hardware
from nibble.kernels.specs import FeedForward
from tests.kernels.offline import pretending
from tests.kernels.weights import random_weight
from tests.support import WORKSPACE

VERSION_1 = Path(__file__).with_name("tiles_v1.json")
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nibble"), "propagate", True)
    caplog.set_level(logging.INFO, "nibble")


@pytest.fixture
def use_cache(as_on_an_h100, monkeypatch):
    def use(path):
        tiles = tuned.TunedTiles("sm_90", path)
        monkeypatch.setattr(heuristics, "tuned_tiles", lambda device: tiles)

    return use


def weight(kind, *shape):
    return random_weight(kind, *shape, dtype=BF16, device="meta")


def dense(kind, n, k, disabled=frozenset()):
    return layers.Gemm([weight(kind, n, k)], [None], BF16, WORKSPACE, disabled=disabled)


def test_the_shipped_tiles_are_in_the_current_version_and_as_the_tuner_writes_them():
    paths = list(tuned.SHIPPED.glob("*.json"))
    assert paths
    for path in paths:
        assert json.loads(path.read_text())["version"] == tuned.VERSION
        for tiles in tuned.read(path).tiles.values():
            assert set(map(int, tiles)) <= set(BUCKETS)
            assert all(to_text(from_text(text)) == text for text in tiles.values())


def test_a_version_1_cache_serves_wherever_nothing_is_shipped(use_cache, caplog):
    use_cache(VERSION_1)
    shapes = (512, 1024), (512, 1024), (1024, 512)
    spec = FeedForward(*(weight("nvfp4", 32, *shape) for shape in shapes))
    up, down = layers.Experts(spec, range(32), 32, BF16, WORKSPACE).gemms
    assert up.tile(16, 8) == down.tile(16, 8) == PersistentTile(96, split_k=2)
    assert up.tile(256, 8) == GroupedTile(64, 128, 64, extra_m=16, tail_m=16, max_registers=168)
    assert down.tile(256, 8) == GroupedTile(
        64, 128, 64, 4, 3, tail_m=16, n_tiles=4, max_registers=168
    )
    assert up.tile(1024, 8) == PersistentTile(128, num_stages=6, group_m=4)
    assert dense("int4-act-order", 512, 1024).tile(16) == GroupedTile(split_k=2, prefetch=True)
    assert dense("nvfp4", 5120, 2048).tile(4096) == PersistentTile(160, group_m=4)
    assert not caplog.records


def test_a_version_1_entry_yields_to_a_shipped_one_and_the_log_says_so_once(use_cache, caplog):
    use_cache(VERSION_1)
    stored = tuned.read(VERSION_1).tiles["nvfp4/16 5120x2048"]["1"]
    assert from_text(stored) == GemvTile(prefetch=True, late_pdl=True)
    for disabled in (frozenset(), frozenset({"dense_gemv"})):  # two problems, so two lookups
        assert dense("nvfp4", 5120, 2048, disabled).tile(1) == RegisterGemvTile(
            1, 8, 4, carveout=57
        )
    (message,) = {record: record.getMessage() for record in caplog.records}.values()
    assert all(part in message for part in (str(VERSION_1), "(nvfp4/16 5120x2048)", "nibble tune"))


def test_tuning_again_keeps_every_other_entry_of_a_version_1_cache(tmp_path):
    path = Path(shutil.copy(VERSION_1, tmp_path))
    expected = tuned.read(VERSION_1).tiles
    assert sum(map(len, expected.values())) == VERSION_1.read_text().count("by_") == 8
    new = tuned.TileFile({"nvfp4/16 5120x2048": {"1": "new"}}, {"nvfp4/16 5120x2048": {"1": "old"}})
    tuned.add(path, "H100", new)
    expected["nvfp4/16 5120x2048"]["1"] = "new"
    assert json.loads(path.read_text())["version"] == 2
    assert tuned.read(path) == tuned.TileFile(expected, new.timed_against)


def test_a_users_tile_wins_until_another_is_shipped(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path)
    path = tuned.cache_path("My GPU/1")

    def store(path, tile, timed_against=None):
        against = {"a": {"1": timed_against}} if timed_against else {}
        tuned.add(path, "My GPU/1", tuned.TileFile({"a": {"1": tile}}, against))

    def found(usable=bool):
        return tuned.TunedTiles("sm_90", path).find("a", 1, usable)

    store(tuned.shipped_path("sm_90"), "first")
    assert found() == "first"
    store(path, "mine", timed_against="first")
    assert found() == "mine"
    store(tuned.shipped_path("sm_90"), "second")
    assert found() == "second"
    assert found(usable=lambda tile: tile != "second") == "mine"  # as when its kernel is disabled
    store(path, "renewed", timed_against="second")
    assert found() == "renewed"
    store(path, "tuned with the shipped tile's kernel disabled")
    assert found() == "second"


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 3, "tiles": {}}'])
def test_a_damaged_or_newer_cache_costs_a_warning_and_is_never_overwritten(text, tmp_path, caplog):
    (path := tmp_path / "gpu.json").write_text(text)
    assert tuned.read(path) == tuned.TileFile()
    assert "nibble tune" in caplog.text
    tuned.add(path, "gpu", new := tuned.TileFile({"a": {"1": "mine"}}))
    assert tuned.read(path) == new
    assert [backup.read_text() for backup in tmp_path.glob("*.bak")] == [text]


@pytest.mark.parametrize(
    "entry", ["by_nothing", "by_tile colour=3", "by_tile block_m", "", 7, None]
)
def test_one_bad_entry_costs_a_warning_and_spares_the_others(entry, use_cache, tmp_path, caplog):
    tiles = {"nvfp4/16 32x64": {"16": "by_tile block_m=32", "32": entry}}
    (path := tmp_path / "gpu.json").write_text(json.dumps({"version": 1, "tiles": tiles}))
    use_cache(path)
    gemm = dense("nvfp4", 32, 64)
    assert gemm.tile(16) == GroupedTile(32)
    assert gemm.tile(32) == heuristics.heuristic_tile(gemm.problem(1), 32, gemm.device, BF16)
    assert "Ignoring the tuned tile" in caplog.text


def test_an_amd_card_finds_the_table_of_its_architecture(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path)
    tuned.add(tmp_path / "gfx942.json", "MI300X", tuned.TileFile({"a": {"1": "shipped"}}))
    card = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=304)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Instinct MI300X")
    monkeypatch.setattr(torch.version, "hip", "7.2")
    with pretending(hardware.__wrapped__(device := torch.device("cuda"))):
        assert heuristics.tuned_tiles.__wrapped__(device).shipped("a", 1) == "shipped"
