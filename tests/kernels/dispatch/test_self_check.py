from dataclasses import replace

import pytest
import torch

from nibble.engine.checkpoint.dummy import random_weight as dummy_weight
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.probes import gemm as probe
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.registry import DEQUANT
from nibble.kernels.dispatch.self_check import KernelFailure
from nibble.kernels.gemm.dequant import layers, layout
from nibble.kernels.specs import FeedForward
from tests.kernels.weights import random_weight
from tests.support import DEVICE, HALF_DTYPES, ON_GPU

DTYPE, LIMIT = HALF_DTYPES[0], DEQUANT.tolerance


def checking(dtype=DTYPE, **options):
    return Backend(DEVICE, dtype, triton=True, checking=True, **options)


def feed_forward(kind, *experts, dtype=DTYPE):
    shapes = (32, 64), (32, 64), (64, 32)
    return FeedForward(*(random_weight(kind, *experts, *shape, dtype=dtype) for shape in shapes))


def verify(backend, max_tokens=1):
    return max(backend.self_check.verify(StepLimits(max_tokens)).values())


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_correct_kernels_pass_with_room_to_spare(dtype):
    backend = checking(dtype)
    backend.experts(feed_forward("nvfp4", 3, dtype=dtype), [2, 3, 4], 6, top_k=2)
    backend.mlp(feed_forward("int4-asymmetric", dtype=dtype))
    assert len(backend.self_check.probes) == 2
    assert verify(backend, 64 if ON_GPU else 1) < LIMIT / 3


@pytest.mark.parametrize("wrong_call", [0, 1], ids=["gate and up", "down"])
def test_one_wrongly_shuffled_scale_tensor_is_caught(monkeypatch, wrong_call):
    calls, pack_bytes = iter(range(2)), layout._pack_bytes
    monkeypatch.setattr(
        layout,
        "_pack_bytes",
        lambda s: pack_bytes(s.roll(1, 1) if next(calls) == wrong_call else s),
    )
    backend = checking(disable_kernels="sm90_gemv")  # On Hopper it would come before moe_gemv.
    backend.experts(feed_forward("nvfp4", 2), [0, 1], 2, top_k=1)
    report = (
        r"experts of nvfp4 w4a16, 32 x 64, .* its error .* \(Triton 3.*--disable-kernels moe_gemv"
    )
    with pytest.raises(KernelFailure, match=report) as failure:
        verify(backend)
    assert list(failure.value.failures) == ["moe_gemv for nvfp4 w4a16 experts"]


@pytest.mark.parametrize(
    ("spoil", "report"),
    [
        (lambda y: y * (len(y) < 16), "in a batch of 16"),
        (lambda y: y * (len(y) > 1), "in a batch of 1,"),
        (lambda y: y * torch.nan, "is nan"),
        (lambda y: y[:, 1:], "its output is"),
        (lambda y: y.no_such_thing, "it raised AttributeError"),
    ],
)
def test_a_fault_at_any_size_is_caught(monkeypatch, spoil, report):
    weight = random_weight("mxfp4", 16, 32)
    monkeypatch.setattr(
        layers.Linear, "__call__", lambda _, x: spoil(x @ weight.dequantize(DTYPE).T)
    )
    backend = checking()
    backend.linear([weight])
    with pytest.raises(KernelFailure, match=report):
        verify(backend, 20)


def test_an_error_in_repacking_is_the_kernels_but_a_want_of_memory_is_not(monkeypatch):
    for raised, seen in [(ValueError, KernelFailure), (torch.OutOfMemoryError,) * 2]:

        def pack(*_, raised=raised):
            raise raised("no")

        monkeypatch.setattr(layers, "pack", pack)
        with pytest.raises(seen):
            checking().linear([random_weight("mxfp4", 16, 32)])


def test_each_distinct_shape_is_one_case():
    backend = checking()
    for kind, n in [("mxfp4", 16), ("mxfp4", 16), ("mxfp4", 32), ("nvfp4", 16)]:
        backend.linear([random_weight(kind, n, 32)])
    backend.linear([random_weight("nvfp4", 16, 32)], [torch.ones(16, device=DEVICE)])
    for held in ([0, 1], [2, 3]):
        backend.experts(feed_forward("mxfp4", 2), held, 4, top_k=2)
    assert len(backend.self_check.probes) == 5


@pytest.mark.parametrize("scale", [0.0, 1e-9, torch.nan])
def test_dead_or_damaged_weights_are_no_alarm_about_the_kernel(scale):
    weight, backend = random_weight("nvfp4", 16, 64), checking(torch.float16)
    backend.linear([replace(weight, global_scale=weight.global_scale * scale)])
    assert verify(backend) < LIMIT


def test_a_tall_weight_is_expanded_a_part_at_a_time(monkeypatch):
    weights = [dummy_weight("int4", (n, 128), DEVICE, zero_points=True) for n in (40, 8)]
    arguments = weights, [torch.randn(40, device=DEVICE), None], torch.float32, False
    whole = probe.linear_example(*arguments)
    monkeypatch.setattr(probe, "ROWS_AT_ONCE", 16)
    torch.testing.assert_close(probe.linear_example(*arguments).expected, whole.expected)


@pytest.mark.parametrize(
    ("held", "num_experts", "top_k"), [(range(128), 128, 8), ([5], 16, 4), (range(9, 30), 64, 2)]
)
def test_a_probes_routes_are_valid_and_reach_the_experts_that_are_held(held, num_experts, top_k):
    spec = feed_forward("mxfp4", len(held))
    trial = probe.experts_example(spec, list(held), num_experts, top_k, DTYPE, False)
    rows = trial.inputs[1].tolist()
    assert all(len(set(row) & set(range(num_experts))) == top_k for row in rows)
    assert any(held[-1] in row for row in rows) and trial.expected.any()
