"""What the compiler makes of the sparse and stream kernels, at real sizes, for absent GPUs."""

import re

import pytest
import torch

from nibble.kernels.dispatch import registry
from nibble.kernels.dispatch.operations import Operations
from nibble.kernels.dispatch.probes.operation import Step
from tests.kernels.attention.sparse_cases import probes
from tests.kernels.offline import TARGETS, compile_launches

pytestmark = pytest.mark.slow

# All of them on every card would take minutes, so cards with the same tiles share them out.
SHARES = {
    "sm_80": ["gated residual"],
    "sm_90": ["top tokens", "picked entries", "overlapping"],
    "sm_100": ["top blocks"],
    "sm_110": ["host table", "mean keys"],
    "sm_120": ["latent"],
    "sm_121": ["top entries"],
    "gfx942": ["grouped"],
    "gfx950": ["last hyper-connection"],
}


def launches(names, fp8=None):
    device = torch.device("cpu")
    ops = Operations(device, torch.bfloat16, registry.OPERATIONS)
    cases = probes(device, torch.bfloat16, real=True, fp8=fp8, positions=64)
    for name in names:
        cases[name].prepare(ops, Step((20,), (40,)), 16).launch(ops)


@pytest.mark.parametrize("gpu", TARGETS)
def test_every_gpu_gets_tiles_that_fit_and_hopper_pipelines_its_gathers(gpu):
    kernels = compile_launches(launches, gpu, SHARES[gpu])
    assert kernels
    assert [kernel for kernel in kernels if not kernel.fits] == []
    for kernel in kernels if gpu == "gfx942" else ():  # A real cache is larger than 2 GiB.
        assert not re.search(r"%cache: [^%]*pointer_range", kernel.asm["ttir"]), kernel
        assert re.search(r"%\w+: [^%]*pointer_range", kernel.asm["ttir"]), kernel
    for kernel in kernels if gpu == "sm_90" else ():
        assert "griddepcontrol.wait" in kernel.asm["ptx"] and kernel.spilled_bytes <= 32, kernel
        if kernel.name in ("score_candidates", "attend_gathered"):
            assert "cp.async.cg.shared.global" in kernel.asm["ptx"], kernel
