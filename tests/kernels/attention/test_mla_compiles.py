"""What the compiler makes of the MLA kernels, at real sizes, for absent GPUs."""

import re

import pytest
import torch

from nibble.kernels.attention.mla import launcher
from nibble.kernels.runtime.workspace import Workspace
from nibble.kernels.specs import MLA, Rotary
from tests.kernels.attention.test_attention_compiles import empty, empty_metadata, loop_over_tiles
from tests.kernels.offline import MMA, TARGETS, compile_launches

pytestmark = pytest.mark.slow

PREFILL = "mla_expand", "mla_attend_expanded"


def attend(tokens=256, sequences=4, fp8=False, **keywords):
    """A layer of Kimi-K2 on one of eight ranks."""
    rotary = Rotary(empty(99, 2, 32, dtype=torch.float32), interleaved=True)
    scales = empty(2, 1, dtype=torch.float32) if fp8 else None
    spec = MLA(0.1, empty(8, 256, 512), 128, empty(512), rotary=rotary, cache_scales=scales)
    cache = empty(999, 1, 1, 16, 576, dtype=torch.float8_e4m3fn if fp8 else torch.bfloat16)
    metadata = empty_metadata(tokens, sequences, decode_only=tokens == sequences)
    q, kv, workspace = empty(tokens, 8, 192), empty(tokens, 2112)[:, 1536:], Workspace(cache.device)
    launcher.attend_latent(q, kv, cache, metadata, spec, workspace, **keywords)


def steps_of_many_sizes():
    for tokens, sequences in [(1, 1), (2, 1), (16, 16), (17, 3), (256, 256), (8192, 500)]:
        attend(tokens, sequences)
    attend(sm90_prefill=False)


def test_on_hopper_tiles_are_pipelined_and_the_size_of_a_step_brings_no_new_variant():
    launched = compile_launches(steps_of_many_sizes, "sm_90")
    kernels = {kernel.name: kernel for kernel in launched}
    assert len({(kernel.name, kernel.asm["ptx"]) for kernel in launched}) == len(kernels) == 7
    for kernel in kernels.values():
        assert kernel.fits and not kernel.spilled_bytes, kernel
        assert "griddepcontrol.wait" in kernel.asm["ptx"], kernel
    for name in "mla_attend_absorbed", "mla_project_absorbed", "mla_attend_expanded":
        assert "LDGSTS.E.BYPASS.128" in loop_over_tiles(kernels[name].sass), name
    assert re.search("LDGSTS.E.BYPASS.128.*HGMMA", kernels["mla_expand"].sass, re.DOTALL)
    # The softmax lies between the wait for the scores and that for P @ V. There is no other.
    loop = loop_over_tiles(kernels["mla_attend_expanded_sm90"].sass)
    assert re.search(r"gsb0, 0x1.*MUFU.EX2.*gsb0, 0x0", loop, re.DOTALL)
    assert loop.count("WARPGROUP.DEPBAR") == 2


@pytest.mark.parametrize("gpu", TARGETS)
def test_every_gpu_gets_tensor_core_code_and_tiles_that_fit(gpu):
    # Cards that get the same tiles share the two kinds of cache out between them.
    fp8 = gpu in ("sm_90", "sm_110", "sm_121", "gfx950")
    kernels = {kernel.name: kernel for kernel in compile_launches(attend, gpu, 256, 4, fp8)}
    assert len(kernels) == 6
    assert [kernel for kernel in kernels.values() if not kernel.fits] == []
    assert [kernel for kernel in kernels.values() if kernel.spilled_bytes > 8] == []
    stage, mma = ("amdgcn", "v_mfma") if gpu.startswith("gfx") else ("ptx", "mma.")
    without_mma = [name for name, kernel in kernels.items() if mma not in kernel.asm[stage]]
    assert without_mma == ["mla_merge_expanded"]
    assert all(k.has(MMA[gpu]) for name, k in kernels.items() if name.startswith(PREFILL))
