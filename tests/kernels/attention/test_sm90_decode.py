"""Hopper's decode attention: its results on that GPU, its dispatch and its machine code."""

import re
from dataclasses import replace

import pytest
import torch

from nibble.kernels.attention import sm90_decode
from nibble.kernels.dispatch import registry
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.reference import attention as twin
from nibble.kernels.runtime import nvrtc
from nibble.kernels.runtime.launch import dry_run, nvidia_arch
from nibble.kernels.runtime.workspace import Workspace
from tests.kernels.attention.test_attention import (
    FN,
    LIMITS,
    Layer,
    ints,
    make_spec,
    make_step,
    make_verify_step,
    run,
)
from tests.kernels.offline import compile_launches
from tests.support import DEVICE, WORKSPACE, distance

BF16 = torch.bfloat16
LAYERS = {
    "qwen": Layer(32, 4, 128, 64, norm=True, dtype=BF16),
    "gpt-oss": Layer(64, 8, 64, 32, sinks=True, window=128, dtype=BF16),
    "one-kv-head": Layer(4, 1, 128, 64, sinks=True, page=64, dtype=BF16),
    "qwen3.6": Layer(16, 2, 256, 32, norm=True, dtype=BF16),
    "gemma": Layer(16, 2, 512, 256, norm=True, value_norm=True, dtype=BF16),
    "gemma-sliding": Layer(16, 8, 256, 128, norm=True, window=1024, value_norm=True, dtype=BF16),
    "no-rope": Layer(40, 1, 128, 0, window=1, page=1, dtype=BF16),
    "cut-groups": Layer(
        9, 3, 64, 16, 5, 3, interleaved=True, norm=True, window=700, page=4, dtype=torch.float16
    ),
}
LAYERS |= {f"{name}-fp8": replace(LAYERS[name], fp8=FN) for name in ("qwen", "cut-groups", "gemma")}

on_hopper = pytest.mark.skipif(
    nvidia_arch(torch.device(DEVICE)) != 90 or not nvrtc.version(), reason="needs Hopper and NVRTC"
)


def step_of(layer, contexts, run_len, padding=1, causal=True):
    if run_len == 1:
        return make_step(layer, [(cached, 1) for cached in contexts], padding, decode_only=True)
    return make_verify_step(layer, contexts, run_len, padding, causal)


def attend(layer, projected, cache, metadata, spec):
    q, k, v = projected.split([layer.heads, layer.kv_heads, layer.kv_heads], 1)
    return sm90_decode.attend(q, k, v, cache, metadata, spec, WORKSPACE)


def assert_matches_twin(layer, contexts, run_len=1, **options):
    spec = make_spec(layer, max(contexts) + run_len)
    projected, cache, metadata = step_of(layer, contexts, run_len, **options)
    expected_cache, count = cache.clone(), len(contexts) * run_len
    expected = run(twin, layer, projected, expected_cache, metadata, spec)
    out = attend(layer, projected, cache, metadata, spec)
    # Now and then a key lies between two FP8 values, and the last bit of its rotation decides.
    limit = 2e-2 if layer.fp8 else LIMITS[layer.dtype]
    assert max(map(distance, out[:count], expected[:count])) < limit
    assert not out[count:].any()
    cache, expected_cache = cache.float(), expected_cache.float()
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    assert distance(cache.nan_to_num(), expected_cache.nan_to_num()) < 3e-3
    assert not WORKSPACE.mailboxes.any()


@on_hopper
@pytest.mark.parametrize("name", LAYERS)
def test_a_decoding_step_matches_the_twin(name):
    assert_matches_twin(LAYERS[name], [0, 15, 16, 17, 300, 2047])
    assert_matches_twin(LAYERS[name], [9000], padding=0)
    assert_matches_twin(LAYERS[name], [3000, *range(0, 230, 10)])


@on_hopper
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "block"])
@pytest.mark.parametrize(
    ("name", "run_len"),
    [
        ("qwen", 4),
        ("gpt-oss", 3),
        ("qwen3.6", 2),
        ("qwen-fp8", 8),
        ("cut-groups", 16),
        ("gemma", 4),
    ],
)
def test_a_verify_step_matches_the_twin(name, run_len, causal):
    assert_matches_twin(LAYERS[name], [1500], run_len, causal=causal)
    assert_matches_twin(LAYERS[name], [1500, *range(20)], run_len, causal=causal)


@on_hopper
@pytest.mark.parametrize(
    ("name", "contexts", "run_len"),
    [
        ("one-kv-head", [30000], 1),
        ("qwen", [20000, *[5] * 30], 1),
        ("qwen", [*[5] * 30, 20000], 1),
        ("qwen", [4500, *range(40)], 4),
    ],
    ids=["most-splits", "long-first", "long-last", "too-many-to-split"],
)
def test_uneven_batches_match_the_twin(name, contexts, run_len):
    assert_matches_twin(LAYERS[name], contexts, run_len)


@on_hopper
def test_a_graph_follows_new_lengths_and_repeats_itself_exactly():
    layer = LAYERS["qwen"]
    spec = make_spec(layer, 5001)
    captured, later = (step_of(layer, lengths, 1) for lengths in ([5000, 9, 70], [3, 900, 5000]))
    attend(layer, *captured, spec)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(layer, *captured, spec)
    inputs = ([*step[:2], *vars(step[2]).values()] for step in (captured, later))
    for old, fresh in zip(*inputs, strict=True):
        if torch.is_tensor(old):
            old.copy_(fresh)
    graph.replay()
    first = out.clone()
    assert distance(first, run(twin, layer, *later, spec)) < LIMITS[BF16]
    for _ in range(500):
        graph.replay()
        assert torch.equal(out, first)


@on_hopper
def test_nan_and_infinity_pass_through_the_merge():
    layer = LAYERS["one-kv-head"]
    projected, cache, metadata = step_of(layer, [3000, 3000], 1)
    cache.view(torch.int16)[metadata.page_table[1, 5]] = -1  # the NaN whose complement is zero
    cache[metadata.page_table[1, 20]] = torch.inf
    out = attend(layer, projected, cache, metadata, make_spec(layer, 3001))
    assert out[0].isnan().all() and out[1:].isfinite().all()
    assert not WORKSPACE.mailboxes.any()


@on_hopper
@pytest.mark.parametrize(
    ("name", "run_len", "bad"),
    [("qwen", 4, torch.inf), ("qwen-fp8", 8, torch.nan), ("cut-groups", 16, -torch.inf)],
)
def test_a_drafts_value_that_is_not_finite_spares_the_tokens_before_it(name, run_len, bad):
    layer = LAYERS[name]
    spec = make_spec(layer, 1500 + run_len)
    projected, cache, metadata = step_of(layer, [1500], run_len)
    clean = attend(layer, projected, cache.clone(), metadata, spec)
    projected[2, -1, 5] = bad
    out = attend(layer, projected, cache, metadata, spec)
    assert torch.equal(out[:2], clean[:2]) and out[2:run_len].isnan().any(1).all()


@pytest.mark.parametrize(
    ("layer", "num_runs", "run_len", "served"),
    [
        (LAYERS["qwen"], 31, 1, True),
        (LAYERS["qwen"], 32, 1, False),
        (LAYERS["gpt-oss"], 16, 1, False),
        (LAYERS["gpt-oss"], 40, 4, True),
        (LAYERS["qwen"], 1, 17, False),
        (replace(LAYERS["qwen"], dim=192), 1, 1, False),
        (replace(LAYERS["qwen"], dtype=torch.float32), 1, 1, False),
    ],
)
def test_hopper_launches_it_for_small_batches_and_verify_steps(
    layer, num_runs, run_len, served, monkeypatch
):
    monkeypatch.setattr(sm90_decode, "nvidia_arch", lambda device: 90)
    monkeypatch.setattr(sm90_decode, "num_sms", lambda device: 132)
    projected, cache, metadata = step_of(layer, [1] * num_runs, run_len)
    arguments = *projected.split([layer.heads, *[layer.kv_heads] * 2], 1), cache, metadata
    for enabled in [registry.ATTENTION], [registry.ATTENTION, registry.SM90_DECODE_ATTENTION]:
        kernels = []
        with dry_run(lambda kernel, *_, seen=kernels: seen.append(kernel)):
            ops = Operations(torch.device(DEVICE), layer.dtype, enabled)
            ops.attend(*arguments, make_spec(layer, 20))
        is_cuda = [isinstance(kernel, nvrtc.CudaKernel) for kernel in kernels]
        assert is_cuda == [True] if served and len(enabled) == 2 else not any(is_cuda)
    fewer = replace(metadata, seq_lens=ints([2]))
    assert not sm90_decode.serves(arguments[0], cache, fewer, make_spec(layer, 20))


def launches(cases):
    for name, run_len, num_runs in cases:
        layer = LAYERS[name]
        projected, cache, metadata = step_of(layer, [1] * num_runs, run_len)
        q, k, v = projected.split([layer.heads, layer.kv_heads, layer.kv_heads], 1)
        sm90_decode.attend(q, k, v, cache, metadata, make_spec(layer, 20), Workspace(q.device))


@pytest.mark.slow
@pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")
def test_every_variant_fits_and_requests_its_keys_before_the_pdl_wait():
    cases = [("qwen", 1), ("gpt-oss", 1), ("qwen", 4), ("qwen3.6", 2), ("cut-groups-fp8", 16)]
    kernels = compile_launches(launches, "sm_90", [(*case, n) for case in cases for n in (1, 40)])
    assert [kernel.num_warps for kernel in kernels] == [8, 4] * len(cases)
    for kernel in kernels:
        before, _, after = kernel.sass.partition("ACQBULK")
        assert kernel.fits and kernel.spilled_bytes <= 16
        assert "LDGSTS" in before and "HMMA" in after and not re.search(r"\bSTG", before)


@pytest.mark.slow
@pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")
def test_heads_of_512_channels_fit_without_spills():
    kernels = compile_launches(launches, "sm_90", [("gemma", 1, 1), ("gemma-fp8", 4, 1)])
    assert [(kernel.fits, kernel.spilled_bytes) for kernel in kernels] == [(True, 0)] * 2
