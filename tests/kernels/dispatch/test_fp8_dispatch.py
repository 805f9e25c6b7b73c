"""When `fp8` is chosen, what the log says of it, and what the self-check makes of its faults."""

import pytest
import torch

from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.machine import profile
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.problem import Layer
from nibble.kernels.dispatch.selection import KernelError, check_wanted, choose_gemm, read_options
from nibble.kernels.dispatch.self_check import KernelFailure
from nibble.kernels.gemm.fp8 import layers
from nibble.kernels.gemm.fp8.activations import Quantizer
from nibble.kernels.specs import FeedForward
from tests.kernels.gemm.fp8_cases import DTYPE, w8a8
from tests.kernels.weights import random_weight
from tests.support import DEVICE, ON_GPU

ON_HOPPER = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
BLOCK, PLAIN = w8a8("block", 16, 384, device="meta"), random_weight("plain", 8, 384, device="meta")


def choose(*weights, card="h100", **flags):
    return choose_gemm(Layer.linear(weights, DTYPE), profile(card), read_options(**flags))


def test_the_log_says_that_only_large_batches_are_rounded():
    assert choose(BLOCK).headline.endswith("on fp8, rounding activations except in small batches")
    assert "sm90_fp8_gemm" in [kernel.name for kernel in choose(BLOCK).fast_paths]
    assert "sm90_fp8_gemm" not in [kernel.name for kernel in choose(BLOCK, card="l40s").fast_paths]


def test_hopper_runs_the_triton_kernel_only_if_it_is_asked_for():
    assert "faster only with sm90_fp8_gemm" in str(choose(BLOCK, disable_kernels="sm90_fp8_gemm"))
    forced = choose(BLOCK, disable_kernels="sm90_fp8_gemm", moe_backend="fp8")
    assert forced.kernel.name == "fp8" and "sm90_fp8_gemm" in forced.disabled


@pytest.mark.parametrize(
    ("card", "dtype", "flags", "kernel"),
    [
        ("h100", torch.bfloat16, {}, "dequant"),
        ("h100", torch.bfloat16, {"moe_backend": "fp8"}, "fp8"),
        ("h100", torch.bfloat16, {"disable_kernels": "sm90_persistent_gemm"}, "fp8"),
        ("h100", torch.float16, {}, "fp8"),
        ("b200", torch.bfloat16, {}, "fp8"),
    ],
)
def test_mxfp8_keeps_16_bit_activations_where_hoppers_persistent_gemm_takes_it(
    card, dtype, flags, kernel
):
    layer = Layer.linear([w8a8("mxfp8", 16, 384, device="meta")], dtype)
    assert choose_gemm(layer, profile(card), read_options(**flags)).kernel.name == kernel


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ({"disable_kernels": "fp8"}, "on dequant, without rounding activations"),
        ({"disable_kernels": "sm90_fp8_gemm"}, "on dequant, without rounding activations"),
        ({"moe_backend": "dequant"}, "on dequant, without rounding activations"),
        ({"disable_kernels": "dequant"}, "on reference, without rounding activations"),
        ({"emulate_activations": True}, "on reference"),
    ],
)
def test_the_user_can_decline_it(flags, ending):
    choice = choose(BLOCK, **flags)
    assert choice.headline.endswith(ending)
    assert [reason.cause for reason in choice.passed_over["fp8"]] == ["user"]


def test_a_linear_layer_may_have_an_unquantized_projection_and_an_mlp_may_not():
    assert choose(BLOCK, PLAIN).kernel.name == "fp8"
    mlp = Layer.feed_forward(FeedForward(BLOCK, BLOCK, PLAIN), False, DTYPE)
    (reason,) = choose_gemm(mlp, profile("h100"), read_options()).passed_over["fp8"]
    assert str(reason) == "the weights are unquantized, not fp8 [checkpoint]"


@pytest.mark.parametrize(
    ("weight", "why"),
    [
        (BLOCK.columns(16, 384), "16 columns share a scale"),
        (BLOCK.rows(slice(0)), "is empty"),
        (BLOCK.rows(slice(12)), "N=12 is not a multiple of 8"),
    ],
)
def test_a_shape_that_it_cannot_take_is_named(weight, why):
    (reason,) = choose(weight).passed_over["fp8"]
    assert reason.cause == "shape" and why in reason.detail


def test_forcing_it_fails_early_only_on_a_card_without_fp8():
    check_wanted(profile("l4"), read_options("fp8"))
    with pytest.raises(KernelError, match="has no FP8 tensor cores"):
        check_wanted(profile("a100"), read_options("fp8"))


@pytest.fixture
def build(monkeypatch):
    """Builds a backend with one checked layer. Its batches of 16 are W8A8, and smaller ones not."""
    monkeypatch.setattr(layers, "dense_w8a16_tokens", lambda _: 8)
    weight = w8a8("block", 16, 128)

    def build(**options):
        machine = None if ON_GPU else profile("l40s")
        backend = Backend(DEVICE, DTYPE, triton=True, checking=True, machine=machine, **options)
        backend.linear([weight])
        return backend

    return build


def test_each_batch_is_compared_with_the_reference_that_rounds_as_it_does(build):
    (probe,) = build().self_check.probes.values()
    assert probe.case(8).error() < 0.008 and probe.case(16).error() < 0.008
    assert probe.example.error(probe.layer, 8) > 0.015


@pytest.mark.slow
def test_a_faulty_kernel_is_blamed_and_its_layers_run_on_dequant(build, monkeypatch):
    right, blamed = Quantizer.__call__, "sm90_fp8_gemm" if ON_HOPPER else "fp8"
    monkeypatch.setattr(Quantizer, "__call__", lambda self, x: right(self, x.roll(1, 1)))
    with pytest.raises(KernelFailure) as raised:
        build().self_check.verify(StepLimits(16))
    assert list(raised.value.failures) == [f"{blamed} for fp8 w8a8 linear layers"]
    again = build(failed=raised.value.failures)
    again.self_check.verify(StepLimits(16))
    (line,) = again.choices()
    assert "runs on dequant, without rounding" in line and "[self-check]" in line
