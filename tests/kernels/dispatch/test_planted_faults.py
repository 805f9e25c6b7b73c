"""A fault planted in each kernel is caught, is blamed on it, and costs only that kernel."""

import dataclasses

import pytest
import torch

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Ranks
from nibble.engine.worker.startup.load_model import load_model
from nibble.kernels.attention import paged, sm90_decode
from nibble.kernels.attention.sparse import entries, launcher, top_k
from nibble.kernels.dispatch import operations
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.machine import profile
from nibble.kernels.dispatch.probes import elementwise, recurrent
from nibble.kernels.dispatch.probes.attention import AttentionProbe, MlaProbe
from nibble.kernels.dispatch.probes.case import StepLimits
from nibble.kernels.dispatch.probes.fetch import FetchProbe
from nibble.kernels.dispatch.probes.fused_norm import NormRouterProbe
from nibble.kernels.dispatch.probes.lm_head import LMHeadProbe
from nibble.kernels.dispatch.probes.router import RouterProbe
from nibble.kernels.dispatch.probes.sampling import SamplingProbe
from nibble.kernels.dispatch.registry import KERNELS, LM_HEAD, OPERATIONS
from nibble.kernels.dispatch.self_check import KernelFailure
from nibble.kernels.elementwise import host_table, hyper_connections
from nibble.kernels.gemm.dequant import layers
from nibble.kernels.reference import attention as attention_twin
from nibble.kernels.reference import matmul
from nibble.kernels.reference import mla as reference_mla
from nibble.kernels.specs import (
    MLA,
    Attention,
    CacheSpec,
    Convolution,
    DeltaRule,
    FeedForward,
    GatedNorm,
    Mamba,
    Router,
    StateSpec,
)
from tests.kernels.attention import sparse_cases
from tests.kernels.weights import random_weight
from tests.support import DEVICE, HALF_DTYPES, ON_GPU

DTYPE = HALF_DTYPES[0]
LIMITS = StepLimits(1024, max_context=4096) if ON_GPU else StepLimits(10, max_context=20)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def wrong_output(function):
    return lambda *args, **kwargs: function(*args, **kwargs).roll(1, -1)


def wrong_experts(function):
    def route(*args):
        ids, weights = function(*args)
        return ids + 1, weights

    return route


def nothing_kept(position):
    """The output is right, and the cache or state among the arguments is not written."""

    def plant(function):
        return lambda *args, **kwargs: function(
            *args[:position], args[position].clone(), *args[position + 1 :], **kwargs
        )

    return plant


def no_window(function):
    def attend(q, k, v, cache, metadata, spec, *rest, **kwargs):
        spec = dataclasses.replace(spec, window=None)
        return function(q, k, v, cache, metadata, spec, *rest, **kwargs)

    return attend


def one_pick_fewer(function):
    def pick(*args):
        picks = function(*args)
        return dataclasses.replace(picks, counts=picks.counts - 1)

    return pick


def wrong_streams(function):
    def hyper_connect(*args):
        x, streams, mix = function(*args)
        return x, streams.roll(1, -1), mix

    return hyper_connect


def raises(function):
    return lambda *args, **kwargs: 1 / 0


STATE = StateSpec(32, 4, 2, 16, 16)
SPARSE = sparse_cases.probes(DEVICE, DTYPE, real=False, positions=LIMITS.max_context + 200)
PROBES = {
    "paged_attention": AttentionProbe(
        Attention(0.125, 2, window=8), 2, CacheSpec(1, 128, window=8)
    ),
    "causal_conv1d": recurrent.ConvolutionProbe(Convolution(ones(4, 32, dtype=DTYPE)), STATE),
    "mamba": recurrent.MambaProbe(Mamba(ones(2), ones(2), ones(2), 2), STATE),
    "delta_rule": recurrent.DeltaRuleProbe(DeltaRule(ones(2), ones(2), 2), STATE),
    "gated_norm": recurrent.GatedNormProbe(GatedNorm(ones(32), 1e-5, 32, 1, gate_first=True)),
    "router": RouterProbe(Router(ones(4, 32, dtype=DTYPE), 2)),
    "fetch_experts": FetchProbe(),
    "rms_norm": elementwise.RmsNormProbe(ones(32)),
    "gates": elementwise.OutputGateProbe(32),
    "sampling": SamplingProbe(300),
    "cache_entries": SPARSE["keys"],
    "indexer": SPARSE["top groups"],
    "sparse_attention": SPARSE["window alone"],
    "residual_streams": SPARSE["hyper-connection"],
    "host_table": SPARSE["host table"],
}
FAULTS = [
    ("paged_attention", operations.paged, "attend", wrong_output),
    ("paged_attention", operations.paged, "attend", nothing_kept(3)),
    ("paged_attention", operations.paged, "attend", no_window),
    ("paged_attention", operations.paged, "attend", raises),
    ("causal_conv1d", operations.conv, "convolve", nothing_kept(1)),
    ("mamba", operations.mamba, "scan", wrong_output),
    ("mamba", operations.mamba, "scan", nothing_kept(4)),
    ("delta_rule", operations.delta, "delta_rule", nothing_kept(5)),
    ("gated_norm", operations.gated_norm, "gated_norm", wrong_output),
    ("router", operations.routing, "route", wrong_experts),
    ("fetch_experts", operations.fetch, "fetch_experts", nothing_kept(2)),
    ("rms_norm", operations.norm, "rms_norm", wrong_output),
    ("gates", operations.gates, "output_gate", wrong_output),
    ("sampling", operations.sample, "sample", wrong_output),
    ("sampling", operations.sample, "sample", nothing_kept(5)),
    ("cache_entries", entries, "write_entries", wrong_output),
    ("indexer", top_k, "pick", one_pick_fewer),
    ("sparse_attention", launcher, "attend_compressed", wrong_output),
    ("residual_streams", hyper_connections, "hyper_connect", wrong_streams),
    ("host_table", host_table, "gather_rows", wrong_output),
]


def backend_with(*names, **options):
    backend = Backend(DEVICE, DTYPE, triton=True, checking=True, **options)
    for name in names:
        backend.declare(PROBES[name])
    return backend


def failures_of(backend, limits=LIMITS):
    with pytest.raises(KernelFailure) as raised:
        backend.self_check.verify(limits)
    return raised.value.failures


def test_each_operation_passes_with_room_to_spare_and_has_a_fault_planted_below():
    errors = backend_with(*PROBES).self_check.verify(LIMITS)
    assert set(errors) >= set(OPERATIONS) - {LM_HEAD} == {KERNELS[fault[0]] for fault in FAULTS}
    assert {k.name: error for k, error in errors.items() if not error < k.tolerance / 3} == {}


@pytest.fixture
def empty_is_nan():
    """An output that a fault leaves unwritten could otherwise hold an earlier, right result."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.slow
def test_a_fault_in_a_recurrent_verify_step_alone_is_found(monkeypatch, empty_is_nan):
    names, limits = (
        ("causal_conv1d", "mamba", "delta_rule"),
        dataclasses.replace(LIMITS, run_lens=(4,)),
    )
    errors = backend_with(*names).self_check.verify(limits)
    assert all(error < kernel.tolerance / 3 for kernel, error in errors.items())
    for module in (operations.conv, operations.mamba, operations.delta):
        monkeypatch.setattr(module, "stepped_len", lambda metadata: min(metadata.run_len, 2))
    assert set(failures_of(backend_with(*names), limits)) == set(names)


@pytest.mark.parametrize(("kernel", "module", "function", "plant"), FAULTS)
def test_a_faulty_operation_falls_back_to_its_twin(monkeypatch, kernel, module, function, plant):
    monkeypatch.setattr(module, function, plant(getattr(module, function)))
    failures = failures_of(backend_with(kernel))
    assert list(failures) == [kernel] and f"--disable-kernels {kernel} avoids" in failures[kernel]

    again = backend_with(kernel, failed=failures)
    assert set(OPERATIONS) - again.enabled == {KERNELS[kernel]}
    assert "runs on reference" in again.choices()[-1] and "[self-check]" in again.choices()[-1]
    spec, twin = PROBES[kernel], operations.Operations(DEVICE, DTYPE)
    call = spec.prepare(again, spec.steps(LIMITS)[-1], LIMITS.page_size)
    torch.testing.assert_close(call.results(again), call.results(twin))


def test_a_fault_in_the_gluon_prefill_falls_back_to_the_triton_kernel(monkeypatch):
    right = paged.attend

    def attend(q, k, v, cache, metadata, *rest, sm90_prefill):
        out = right(q, k, v, cache, metadata, *rest, sm90_prefill=sm90_prefill)
        return out * 1.1 if sm90_prefill and not metadata.decode_only else out

    monkeypatch.setattr(paged, "attend", attend)
    failures = failures_of(backend_with("paged_attention", machine=profile("h100")))
    assert list(failures) == ["sm90_prefill_attention"]
    again = backend_with("paged_attention", machine=profile("h100"), failed=failures)
    checked = again.self_check.verify(LIMITS).keys() - {KERNELS["sm90_decode_attention"]}
    assert checked == {KERNELS["paged_attention"]}
    assert again.capturable == ON_GPU


@pytest.mark.parametrize("plant", [wrong_output, nothing_kept(2)])
def test_a_fault_in_latent_attention_is_found(plant, monkeypatch):
    # The twin stands in for the kernels, which are slow to interpret.
    faulty = plant(lambda *args, **_: reference_mla.attend_latent(*args[:5]))
    monkeypatch.setattr(operations.mla, "attend_latent", faulty)
    backend = backend_with()
    spec = MLA(0.2, ones(2, 32, 32, dtype=DTYPE), 16, ones(32, dtype=DTYPE))
    backend.declare(MlaProbe(spec, CacheSpec(1, 40, latent=True)))
    (name, failure), *others = failures_of(backend).items()
    assert (name, others) == ("paged_attention", [])
    assert "latent attention of 2 heads" in failure and "Error" not in failure


@pytest.mark.parametrize("faulty_run_len", [1, 3])
def test_a_fault_in_hoppers_decode_attention_falls_back_to_the_triton_kernel(
    monkeypatch, faulty_run_len
):
    def attend(q, k, v, cache, metadata, spec, workspace):
        out = attention_twin.attend(q, k, v, cache, metadata, spec)
        return out * 1.1 if metadata.run_len == faulty_run_len else out

    monkeypatch.setattr(sm90_decode, "attend", attend)
    monkeypatch.setattr(sm90_decode, "nvidia_arch", lambda device: 90)
    monkeypatch.setattr(sm90_decode, "takes_layer", lambda *_: True)
    monkeypatch.setattr(paged, "attend", lambda *args, **_: attention_twin.attend(*args[:6]))
    limits = dataclasses.replace(LIMITS, run_lens=(3,))
    failures = failures_of(backend_with("paged_attention", machine=profile("h100")), limits)
    assert list(failures) == ["sm90_decode_attention"]
    assert ("a verify batch" in failures["sm90_decode_attention"]) == (faulty_run_len > 1)
    again = backend_with("paged_attention", machine=profile("h100"), failed=failures)
    assert KERNELS["sm90_decode_attention"] not in again.self_check.verify(limits)


@pytest.mark.parametrize("wrong", ["normed", "residual", "routing"])
def test_a_fault_in_a_fused_norm_falls_back_to_the_separate_kernels(monkeypatch, wrong):
    def build(**options):
        backend = backend_with("rms_norm", "router", **options)
        backend.declare(NormRouterProbe(ones(32), PROBES["router"].router))
        return backend

    def norm_and_route(pending, router, num_real_tokens):
        normed, ids, weights = right(pending, router, num_real_tokens)
        {"normed": normed, "residual": pending.stream, "routing": weights}[wrong].mul_(1.1)
        return normed, ids, weights

    assert build().self_check.verify(LIMITS)[KERNELS["fused_norm"]] < 0.01
    right = operations.norm_router.norm_and_route
    monkeypatch.setattr(operations.norm_router, "norm_and_route", norm_and_route)
    failures = failures_of(build())
    assert list(failures) == ["fused_norm"]
    assert {k.name for k in build(failed=failures).self_check.verify(LIMITS)} == {
        "rms_norm",
        "router",
    }


def bounds_too_tight(quantize):
    return lambda weight: (copy := quantize(weight))._replace(radius=0 * copy.radius)


@pytest.mark.parametrize(
    ("module", "function", "plant", "blamed", "left"),
    [
        ("gemv", "multiply", wrong_output, "lm_head_gemv", set()),
        ("gemv", "multiply_listed", nothing_kept(3), "screened_lm_head", {LM_HEAD}),
        ("bounds", "quantize", bounds_too_tight, "screened_lm_head", {LM_HEAD}),
    ],
)
def test_a_faulty_lm_head_falls_back_one_step(monkeypatch, module, function, plant, blamed, left):
    def build(**options):
        backend = backend_with(**options)
        backend.declare(LMHeadProbe(100, 32))
        return backend

    module = getattr(operations, module)
    monkeypatch.setattr(module, function, plant(getattr(module, function)))
    failures = failures_of(build())
    assert list(failures) == [blamed]
    again = build(failed=failures)
    assert set(again.self_check.verify(LIMITS)) == left
    assert f"runs on {'lm_head_gemv' if left else 'a linear layer'}. Not" in again.choices()[-1]


def test_all_faults_are_found_in_one_start(monkeypatch):
    monkeypatch.setattr(operations.norm, "rms_norm", raises(None))
    monkeypatch.setattr(operations.gates, "output_gate", lambda x, *_: x)
    assert set(failures_of(backend_with("rms_norm", "router", "gates"))) == {"rms_norm", "gates"}


def test_a_fault_that_ruins_the_device_is_not_blamed_on_later_kernels(monkeypatch):
    backend = backend_with("rms_norm", "gates")
    monkeypatch.setattr(operations.norm, "rms_norm", raises(None))
    monkeypatch.setattr(operations.gates, "output_gate", raises(None))
    monkeypatch.setattr(backend.self_check, "_device_works", lambda: False)
    assert list(failures_of(backend)) == ["rms_norm"]


@pytest.mark.parametrize(
    ("launched", "blamed", "fallback"),
    [
        ("moe_gemv", "moe_gemv", "dequant"),
        ("grouped_gemm", "dequant", "reference"),
        pytest.param(
            "sm90_persistent_gemm", "sm90_persistent_gemm", "dequant", marks=pytest.mark.gpu
        ),
    ],
)
def test_a_faulty_gemm_falls_back_one_step_for_the_layers_that_it_concerns(
    monkeypatch, launched, blamed, fallback
):
    hopper = launched == "sm90_persistent_gemm"
    if hopper and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    count, hidden, tokens = (64, 1024, 64) if hopper else (2, 64, 4)
    spec = FeedForward(*(random_weight("nvfp4", count, hidden, hidden) for _ in range(3)))
    weight, right = random_weight("nvfp4", 16, 64), layers.Experts.__call__
    if not ON_GPU:  # The interpreter would take most of a minute over the real kernels.
        twin = matmul.Experts(spec, range(count), DTYPE)
        right = lambda _, *inputs: twin(*inputs)  # noqa: E731
        linear = matmul.Linear([weight], [None], DTYPE)
        monkeypatch.setattr(layers.Linear, "__call__", lambda _, x: linear(x))

    def experts(self, x, ids, weights):
        return right(self, x, ids, weights) * (launched not in self.kernels_for(*ids.shape))

    def build(**options):
        backend = backend_with(disable_kernels="sm90_gemv", **options)  # It precedes moe_gemv.
        backend.experts(spec, range(count), count, 2)
        backend.linear([weight])
        return backend

    monkeypatch.setattr(layers.Experts, "__call__", experts)
    failures = failures_of(build(), StepLimits(tokens))
    assert list(failures) == [f"{blamed} for nvfp4 w4a16 experts"]
    again = build(failed=failures)
    again.self_check.verify(StepLimits(tokens))
    for_experts, for_linear = again.choices()
    assert f"runs on {fallback}." in for_experts and f"Not {blamed}: on experts" in for_experts
    assert "runs on dequant." in for_linear and "[self-check]" not in for_linear


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen2_moe", "paged_attention router gates"),
        ("deepseek_v3", "paged_attention router"),
        ("nemotron_h", "paged_attention router causal_conv1d mamba gated_norm"),
        ("qwen3_next", "paged_attention router gates causal_conv1d delta_rule gated_norm"),
    ],
)
def test_a_model_declares_every_operation_that_it_calls(tmp_path, family, expected):
    config = EngineConfig(str(tiny_checkpoint(tmp_path, family)), dtype="float16")
    model = load_model(config, Ranks(), DEVICE, triton=True, checking=True)
    probes = model.backend.self_check.probes.values()
    declared = {bound.probe.kernel.name for bound in probes if hasattr(bound, "probe")}
    assert declared == {*expected.split(), "rms_norm", "fused_norm", "sampling"}
