"""Devices, cores, process groups and downloads."""

import ipaddress
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.checkpoint import hub
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.cores import usable_cores
from nibble.engine.distributed.init import choose_device, describe_differences
from nibble.engine.errors import ConfigError, EngineError, NibbleError
from nibble.engine.ipc.channel import Channel
from nibble.engine.worker.startup.download import fetch_model
from tests.engine.launcher.launching import ask, listening


def check_group(engine, size):
    # In bfloat16 256 + 1 is 256: three ranks give 258 only if the sum is rounded once.
    sums = [torch.tensor(255.0 + size).to(dtype).item() for dtype in (torch.float, torch.bfloat16)]
    joined = [[float(rank) for rank in range(size) for _ in range(rank)]] * 2
    expected = [[[[total] * 3] * 2, joined] for total in [*sums, sums[0]]]
    assert ask(engine, "collectives") == [expected] * size
    addresses = listening(engine.pids)
    assert addresses
    assert all(ipaddress.ip_address(address.ip).is_loopback for address in addresses)


def test_cpu_ranks_all_reduce_and_all_gather_on_loopback_and_share_the_cores(launch, monkeypatch):
    for name in ("OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    engine = launch(3, script={"torch": True})
    check_group(engine, 3)
    assert sum(ask(engine, "threads")) <= max(3, usable_cores())


@pytest.mark.gpu
def test_ranks_that_share_a_card_all_reduce_and_all_gather(launch):
    check_group(launch(3, script={"torch": True}, device="cuda", distributed_backend="gloo"), 3)


@pytest.mark.gpu
def test_nccl_is_set_up_for_capture_and_on_loopback(launch):
    engine = launch(1, module="nccl_rank", device="cuda")
    assert ask(engine) == [[3.0, 3.0]]
    assert all(ipaddress.ip_address(each.ip).is_loopback for each in listening(engine.pids))


@pytest.mark.gpu
def test_too_few_cards_is_one_clear_error(launch):
    engine = launch(torch.cuda.device_count() + 1, script={"torch": True}, device="auto")
    with pytest.raises(EngineError, match="--distributed-backend gloo"):
        engine.wait_ready()


def test_ranks_with_another_gpu_or_triton_are_named():
    ours = {"torch": "2.13.0", "Triton": "3.7.1", "the GPU": "H100"}
    theirs = ours | {"Triton": "3.6.0", "the GPU": "H200"}
    assert describe_differences([ours] * 3) == []
    assert describe_differences([ours, ours, theirs]) == [
        "Triton is 3.7.1 on ranks 0, 1 but 3.6.0 on rank 2",
        "the GPU is H100 on ranks 0, 1 but H200 on rank 2",
    ]


def test_each_host_numbers_its_cards_from_zero():
    config = EngineConfig("m", tensor_parallel_size=4, nnodes=2, node_rank=1)
    assert [choose_device(config, rank, 2).index for rank in (2, 3)] == [0, 1]


def test_ranks_share_cards_only_when_asked():
    with pytest.raises(ConfigError, match=r"needs 3 GPUs .* has 2.*--distributed-backend gloo"):
        choose_device(EngineConfig("m", tensor_parallel_size=3), 0, 2)
    config = EngineConfig("m", tensor_parallel_size=3, distributed_backend="gloo")
    assert [choose_device(config, rank, 2).index for rank in range(3)] == [0, 1, 0]


def test_a_gpu_that_was_asked_for_is_never_swapped_for_the_cpu():
    with pytest.raises(ConfigError, match="--device cuda needs a GPU"):
        choose_device(EngineConfig("m", device="cuda"), 0, 0)


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "450000 100000"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("3:cpu:/docker/x", {"cpu/cpu.cfs_quota_us": "3000", "cpu/cpu.cfs_period_us": "1000"}, 3),
    ],
)
def test_cores_are_counted_within_affinity_and_quota(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def fetch_on_ranks(models):
    """Each host's model is fetched by two ranks, which are threads."""
    size = 2 * len(models)
    pairs = [Channel.pair() for _ in range(1, size)]
    peers = [[near for near, _ in pairs], *([far] for _, far in pairs)]

    def fetch(rank):
        hosts = {"nnodes": len(models), "node_rank": rank // 2}
        config = EngineConfig(models[rank // 2], tensor_parallel_size=size, **hosts)
        try:
            return fetch_model(config, Control(rank, size, peers[rank])).model
        finally:
            for peer in peers[rank]:
                peer.close()

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(fetch, range(size)))


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    names = []

    def locate(name, *, revision, download_dir, weights):
        names.extend([name] * weights)
        return tmp_path / name

    monkeypatch.setattr(hub, "locate", locate)
    return names


def test_each_host_downloads_once_and_its_ranks_use_that_folder(tmp_path, downloads):
    one, two = (str(tiny_checkpoint(tmp_path / name)) for name in ("one", "two"))
    assert fetch_on_ranks(["one", "two"]) == [one, one, two, two]
    assert sorted(downloads) == ["one", "two"]


def test_hosts_with_different_weights_are_refused(tmp_path, downloads):
    for seed, name in enumerate(["one", "two"]):
        tiny_checkpoint(tmp_path / name, seed=seed)
    with pytest.raises(ConfigError, match=r"one on host 0 and .*two on host 1 differ"):
        fetch_on_ranks(["one", "two"])


def test_a_shard_that_nothing_reads_may_be_on_one_host_alone(tmp_path, downloads):
    one, two = (tiny_checkpoint(tmp_path / name) for name in ("one", "two"))
    index = '{"weight_map": {"lm_head.weight": "model.safetensors", "mtp.a": "mtp.safetensors"}}'
    for folder in (one, two):
        (folder / "model.safetensors.index.json").write_text(index)
    (one / "mtp.safetensors").write_text("unread")
    assert fetch_on_ranks(["one", "two"])[-1] == str(two)


def test_an_unknown_family_is_refused_before_its_weights_are_downloaded(tmp_path, downloads):
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    with pytest.raises(NibbleError, match="unheard_of"):
        fetch_on_ranks(["."])
    assert not downloads
