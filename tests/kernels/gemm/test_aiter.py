"""The adapter to AMD's AITER, against a stand-in that holds it to the library's contract."""

import functools
import os
import socket
import sys
from dataclasses import replace

import pytest
import torch

from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.machine import AITER_SWITCHES, profile
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.registry import AITER
from nibble.kernels.dispatch.self_check import KernelFailure
from nibble.kernels.gemm import aiter
from nibble.kernels.gemm.quantize import quantize
from nibble.kernels.reference import matmul as twins
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format
from tests.kernels.gemm import aiter_stand_in as stand_in
from tests.support import DEVICE, WORKSPACE, distance

DTYPE = torch.bfloat16
UNROUNDED = functools.partial(stand_in.fused_moe, rounding=torch.Tensor.float)


def feed_forward(experts, hidden, width):
    def weight(n, k):
        matrix = torch.randn(experts, n, k, device=DEVICE) / k**0.5
        return replace(quantize(matrix, Format.MXFP4), activation_bits=4)

    return FeedForward(weight(width, hidden), weight(width, hidden), weight(hidden, width))


def self_check(monkeypatch, **replaced):
    stand_in.install(monkeypatch, **replaced)
    for switch in AITER_SWITCHES:
        monkeypatch.delenv(switch, raising=False)
    backend = Backend(DEVICE, DTYPE, triton=True, machine=profile("mi350x"), checking=True)
    backend.experts(feed_forward(3, 256, 256), range(3), 3, 2)
    errors = backend.self_check.verify(StepLimits(8))
    assert list(errors) == [AITER]
    return errors[AITER]


@pytest.mark.parametrize(("hidden", "width"), [(256, 384), (288, 96)])
@pytest.mark.parametrize("local", [[0, 1, 2, 3], [3, 1]])
def test_every_weight_reaches_its_place_padded_and_shuffled(hidden, width, local, monkeypatch):
    stand_in.install(monkeypatch, fused_moe=UNROUNDED)
    spec = feed_forward(len(local), hidden, width)
    x = torch.randn(9, hidden + 8, device=DEVICE).to(DTYPE)[:, :hidden]
    routes = torch.rand(9, 4, device=DEVICE).topk(2)
    routes = routes.indices.int(), routes.values
    got = aiter.Experts(spec, local, 4, DTYPE, WORKSPACE)(x, *routes)
    assert got.is_contiguous()
    assert distance(got, twins.Experts(spec, local, torch.float32)(x.float(), *routes)) < 0.005


@pytest.mark.parametrize("fused_moe", [stand_in.fused_moe, UNROUNDED], ids=["rounds", "does-not"])
def test_the_self_check_allows_for_aiters_own_rounding(fused_moe, monkeypatch):
    assert self_check(monkeypatch, fused_moe=fused_moe) > 0.05


@pytest.mark.parametrize(
    "fault",
    [
        {"fused_moe": lambda x, *args, **options: torch.randn_like(x)},
        {"fused_moe": lambda x, *args, **options: torch.zeros_like(x)},
        {"fused_moe": lambda x, *args, **options: x * torch.nan},
        {"fused_moe": lambda x, w1, w2: x},
        {"shuffle_weight": lambda x, layout: x},
        {"e8m0_shuffle": lambda s: s if len(s) == 3 * 256 else stand_in.e8m0_shuffle(s)},
    ],
    ids=["noise", "zeros", "nan", "other-signature", "other-layout", "one-scale-tensor"],
)
def test_the_self_check_catches_a_mismatched_version(fault, monkeypatch):
    with pytest.raises(KernelFailure, match="VLLM_ROCM_USE_AITER=0"):
        self_check(monkeypatch, **fault)


def test_bytes_are_counted_without_the_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", None)
    spec = feed_forward(2, 256, 96)
    spec = FeedForward(*(weight.to("meta") for weight in (spec.gate, spec.up, spec.down)))
    gate_and_up, down = 2 * 128 * (128 + 8), 256 * (64 + 8)
    assert aiter.Experts(spec, range(2), 2, DTYPE, WORKSPACE).nbytes == 2 * (gate_and_up + down)


def test_biases_are_refused_rather_than_dropped():
    spec = replace(feed_forward(1, 32, 32), up_bias=torch.ones(1, 32))
    with pytest.raises(ValueError, match="without biases"):
        aiter.Experts(spec, [0], 1, DTYPE, WORKSPACE)


def test_the_version_is_the_installed_distributions(monkeypatch, tmp_path):
    stand_in.install(monkeypatch)
    (tmp_path / "amd_aiter-9.8.dist-info").mkdir()
    (tmp_path / "amd_aiter-9.8.dist-info/METADATA").write_text("Name: amd-aiter\nVersion: 9.8\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert aiter.version() == "9.8"


def test_a_lock_from_before_a_containers_restart_is_gone_before_the_import(monkeypatch, tmp_path):
    (build := tmp_path / "aiter/jit/build").mkdir(parents=True)
    (tmp_path / "aiter/__init__.py").write_text("raise ImportError('it would have waited here')")
    ours, remote = (f"{os.getpid()}\n{host}\n" for host in (socket.gethostname(), "elsewhere"))
    locks = {"lock_stale": ours, "lock_live": ours, "lock_remote": remote, "lock_empty": ""}
    for name, owner in locks.items():
        (build / name).write_text(owner)
        if name != "lock_live":
            os.utime(build / name, (0, 0))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("AITER_JIT_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ImportError, match="waited"):
        aiter.load()
    assert {lock.name for lock in build.iterdir()} == set(locks) - {"lock_stale"}
