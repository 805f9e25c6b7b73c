"""What every Triton kernel shares: the target's abilities, and dependent launch.

With dependent launch (Hopper and later) a kernel starts while the one before it still runs. Until
`pdl_wait` it may read only what no recent kernel writes, such as weights, and write nothing.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

# Gluon's interface still changes between releases. With any other, the Triton kernels serve.
KNOWN_GLUON = triton.__version__.startswith(("3.6.", "3.7."))


@functools.cache
def nvidia_arch(device: torch.device) -> int:
    """90 for Hopper; 0 for AMD, whose torch also says `cuda`, and for the interpreter."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def num_sms(device: torch.device) -> int:
    if device.type != "cuda":
        return 4  # the interpreter: enough for split work to be split
    return torch.cuda.get_device_properties(device).multi_processor_count


def next_power_of_2(n: int) -> int:
    """The least that holds `n`. Triton's own costs the host microseconds a call."""
    return 1 << (n - 1).bit_length()


def pdl_options(device: torch.device) -> dict[str, Any]:
    """Launch arguments for a kernel that has a `PDL` parameter."""
    return {"PDL": True, "launch_pdl": True} if nvidia_arch(device) >= 90 else {"PDL": False}


@triton.jit
def pdl_wait(PDL: tl.constexpr, RELEASE: tl.constexpr = True) -> None:
    """Wait for the kernels before this one and, if RELEASE, let the next start its preamble."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        pdl_launch_dependents(RELEASE)


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """Only after `pdl_wait`: the next kernel may then read what older ones wrote."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor, LENGTH: tl.constexpr) -> None:
    """Ask L2 for LENGTH elements at each of a few pointers (Hopper and later; 16-byte units)."""
    SIZE: tl.constexpr = LENGTH * pointers.dtype.element_ty.primitive_bitwidth // 8
    # A short vector is repeated over the threads; only thread i asks for element i.
    thread = tl.where(mask, tl.arange(0, pointers.shape[0]), -1)
    tl.inline_asm_elementwise(
        """{.reg .pred p; mov.u32 $0, %tid.x; setp.eq.s32 p, $0, $2;
        @p cp.async.bulk.prefetch.L2.global [$1], $3;}""",
        "=&r,l,r,r",
        [pointers.to(tl.int64), thread, SIZE],
        tl.int32,
        False,
        1,
    )
