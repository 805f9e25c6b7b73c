"""Experts in the host's memory: the fetch against its twin, and layers against whole ones."""

import random
import weakref

import pytest
import torch

from nibble.kernels.dispatch import offload, registry
from nibble.kernels.dispatch.offload import ExpertOffloader
from nibble.kernels.dispatch.offload_budget import OffloadBudget, StackSize
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.problem import weights_of
from nibble.kernels.gemm import aiter
from nibble.kernels.gemm.dequant import layers as dequant
from nibble.kernels.gemm.fp8 import layers as fp8
from nibble.kernels.gemm.native import layers as native
from nibble.kernels.moe import fetch
from nibble.kernels.moe.expert_rows import ExpertRows
from nibble.kernels.reference import fetch as twin
from nibble.kernels.specs import FeedForward
from tests.kernels.gemm import aiter_stand_in, fp8_cases, test_aiter, test_native
from tests.kernels.offline import TARGETS, compile_launches
from tests.kernels.weights import random_weight
from tests.support import DEVICE, HALF_DTYPES, ON_GPU, WORKSPACE

DTYPE = HALF_DTYPES[0]
LOCAL, NUM_EXPERTS = [0, 2, 3, 5, 6, 7], 8
PARTS = (fetch.BLOCK_WORDS + 4, 8)


def stack_of(words, num_on_host):
    blocks = [block.clone() for block in words[:num_on_host].split(2)]
    blocks = [block.pin_memory() if ON_GPU else block for block in blocks]
    resident, landing = words[num_on_host:].to(DEVICE, copy=True), words.to(DEVICE).flatten() * 0
    return ExpertRows.of(resident, blocks, landing, PARTS, LOCAL, NUM_EXPERTS)


@pytest.mark.parametrize("num_on_host", [3, pytest.param(6, marks=pytest.mark.slow)])
def test_the_fetch_stages_what_is_used_and_trades_as_its_twin_does(num_on_host):
    words = torch.randint(-(2**31), 2**31 - 1, (len(LOCAL), sum(PARTS)), dtype=torch.int32)
    ours, theirs = stack_of(words, num_on_host), stack_of(words, num_on_host)
    rng = random.Random(0)
    for _ in range(7):
        chosen = [0, 2, rng.choice([-1, 1, 3, 7]), -1]
        ids = torch.tensor(chosen, dtype=torch.int32, device=DEVICE).view(2, 2)
        staged = torch.zeros(2, words.numel(), dtype=torch.int32, device=DEVICE)
        fetch.fetch_experts(ids, ours, staged[0])
        twin.fetch_experts(ids, theirs, staged[1])
        used = torch.tensor([[expert in chosen] for expert in LOCAL])
        assert torch.equal(torch.cat(ours.parts(staged[0]), dim=1).cpu(), words * used)
        assert torch.equal(*staged) and torch.equal(ours.row_of, theirs.row_of)
    assert torch.equal(torch.stack([ours.rows[row].cpu() for row in ours.row_of.tolist()]), words)
    assert (ours.row_of[:2] < ours.num_resident).all() == (num_on_host < len(LOCAL))


def on_dequant(kind):
    def spec():
        weights = (random_weight(kind, len(LOCAL), 32, 32, dtype=DTYPE) for _ in range(3))
        biases = torch.randn(3, len(LOCAL), 32, device=DEVICE)
        return FeedForward(*weights, up_bias=biases[0], down_bias=biases[1])

    return dequant, spec


KERNELS = {
    "mxfp4": on_dequant("mxfp4"),
    "int4-act-order": on_dequant("int4-act-order"),
    "plain": on_dequant("plain"),
    "fp8": (fp8, lambda: fp8_cases.feed_forward("channel-static", len(LOCAL), hidden=32, width=32)),
    "native": (native, lambda: test_native.feed_forward("nvfp4", len(LOCAL), hidden=32, width=32)),
    "aiter": (aiter, lambda: test_aiter.feed_forward(len(LOCAL), 256, 256)),
}


def build(kind, count, share):
    """Return layers of which about `share` is on the host, their whole twins, and the offloader."""
    module, make_spec = KERNELS[kind]
    specs = [make_spec() for _ in range(count)]
    whole, built = (
        [module.Experts(spec, LOCAL, NUM_EXPERTS, DTYPE, WORKSPACE) for spec in specs] for _ in "ab"
    )
    size = offload.stack_size(whole[0], weights_of(specs[0]))
    nbytes = int(size.num_experts * size.row_bytes * (share * (count - 1) - 1))
    offloader = ExpertOffloader(Operations(DEVICE, DTYPE, [registry.FETCH_EXPERTS]), nbytes)
    offloader.start(count)
    layers = []
    for layer in built:
        layers.append(offloader.wrap(layer, size, LOCAL, NUM_EXPERTS))
        originals = [weakref.ref(tensor) for tensor in offload.movable_tensors(layer)]
        offloader.end_layer()
        assert kind == "plain" or not any(reference() is not None for reference in originals)
    offloader.finish()
    return layers, whole, offloader


@pytest.mark.slow
@pytest.mark.parametrize("kind", KERNELS)
def test_results_equal_those_of_whole_layers_whether_fetched_or_streamed(kind, monkeypatch):
    aiter_stand_in.install(monkeypatch)
    monkeypatch.setattr(offload, "STREAM_FROM_ROUTES", 1)
    monkeypatch.setattr(fp8, "experts_w8a16_tokens", lambda *_: 2)
    layers, whole, _ = build(kind, 2, share=0.5)
    assert [layer.rows.num_resident for layer in layers] == [3, 3]
    hidden = {"aiter": 256}.get(kind, 32)
    for num_tokens in (1, 3):
        x = torch.randn(num_tokens, hidden, device=DEVICE).to(DTYPE)
        for layer, expected in zip(layers, whole, strict=True):
            routes = fp8_cases.random_routes(num_tokens, NUM_EXPERTS, 3)
            assert torch.equal(layer(x, *routes), expected(x, *routes))
        assert layers[1].rows.scores.max() < 1  # The streamed batch is not counted.
    assert torch.equal(layers[1].rows.landing.cpu(), torch.cat(layers[1].on_host))


def test_only_layers_of_one_layout_share_a_staging_buffer_whatever_their_number_of_experts():
    offloader, layers = (
        ExpertOffloader(Operations(DEVICE, DTYPE, [registry.FETCH_EXPERTS]), 10**9),
        [],
    )
    offloader.start(3)
    # NVFP4 and these integers take as many bytes, and one's scales may be NaN as the other's.
    for kind, count in [("nvfp4", 2), ("int4-group-32", 3), ("nvfp4", 3)]:
        spec = FeedForward(*(random_weight(kind, count, 32, 32, dtype=DTYPE) for _ in range(3)))
        layer = dequant.Experts(spec, range(count), count, DTYPE, WORKSPACE)
        codes = layer.down.weight.codes
        size = offload.stack_size(layer, weights_of(spec))
        layers.append((offloader.wrap(layer, size, range(count), count), codes))
        offloader.end_layer()
    offloader.finish()
    first, other, last = (layer.down.weight.codes.data_ptr() for layer, _ in layers)
    assert first == last != other and offloader.saved_bytes == offloader.budget.saved_bytes
    for layer, codes in layers:
        offloader.fetch(layer, layer.rows, torch.tensor([[1]], dtype=torch.int32, device=DEVICE))
        assert torch.equal(layer.down.weight.codes[1], codes[1])


def test_the_budget_frees_what_is_asked_and_spreads_it_evenly():
    layer = [StackSize(128, 1000)]
    budget = OffloadBudget(2_000_000, 36)
    counts = [budget.take_layer(layer)[0] for _ in range(36)]
    assert 2_000_000 <= budget.saved_bytes < 2_003_000 and max(counts) - min(counts) <= 1
    assert not budget.is_cut


def test_the_budget_stops_at_the_hosts_limit_and_at_the_last_expert():
    layer = [StackSize(100, 1000), StackSize(3, 4000), StackSize(0, 0)]
    limited, whole = OffloadBudget(10**9, 10, host_limit=500_000), OffloadBudget(10**9, 10)
    for budget in (limited, whole):
        counts = [budget.take_layer(layer) for _ in range(10)]
    assert 490_000 < limited.host_bytes <= 500_000 and limited.is_cut
    assert counts == [[100, 3, 0]] * 10 and not whole.is_cut


def fetch_launches():
    """gpt-oss-120b's rows."""
    parts = 5760 * 360, 5760 * 45 // 2, 2880 * 360, 2880 * 45 // 2
    rows = torch.empty(128, sum(parts), dtype=torch.int32, device="meta")
    stack = ExpertRows.of(rows[:40], [rows[40:]], rows.flatten(), parts, range(128), 128)
    for landed in (False, True):
        fetch.fetch_experts(rows.new_empty(300, 4), stack, rows.flatten(), landed)


@pytest.mark.slow
@pytest.mark.parametrize("target", [t for t in TARGETS if t in ("sm_90", "gfx942")])
def test_the_fetch_compiles_to_copies_of_16_bytes(target):
    kernels = compile_launches(fetch_launches, target)
    assert [kernel for kernel in kernels if kernel.spilled_bytes or not kernel.fits] == []
    copy = next(kernel for kernel in kernels if kernel.name == "_copy_experts")
    if "ptx" in copy.asm:
        assert "st.global.v4.b32" in copy.asm["ptx"] and "st.global.b32" not in copy.asm["ptx"]
        assert "ld.global.v4.b32" in copy.asm["ptx"] and "ld.global.b32" not in copy.asm["ptx"]
    else:
        assert "load_dwordx4" in copy.sass
