"""What the compiler makes of the recurrent layers' kernels, at real sizes, for absent GPUs."""

import pytest
import torch

from nibble.kernels.elementwise import gates
from nibble.kernels.recurrent import conv, delta, gated_norm, mamba
from nibble.kernels.specs import (
    Convolution,
    DeltaRule,
    GatedNorm,
    Mamba,
    RecurrentMetadata,
    StateSpec,
)
from tests.kernels.offline import TARGETS, compile_launches

pytestmark = pytest.mark.slow


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def mamba_layer(tokens, metadata, dtype):
    """Nemotron-3.5-Lightning's."""
    state_spec, per_head = StateSpec(6144, 4, 64, 64, 128), empty(64, dtype=torch.float32)
    conv_state, ssm_state = state_spec.split(empty(*state_spec.shape(9), dtype=torch.float32))
    z, mixed, dt = empty(tokens, 10304, dtype=dtype).split([4096, 6144, 64], 1)
    filters = Convolution(empty(4, 6144, dtype=dtype), empty(6144, dtype=dtype))
    x, b, c = conv.convolve(mixed, conv_state, metadata, filters).split([4096, 1024, 1024], 1)
    inputs = x.unflatten(1, (64, 64)), b.unflatten(1, (8, 128)), c.unflatten(1, (8, 128)), dt
    y = mamba.scan(*inputs, ssm_state, metadata, Mamba(per_head, per_head, per_head, 8))
    gated_norm.gated_norm(y, z, GatedNorm(empty(4096, dtype=dtype), 1e-5, 512, 8, True))


def delta_layer(tokens, metadata, dtype):
    """Qwen3.6-35B-A3B's."""
    state_spec, per_head = StateSpec(8192, 4, 32, 128, 128), empty(32, dtype=torch.float32)
    _, ssm_state = state_spec.split(empty(*state_spec.shape(9), dtype=torch.float32))
    q, k, v = empty(tokens, 64, 128, dtype=dtype).split([16, 16, 32], 1)
    b, a = empty(tokens, 64, dtype=dtype).chunk(2, 1)
    y = delta.delta_rule(q, k, v, a, b, ssm_state, metadata, DeltaRule(per_head, per_head, 2))
    gates.add_shared(gates.output_gate(y, y), y, y, y[0])


def kda_layer(dtype=torch.bfloat16, tokens=256, **verify):
    """Kimi-Linear's."""
    metadata = RecurrentMetadata(*empty(13, dtype=torch.int32).split([5, 4, 4]), False, **verify)
    q, k, v = empty(tokens, 3, 32, 128, dtype=dtype).unbind(1)
    a, b = empty(tokens, 32, 128, dtype=dtype), empty(tokens, 32, dtype=dtype)
    state = empty(9, 32, 128, 128, dtype=torch.float32)
    delta.delta_rule(
        q, k, v, a, b, state, metadata, DeltaRule(state[0, 0, 0, :32], state[0, :, 0], 1)
    )


LAYERS = [delta_layer, mamba_layer]


def launches(dtype=torch.bfloat16, tokens=256, sequences=4, **verify):
    sizes = sequences + 1, sequences, sequences
    indices = empty(sum(sizes), dtype=torch.int32).split(sizes)
    for layer in LAYERS:
        layer(tokens, RecurrentMetadata(*indices, tokens == sequences, **verify), dtype)


def verify_step():
    for states_only in (False, True):
        launches(tokens=32, run_len=8, states_only=states_only)


def steps_of_many_sizes():
    for tokens, sequences in [(1, 1), (2, 1), (16, 16), (17, 3), (256, 256), (8192, 500)]:
        launches(torch.bfloat16, tokens, sequences)


def test_on_hopper_kernels_use_pdl_and_the_size_of_a_step_brings_no_new_variant():
    kernels = compile_launches(steps_of_many_sizes, "sm_90")
    variants = {(kernel.name, kernel.asm["ptx"]): kernel for kernel in kernels}
    assert len(variants) == len({kernel.name for kernel in kernels}) + 1  # Mamba's two tilings
    for kernel in variants.values():
        assert kernel.fits and kernel.spilled_bytes <= 256, kernel
        assert "griddepcontrol.wait" in kernel.asm["ptx"], kernel
    chunks = next(kernel for kernel in kernels if kernel.name == "mamba_chunk_scan")
    assert "HGMMA" in chunks.sass and "LDGSTS.E.BYPASS.128" in chunks.sass


@pytest.mark.parametrize("gpu", TARGETS)
def test_every_card_gets_tiles_that_fit_and_are_safe(gpu):
    kernels = compile_launches(launches, gpu)
    assert kernels and all(kernel.fits for kernel in kernels), kernels
    # Triton 3.6 and 3.7 can compile a race into a loop that carries a state through tcgen05.
    scans = [kernel for kernel in kernels if kernel.name.endswith("_scan")]
    assert len(scans) >= 2
    assert [kernel for kernel in scans if "tcgen05" in kernel.asm.get("ptx", "")] == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_fit_in_the_least_shared_memory(dtype):
    kernels = compile_launches(launches, "sm_120", dtype)
    assert kernels and all(kernel.fits for kernel in kernels), kernels


@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_a_verify_step_needs_only_the_decode_kernels_and_they_spill_nothing(gpu):
    kernels = compile_launches(verify_step, gpu)
    assert not any("scan" in kernel.name or kernel.spilled_bytes for kernel in kernels)


@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_kda_runs_on_tensor_cores_and_fits(gpu):
    _, solve, _ = kernels = compile_launches(kda_layer, gpu)
    assert all(kernel.fits for kernel in kernels), kernels
    assert "mma" in solve.asm.get("ptx", "") or "v_mfma" in solve.sass
    assert gpu != "sm_90" or all(kernel.spilled_bytes <= 256 for kernel in kernels), kernels
