"""What the compiler makes of attention, norm and routing, at real sizes, for absent GPUs."""

import re

import pytest
import torch

from nibble.kernels.attention import paged, tiles
from nibble.kernels.elementwise import norm
from nibble.kernels.moe import router
from nibble.kernels.specs import Attention, AttentionMetadata, Rotary, Router
from tests.kernels.offline import MMA, TARGETS, compile_launches
from tests.support import WORKSPACE

pytestmark = pytest.mark.slow

# Qwen3's heads differ from Nemotron's only in their group, so cards share those and the two kinds
# of cache out between them, to keep this quick. The widest heads go to some of each kind of card.
LAYERS_BY_TARGET = {
    "sm_80": ["qwen", "gpt-oss fp8"],
    "sm_90": ["qwen3.6", "gpt-oss fp8"],
    "sm_100": ["qwen", "gpt-oss", "qwen3.6 fp8"],
    "sm_110": ["nemotron fp8", "gpt-oss fp8"],
    "sm_120": ["qwen", "gpt-oss", "qwen3.6 fp8"],
    "sm_121": ["nemotron fp8", "gpt-oss fp8"],
    "gfx942": ["qwen", "gpt-oss", "qwen3.6 fp8"],
    "gfx950": ["nemotron", "gpt-oss fp8"],
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def empty_metadata(tokens, sequences, decode_only):
    sizes = [(sequences + 1,), (sequences,), (sequences,), (sequences, 512), (tokens,), (tokens,)]
    return AttentionMetadata(*(empty(*size, dtype=torch.int32) for size in sizes), decode_only)


def attend(layer, tokens=256, sequences=4, decode_only=False, **keywords):
    metadata = empty_metadata(tokens, sequences, decode_only)
    layer, _, fp8 = layer.partition(" ")
    heads, kv_heads, dim, pairs, options = {
        "qwen": (32, 4, 128, 64, {"q_norm": empty(128), "k_norm": empty(128)}),
        "gpt-oss": (64, 8, 64, 32, {"sinks": empty(64, dtype=torch.float32), "window": 128}),
        "qwen3.6": (16, 2, 256, 32, {"q_norm": empty(256), "k_norm": empty(256)}),
        "gemma": (
            16,
            2,
            512,
            256,
            {"q_norm": empty(512), "k_norm": empty(512), "value_norm": True},
        ),
        "nemotron": (32, 2, 128, 0, {}),
    }[layer]
    rotary = Rotary(empty(99, 2, pairs, dtype=torch.float32))
    options["cache_scales"] = empty(2, kv_heads, dtype=torch.float32) if fp8 else None
    spec = Attention(0.1, heads // kv_heads, rotary=rotary if pairs else None, **options)
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16  # the kernels see bytes of either FP8
    q, k, v = empty(tokens, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], 1)
    cache = empty(99, 2, kv_heads, 16, dim, dtype=dtype)
    paged.attend(q, k, v, cache, metadata, spec, WORKSPACE, **keywords)


def norm_and_route(tokens):
    norm.rms_norm(empty(tokens, 2048), empty(2048), 1e-6, empty(tokens, 2048))
    choice_bias = empty(256, dtype=torch.float32)
    grouped = Router(empty(256, 2048), 8, "sigmoid", True, None, choice_bias, 8, 4)
    router.route(empty(tokens, 2048), grouped, WORKSPACE)


def launches(*layers):
    for layer in layers:
        attend(layer)


def steps_of_many_sizes():
    for tokens, sequences in [(1, 1), (2, 1), (16, 16), (17, 3), (256, 256), (8192, 500)]:
        attend("qwen", tokens, sequences, decode_only=tokens == sequences)
        norm_and_route(tokens)


def loop_over_tiles(sass):
    """The shortest run from a label to a jump back to it with an MMA and a softmax."""
    jumps = re.finditer(r"BRA.*\((\.L_x_\d+)\)", sass)
    loops = (sass[sass.index(f"{jump[1]}:") : jump.end()] for jump in jumps)
    return min((loop for loop in loops if "MMA." in loop and "MUFU.EX2" in loop), key=len)


def launches_with_both_prefills():
    launches("qwen", "gpt-oss")
    # With heads of 128 channels, Hopper's own tile for the Triton kernel has a cap that spills.
    tiles.HOPPER_PREFILL[128] = tiles.Tiles(128, 64, 8, 3)
    attend("qwen", sm90_prefill=False)
    launches("qwen fp8")
    norm_and_route(1)
    norm_and_route(300)


def test_on_hopper_tiles_are_pipelined_and_stay_in_registers():
    kernels = compile_launches(launches_with_both_prefills, "sm_90")
    assert all(kernel.fits and kernel.spilled_bytes <= 128 for kernel in kernels), kernels
    assert all("griddepcontrol.wait" in kernel.asm["ptx"] for kernel in kernels)
    attention = [kernel for kernel in kernels if kernel.name.startswith("attend")]
    assert len({kernel.name for kernel in attention}) == 3
    for kernel in attention:
        loop = loop_over_tiles(kernel.sass)
        assert "LDL" not in loop, kernel
        assert "LDS.U8" not in loop, kernel  # FP8 is not transposed a byte at a time
        if kernel.name == "attend_prefill_hopper":
            # The softmax lies between the wait for the scores and the wait for P @ V.
            assert re.search(r"gsb0, 0x1.*MUFU.EX2.*gsb0, 0x0", loop, re.DOTALL), kernel
        else:
            assert "LDGSTS.E.BYPASS.128" in loop, kernel  # asynchronous, sixteen bytes at a time
        if kernel.name != "attend_decode":
            # A wait after every WGMMA would mean that ptxas has serialized them.
            assert loop.count("HGMMA") > 2 * loop.count("WARPGROUP.DEPBAR"), kernel


@pytest.mark.parametrize("gpu", TARGETS)
def test_every_gpu_gets_tensor_core_code_and_tiles_that_fit(gpu):
    kernels = compile_launches(launches, gpu, *LAYERS_BY_TARGET[gpu])
    # On Hopper, the fixed maximum takes two launches.
    assert len(kernels) == 3 * len(LAYERS_BY_TARGET[gpu]) + (gpu == "sm_90")
    assert [kernel for kernel in kernels if not kernel.fits] == []
    if gpu != "sm_90":  # The first two layers have heads of up to 128 channels.
        assert [kernel for kernel in kernels[:6] if kernel.spilled_bytes] == []
    assert [k for k in kernels if k.name.startswith("attend_prefill") and not k.has(MMA[gpu])] == []
    # A decode tile has too few rows for WGMMA and tcgen05.
    assert all(k.has(r"mma\.sync|v_mfma") for k in kernels if k.name == "attend_decode")


@pytest.mark.parametrize("gpu", ["sm_90", "sm_120"])
def test_heads_of_512_channels_fit_and_hardly_spill(gpu):
    kernels = compile_launches(launches, gpu, "gemma")
    assert kernels and all(kernel.fits and kernel.spilled_bytes <= 128 for kernel in kernels), (
        kernels
    )


def test_the_size_of_a_step_brings_no_new_variant():
    kernels = compile_launches(steps_of_many_sizes, "sm_90")
    variants = {(kernel.name, kernel.asm["ptx"]) for kernel in kernels}
    assert len({kernel.name for kernel in kernels}) == 7
    assert len(variants) == 8  # Prefill has one with the fixed maximum, and one without.
