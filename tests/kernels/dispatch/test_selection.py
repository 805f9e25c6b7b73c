import itertools
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from nibble.configs import gpus
from nibble.kernels.dispatch import machine as machines
from nibble.kernels.dispatch.machine import Machine, profile
from nibble.kernels.dispatch.problem import Layer, Options
from nibble.kernels.dispatch.registry import ATTENTION, OPERATIONS
from nibble.kernels.dispatch.selection import (
    MOE_BACKENDS,
    KernelError,
    check_wanted,
    choose_gemm,
    choose_operation,
    read_options,
)
from nibble.kernels.weight import Format, Scheme
from tests.kernels.weights import random_weight

NVFP4, MXFP4 = Scheme(Format.NVFP4, 4), Scheme(Format.MXFP4, 4)
W8A8 = Scheme(Format.FP8, 8)
SCHEMES = [NVFP4, MXFP4, W8A8, *map(Scheme, Format)]
BLACKWELL = {"b200", "b300", "gb200", "gb300", "thor", "rtx-5090", "rtx-pro-6000", "spark"}
CDNA4 = {"mi350x", "mi355x"}
NO_FP8 = {"a100", "a100-40gb", "a10", "rtx-3090", "cpu"}
TOO_OLD = {("thor", "3.6.0"), ("spark", "3.6.0"), ("spark", "3.7.1")}


def experts(*schemes, **changes):
    return replace(Layer(schemes, True, 7168, 256, "silu"), **changes)


def causes(choice):
    return {kernel: {r.cause for r in reasons} for kernel, reasons in choice.passed_over.items()}


def expected_causes(scheme, card, triton, aiter, switched_off, wanted):
    """The rules of docs/kernels.md, by the cards' names."""
    has_cores = card in BLACKWELL or (card in CDNA4 and scheme.format is not Format.NVFP4)
    table = {
        "aiter": {
            "hardware": card not in CDNA4,
            "missing": card in CDNA4 and not aiter,
            "checkpoint": scheme != MXFP4,
            "user": switched_off or wanted in ("native", "fp8", "dequant", "reference"),
        },
        "native": {
            "hardware": not has_cores,
            "missing": (card, triton) in TOO_OLD,
            "checkpoint": scheme not in (NVFP4, MXFP4),
            "user": wanted in ("fp8", "dequant", "reference"),
        },
        "fp8": {
            "hardware": card in NO_FP8,
            "missing": card in ("h100", "h200") and wanted != "fp8",  # The test gives no NVRTC.
            "checkpoint": scheme != W8A8,
            "user": wanted in ("dequant", "reference"),
        },
        "dequant": {"hardware": card == "cpu", "user": wanted == "reference"},
        "reference": {},
    }
    if wanted != "aiter" and not card.startswith(("mi3", "cpu")):
        del table["aiter"]
    if wanted != "fp8" and scheme.format is not Format.FP8:
        del table["fp8"]
    return {kernel: {c for c, applies in row.items() if applies} for kernel, row in table.items()}


@pytest.mark.parametrize("card", gpus.CARDS)
def test_every_cause_that_applies_is_given_and_no_other(card):
    libraries = itertools.product(["3.6.0", "3.7.1", "3.9.0", "3.10.0+git1a"], [None, "0.1.9"])
    choices = itertools.product(SCHEMES, libraries, [False, True], ["auto", *MOE_BACKENDS])
    for scheme, (triton, aiter), off, wanted in choices:
        machine = Machine(gpus.card(card), triton, aiter)
        options = Options(wanted, aiter_off=("VLLM_ROCM_USE_AITER=0",) * off)
        expected = expected_causes(scheme, card, triton, aiter, off, wanted)
        if expected.get(wanted):
            with pytest.raises(KernelError, match=f"--moe-backend {wanted} cannot run") as error:
                choose_gemm(experts(scheme), machine, options)
            assert all(f"[{cause}]" in str(error.value) for cause in expected[wanted])
            continue
        choice = choose_gemm(experts(scheme), machine, options)
        assert causes(choice) == dict(itertools.takewhile(lambda item: item[1], expected.items()))
        assert not expected[choice.kernel.name]
        assert wanted in ("auto", choice.kernel.name)


def test_a_weight_only_checkpoint_on_thor_is_not_blamed_on_the_card():
    choice = choose_gemm(experts(Scheme(Format.NVFP4)), profile("thor"), Options())
    assert (choice.kernel.name, causes(choice)) == ("dequant", {"native": {"checkpoint"}})
    assert "weight-only" in str(choice)


@pytest.mark.parametrize("card", ["mi300x", "mi350x"])
@pytest.mark.parametrize("format", [Format.INT4, Format.INT8])
def test_integer_experts_run_on_rocm(card, format):
    assert choose_gemm(experts(Scheme(format)), profile(card), Options()).kernel.name == "dequant"


@pytest.mark.parametrize("card", sorted(BLACKWELL | CDNA4))
def test_our_image_for_a_card_can_use_its_fp4_cores(card):
    kernel = choose_gemm(experts(MXFP4), profile(card), Options()).kernel.name
    assert kernel == ("aiter" if card in CDNA4 else "native")


def test_an_old_triton_is_told_the_version_that_can():
    choice = choose_gemm(experts(NVFP4), replace(profile("spark"), triton="3.7.1"), Options())
    assert "Triton 3.7.1 cannot" in str(choice) and "Triton 3.9.0 can" in str(choice)


@pytest.mark.parametrize("name", ["sm_75", "sm_140", "gfx90a", "gfx1201"])
def test_an_unknown_card_gets_the_portable_kernel(name):
    machine = Machine(gpus.Gpu("Card", gpus.architecture(name)), "3.9.0", "0.1.9")
    choice = choose_gemm(experts(MXFP4), machine, Options())
    assert (choice.kernel.name, causes(choice)["native"]) == ("dequant", {"hardware"})
    assert "not known to have" in str(choice)


def test_a_forced_kernel_binds_only_the_experts():
    dense = Layer((Scheme(Format.PLAIN),))
    for wanted in ("aiter", "native"):
        assert choose_gemm(dense, profile("mi350x"), Options(wanted)).kernel.name == "dequant"
    assert choose_gemm(Layer((MXFP4,)), profile("mi350x"), Options("aiter")).kernel.name == "native"
    assert choose_gemm(dense, profile("b200"), read_options("emulation")).kernel.name == "reference"


@pytest.mark.parametrize("other", [Scheme(Format.PLAIN), MXFP4, Scheme(Format.NVFP4)])
def test_projections_of_mixed_schemes_are_a_matter_of_the_checkpoint(other):
    choice = choose_gemm(experts(NVFP4, other), profile("b200"), Options())
    assert causes(choice) == {"native": {"checkpoint"}}


@pytest.mark.parametrize(
    "unusual", [{"activation": "clamped_swiglu"}, {"activation": "relu2"}, {"biased": True}]
)
def test_aiter_leaves_experts_that_it_has_no_kernel_for_to_native(unusual):
    choice = choose_gemm(experts(MXFP4, **unusual), profile("mi350x"), Options())
    assert (choice.kernel.name, causes(choice)) == ("native", {"aiter": {"shape"}})


def test_a_failed_kernel_is_passed_over_unless_it_is_forced():
    failed = {"native for nvfp4 w4a4 experts": "it gave garbage"}
    choice = choose_gemm(experts(NVFP4), profile("b200"), Options(failed=failed))
    assert (choice.kernel.name, causes(choice)) == ("dequant", {"native": {"self-check"}})
    with pytest.raises(KernelError, match="it gave garbage"):
        choose_gemm(experts(NVFP4), profile("b200"), Options("native", failed=failed))
    for other in (experts(MXFP4), Layer((NVFP4,))):
        assert choose_gemm(other, profile("b200"), Options(failed=failed)).kernel.name == "native"


def test_emulation_takes_the_reference_only_where_there_is_rounding_to_do():
    options = Options(emulate_activations=True)
    choice = choose_gemm(experts(NVFP4), profile("h100"), options)
    assert (choice.kernel.name, choice.rounds_activations, causes(choice)["dequant"]) == (
        "reference",
        True,
        {"user"},
    )
    assert (
        choose_gemm(experts(Scheme(Format.INT4)), profile("h100"), options).kernel.name == "dequant"
    )


def test_a_choice_that_can_never_work_fails_without_a_checkpoint():
    check_wanted(profile("b200"), Options("native"))
    with pytest.raises(KernelError, match=r"H100 \(sm_90\) has no FP4 tensor cores"):
        check_wanted(profile("h100"), Options("native"))
    with pytest.raises(KernelError, match="marlin is not one of"):
        read_options("marlin")


@pytest.mark.parametrize(
    ("value", "off"), [("0", True), ("False", True), ("1", False), ("", False)]
)
@pytest.mark.parametrize("name", ["VLLM_ROCM_USE_AITER", "VLLM_ROCM_USE_AITER_MOE"])
def test_vllms_switches_for_aiter_are_honoured(monkeypatch, name, value, off):
    monkeypatch.setenv(name, value)
    options = Options(aiter_off=machines.aiter_switches())
    choice = choose_gemm(experts(MXFP4), profile("mi350x"), options)
    assert (choice.kernel.name, options.allows_aiter) == ("native" if off else "aiter", not off)


@pytest.fixture
def rocm(monkeypatch):
    """ROCm's torch: the device is `cuda`, and its capability looks like an NVIDIA one."""
    card = SimpleNamespace(name="MI350X", major=9, minor=5, total_memory=1 << 38, is_integrated=0)
    card.gcnArchName = "gfx950:sramecc+:xnack-"
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    return torch.device("cuda")


def test_an_amd_card_is_not_taken_for_nvidias(rocm):
    arch = machines.detect_gpu(rocm).arch
    assert (arch.name, arch.vendor, arch.shared_kib) == ("gfx950", gpus.Vendor.AMD, 160)


@pytest.mark.parametrize(
    ("code", "cause", "words"),
    [
        ("raise ModuleNotFoundError(name='aiter')", "missing", "AITER is not installed"),
        ("import aiters_helper", "missing", "No module named 'aiters_helper'"),
        ("raise ImportError('undefined symbol')", "missing", "undefined symbol"),
        ("raise OSError('no hip')", "self-check", "no hip (AITER 9.8; VLLM_ROCM_USE_AITER=0"),
    ],
)
def test_only_an_import_error_means_that_aiter_is_absent(
    rocm, monkeypatch, tmp_path, code, cause, words
):
    (tmp_path / "aiter.py").write_text(code)
    (tmp_path / "amd_aiter-9.8.dist-info").mkdir()
    (tmp_path / "amd_aiter-9.8.dist-info/METADATA").write_text("Name: amd-aiter\nVersion: 9.8\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    choice = choose_gemm(experts(MXFP4), machines.detect(rocm), Options())
    assert causes(choice) == {"aiter": {cause}}
    assert words in str(choice)
    assert machines.detect(rocm, import_aiter=False).aiter_error is None


def fast_paths(choice):
    return {kernel.name for kernel in choice.fast_paths}


@pytest.mark.parametrize(("found", "cause"), [((13, 0), None), (None, "missing")])
def test_the_hopper_gemm_needs_nvrtc(monkeypatch, found, cause):
    monkeypatch.setattr(machines, "detect_gpu", lambda device: machines.profile("h100").gpu)
    monkeypatch.setattr(machines.nvrtc, "version", lambda: found)
    choice = choose_gemm(experts(NVFP4), machines.detect(torch.device("cuda")), Options())
    assert choice.kernel.name == "dequant"
    assert ("sm90_persistent_gemm" in fast_paths(choice)) == (cause is None)
    assert ("no NVRTC to compile it" in str(choice)) == (cause == "missing")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (read_options(disable_kernels="sm90-persistent-gemm, router"), "user"),
        (Options(failed={"sm90_persistent_gemm for nvfp4 w4a4 experts": "garbage"}), "self-check"),
    ],
)
def test_the_hopper_gemm_falls_back_by_one_step(options, cause):
    choice = choose_gemm(experts(NVFP4), profile("h100"), options)
    assert (choice.kernel.name, fast_paths(choice)) == ("dequant", {"sm90_gemv", "moe_gemv"})
    assert [reason.cause for reason in choice.reasons["sm90_persistent_gemm"]] == [cause]
    assert "sm90_persistent_gemm" in choice.disabled
    dense = choose_gemm(Layer((NVFP4,)), profile("h100"), options)
    assert ("sm90_persistent_gemm" in fast_paths(dense)) == (cause == "self-check")


def test_the_hopper_gemm_says_what_it_does_not_take_and_only_on_hopper():
    layer = Layer.linear(
        [random_weight("int4-act-order", 64, 128, dtype=torch.bfloat16)], torch.bfloat16
    )
    reasons = choose_gemm(layer, profile("h100"), Options()).reasons["sm90_persistent_gemm"]
    assert {reason.cause for reason in reasons} == {"checkpoint"}
    assert "sm90" not in str(choose_gemm(layer, profile("b200"), Options()))


def test_attention_falls_from_gluon_to_triton_to_its_twin():
    def chosen(machine, disabled=""):
        choice = choose_operation(ATTENTION, machine, read_options(disable_kernels=disabled))
        return choice.kernel.name, fast_paths(choice)

    h100 = profile("h100")
    prefill, decode = "sm90_prefill_attention", "sm90_decode_attention"
    assert chosen(h100) == ("paged_attention", {prefill, decode})
    assert chosen(h100, prefill) == ("paged_attention", {decode})
    assert chosen(h100, decode) == ("paged_attention", {prefill})
    assert chosen(replace(h100, triton="3.9.0")) == ("paged_attention", {decode})
    assert chosen(replace(h100, nvrtc=None)) == ("paged_attention", {prefill})
    assert chosen(h100, "paged_attention") == ("reference", set())


def test_the_moe_backend_leaves_other_operations_alone():
    for first in OPERATIONS:
        assert choose_operation(first, profile("h100"), Options("reference")).kernel is first


@pytest.mark.parametrize("name", ["marlin", "reference"])
def test_an_unknown_kernel_cannot_be_disabled(name):
    with pytest.raises(KernelError, match=f"'{name}' is not one of aiter, native, .*sampling"):
        read_options(disable_kernels=name)


def test_a_cpu_user_gets_one_reason():
    choice = choose_gemm(experts(Scheme(Format.INT4)), profile("cpu"), Options())
    assert str(choice) == (
        "Experts: int4 w4a16 runs on reference, because the other kernels need a GPU [hardware]"
    )
