"""The rules for each card, and --kernel-target, with which a Hopper GPU follows another card's."""

import math
from dataclasses import replace

import pytest
import torch

from nibble.configs import gpus
from nibble.kernels.dispatch.machine import profile
from nibble.kernels.dispatch.machine import standing_in as machine_standing_in
from nibble.kernels.dispatch.problem import Layer, Options
from nibble.kernels.dispatch.selection import KernelError, check_kernel_target, choose_gemm
from nibble.kernels.gemm.dequant import layers, layout
from nibble.kernels.gemm.dequant.tiles import GemvTile, GroupedTile
from nibble.kernels.gemm.native import layers as native
from nibble.kernels.reference import matmul as twins
from nibble.kernels.runtime.launch import dry_run
from nibble.kernels.runtime.target import Target
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format, Scheme
from tests.kernels.attention import test_attention_compiles, test_mla_compiles
from tests.kernels.model_layers import MODELS, Experts
from tests.kernels.offline import compile_launches, pretending, standing_in
from tests.kernels.weights import random_weight
from tests.support import DEVICE, HALF_DTYPES, WORKSPACE, distance

FILLED = ("grouped_gemm", "moe_gemv", "attend_decode", "attend_prefill", "mla_attend")
QWEN_EXPERTS = MODELS["Qwen3-30B-A3B"][0]


def record(launch):
    """Each launch's kernel name, grid, constants and options."""
    launches = []

    def note(kernel, grid, args, options):
        constants = [arg for arg in args if not isinstance(arg, torch.Tensor | tuple)]
        launches.append((kernel.fn.__name__, grid, constants, options))

    with dry_run(note):
        launch()
    return launches


def main_kernels():
    for experts, dense in MODELS.values():
        for launch, sizes in (experts.build(), (1, 4, 32, 8192)), (dense.build(), (1, 4, 32)):
            for tokens in sizes:
                launch(tokens)
    for tokens, sequences in (1, 1), (2048, 2):
        for layer in "qwen", "gpt-oss", "nemotron fp8":
            test_attention_compiles.attend(layer, tokens, sequences, decode_only=tokens == 1)
        test_mla_compiles.attend(tokens, sequences)


@pytest.mark.slow
@pytest.mark.parametrize(
    "card", ["a100", "b200", "thor", "rtx-pro-6000", "spark", "mi300x", "mi350x"]
)
def test_the_main_kernels_have_programs_for_most_of_each_cards_processors(card):
    with pretending(Target.of(card)):
        launches = [launch for launch in record(main_kernels) if launch[0].startswith(FILLED)]
    assert len(launches) > 50
    least = 0.4 * gpus.card(card).num_sms
    assert [launch for launch in launches if math.prod(launch[1]) < least] == []


@pytest.mark.parametrize("card", ["b200", "mi300x"])
def test_a_stand_in_launches_what_the_card_would_and_keeps_hoppers_wait(card):
    def launches():
        launch = QWEN_EXPERTS.build()
        return record(lambda: [launch(tokens) for tokens in (1, 32, 8192)])

    h100 = Target.of("h100")
    with pretending(replace(h100, arch=gpus.card(card).arch)):
        theirs = launches()
    with pretending(h100), standing_in(card):
        ours = launches()
    waits = [[o.pop("WGMMA") for *_, o in each if "WGMMA" in o] for each in (ours, theirs)]
    assert ours == theirs and waits == [[True] * 6, [False] * 6]
    assert {options["PDL"] for *_, options in ours} == {card == "b200"}


def test_where_bandwidth_is_scarce_tokens_that_may_share_an_expert_read_it_once():
    def kernels(card):
        with pretending(Target.of(card)):
            return {name for name, *_ in record(lambda: QWEN_EXPERTS.build()(8))}

    assert kernels("b200") == {"moe_gemv"} and "moe_gemv" not in kernels("thor")
    spec = FeedForward(*[random_weight("mxfp4", 128, 64, 64, device="meta")] * 3)
    for card, kernel in ("b200", "native_small_m"), ("thor", "native"):
        with pretending(Target.of(card)):
            layer = native.Experts(spec, range(128), 128, torch.bfloat16, WORKSPACE)
            assert layer.kernels_for(8, 8) == {kernel}


def test_a_stand_in_gets_no_kernel_of_hoppers_nor_one_that_it_cannot_run():
    layer = Layer((Scheme(Format.NVFP4, 4),), True, 1024, 1024, "silu")
    choice = choose_gemm(layer, machine_standing_in(profile("h100"), "b200"), Options())
    assert [kernel.name for kernel in (choice.kernel, *choice.fast_paths)] == [
        "dequant",
        "moe_gemv",
    ]
    assert "H100 as B200 (sm_100) has no FP4 tensor cores" in str(choice)


@pytest.mark.parametrize(
    ("card", "present", "words"),
    [
        ("b20", "h100", "not one of a100"),
        ("h200", "h100", "not one of"),
        ("thor", "b200", "Hopper"),
    ],
)
def test_a_target_that_cannot_be_stood_in_for_is_refused(card, present, words):
    with pytest.raises(KernelError, match=words):
        check_kernel_target(card, profile(present))


@pytest.mark.parametrize("tile", [GemvTile(num_stages=2), GroupedTile(16, 64, 64, extra_m=16)])
def test_mxfp4_that_the_hardware_converts_is_read_in_its_own_order(tile, monkeypatch):
    monkeypatch.setattr(layout, "column_run", lambda *weight: 0)
    dtype, weight = HALF_DTYPES[0], random_weight("mxfp4", 40, 352)
    gemm = layers.Gemm([weight], [None], dtype, WORKSPACE)
    gemm.forced_tile = tile
    x = torch.randn(2 if isinstance(tile, GemvTile) else 20, 352, device=DEVICE).to(dtype)
    assert distance(gemm(x), twins.Linear([weight], [None], torch.float32)(x.float())) < 0.008
    assert layout.unpack_codes(gemm.weight)[0, :40].equal(weight.codes)


def tall_tiles(card):
    with standing_in(card):
        Experts("mxfp4", 8, 2, 1024, 1024).build()(8192)


@pytest.mark.slow
@pytest.mark.parametrize("card", ["b200", "mi300x"])
def test_a_stand_ins_machine_code_waits_for_wgmma_and_amds_has_no_inline_ptx_but_that(card):
    for kernel in compile_launches(tall_tiles, "sm_90", card):
        statements = [line for line in kernel.asm["ttir"].splitlines() if "inline_asm" in line]
        waits = [line for line in statements if "wgmma.wait_group" in line]
        assert bool(waits) == (kernel.name == "grouped_gemm") and kernel.fits
        assert (statements == waits) == (card == "mi300x")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("card", "kind"), [("b200", "nvfp4"), ("mi300x", "nvfp4"), ("mi350x", "mxfp4")]
)
def test_a_stand_ins_tall_tiles_are_right(card, kind):
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    spec = FeedForward(*(random_weight(kind, 4, 1024, 1024) for _ in range(3)))
    x, picks = torch.randn(1024, 1024, device=DEVICE), torch.rand(1024, 4, device=DEVICE).topk(2)
    routes = picks.indices.int(), picks.values
    with standing_in(card):
        got = layers.Experts(spec, range(4), 4, torch.bfloat16, WORKSPACE)(x.bfloat16(), *routes)
    assert distance(got, twins.Experts(spec, range(4), torch.float32)(x, *routes)) < 0.012
