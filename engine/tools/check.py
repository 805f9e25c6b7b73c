"""`nibble check`: versions, and each kernel's error and speed on this machine, as Markdown."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import torch

from nibble.configs.version import nibble_version
from nibble.engine.tools.check_cases import CheckCase, Sizes, gemm_cases, operation_cases
from nibble.engine.worker.startup.load_model import choose_dtype, refusals
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.machine import AITER_SWITCHES, describe_error
from nibble.kernels.dispatch.problem import Layer
from nibble.kernels.dispatch.registry import AITER, DEQUANT, FP8, NATIVE, Kernel
from nibble.kernels.dispatch.selection import all_objections, use_kernel_target
from nibble.kernels.runtime.precompile import compiling_only
from nibble.kernels.runtime.timing import PeakRates, measure_peak_rates, time_graph
from nibble.kernels.weight import Format, Scheme

_NVFP4, _MXFP4 = Scheme(Format.NVFP4, 4), Scheme(Format.MXFP4, 4)
# The least proven come last: after a fault on the device, nothing more runs.
_SCHEMES = {
    DEQUANT: [*map(Scheme, Format)],
    FP8: [Scheme(Format.FP8, 8)],
    NATIVE: [_NVFP4, _MXFP4],
    AITER: [_MXFP4],
}
_CPU_SIZES = Sizes(hidden=512, width=256, num_experts=8, top_k=2, context=64)


def check(
    say: Callable[[str], None],
    backend: Backend | None = None,
    sizes: Sizes | None = None,
    kernel_target: str | None = None,
) -> bool:
    """Print the report, and return whether every kernel that can run here is right."""
    if backend is None:
        device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        with refusals():
            use_kernel_target(kernel_target, device)
        backend = Backend(device, choose_dtype("auto", {}, device))
    sizes = sizes or (Sizes() if backend.device.type == "cuda" else _CPU_SIZES)
    torch.manual_seed(0)
    for line in _versions(backend, sizes):
        say(line)
    peak = _peak_rates(backend.device, say)
    say("\n| Kernel | Layer | Tokens | Error | Time (us) | Share | Result |")
    say("|---|---|--:|--:|--:|--:|---|")
    passed = []
    skipped: dict[str, None] = {}
    if backend.triton:
        passed.append(_report(operation_cases(backend, sizes), backend, peak, say))
    else:
        passed.append(_report(_gemms(backend, _SCHEMES[DEQUANT], sizes), backend, peak, say))
    for kernel, schemes in _SCHEMES.items():
        against = {scheme: _objections(backend, kernel, scheme, sizes) for scheme in schemes}
        if able := [scheme for scheme in schemes if not against[scheme]]:
            device, machine = backend.device, backend.machine
            forced = Backend(device, backend.dtype, kernel.name, True, machine=machine)
            passed.append(_report(_gemms(forced, able, sizes), forced, peak, say))
        skipped |= {f"- {kernel.name}: {why}": None for why in against.values() if why}
    if skipped:
        say("\n".join(["\nNot run:", *skipped]))
    say("\nAll that ran agree with the reference." if all(passed) else "\nSome kernels FAILED.")
    return all(passed)


def _versions(backend: Backend, sizes: Sizes) -> Iterator[str]:
    machine, gpu = backend.machine, backend.machine.gpu
    yield f"- Nibble {nibble_version()}, Python {platform.python_version()}, {platform.platform()}"
    libraries = {"torch": torch.__version__, "CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    libraries |= {"Triton": machine.triton, "AITER": machine.aiter, "NVRTC": machine.nvrtc}
    yield "- " + ", ".join(f"{name} {version}" for name, version in libraries.items() if version)
    memory = f"{gpu.memory_bytes / 2**30:.1f} GiB{' unified' * gpu.unified}"
    yield f"- {gpu}, {memory}; torch finds {torch.cuda.device_count()} GPU(s)"
    for name in (*AITER_SWITCHES, "AITER_MXFP4_MOE_SF"):
        if name in os.environ:
            yield f"- {name}={os.environ[name]!r}"
    yield (
        f"- {str(backend.dtype).removeprefix('torch.')}; {sizes.top_k} of {sizes.num_experts} "
        f"experts of {sizes.width} x {sizes.hidden}; a context of {sizes.context}. "
        "Errors are relative L2 distances"
    )


def _peak_rates(device: torch.device, say: Callable[[str], None]) -> PeakRates | None:
    if device.type != "cuda":
        return None
    try:
        peak = measure_peak_rates()
    except RuntimeError as error:
        say(f"- The card's peak rates could not be measured: {describe_error(error)}")
        return None
    say(
        f"- Shares are of what torch reaches here: {peak.bytes / 1e9:,.0f} GB/s in reading, and "
        f"{peak.flops / 1e12:,.0f} TFLOP/s in bfloat16"
    )
    return peak


def _objections(backend: Backend, kernel: Kernel, scheme: Scheme, sizes: Sizes) -> str:
    layer = Layer((scheme,), True, sizes.hidden, sizes.width, "silu", dtype=backend.dtype)
    return "; ".join(map(str, all_objections(kernel, layer, backend.machine, backend.options)))


def _gemms(backend: Backend, schemes: list[Scheme], sizes: Sizes) -> Iterator[CheckCase]:
    for scheme in schemes:
        yield from gemm_cases(backend, scheme, sizes)


def _report(
    cases: Iterable[CheckCase], backend: Backend, peak: PeakRates | None, say: Callable[[str], None]
) -> bool:
    """Print a row of the table for each case, and return whether all of them passed."""
    try:
        cases = list(cases)
    except Exception as error:
        say(f"| {backend.options.wanted} | preparing weights | | | | | {_failed(error)} |")
        return False
    if backend.device.type == "cuda":
        with compiling_only():
            for case in cases:
                with suppress(Exception):  # It is raised again, and reported, below.
                    case.calls[0]()
    passed = True
    for case in cases:
        distance, micros, share, limit = "", "", "", case.kernels[0].tolerance
        try:
            found = case.error()
            distance = f"{found:.1e}"
            taken = _microseconds(case, backend.device)
            micros = f"{taken:.1f}"
            share = case.cost.share(taken, peak) if case.cost and peak else ""
            result = "ok" if found <= limit else f"FAILED: the limit is {limit}"
        except Exception as error:
            result = _failed(error)
        kernels = ", ".join(kernel.name for kernel in case.kernels)
        cells = kernels, case.name, str(case.num_tokens), distance, micros, share, result
        say(f"| {' | '.join(cells)} |")
        passed &= result == "ok"
    return passed


def _microseconds(case: CheckCase, device: torch.device) -> float:
    if device.type == "cuda":
        return time_graph(case.calls)
    started = time.perf_counter()
    case.calls[0]()
    return (time.perf_counter() - started) * 1e6


def _failed(error: Exception) -> str:
    return "FAILED: " + describe_error(error).replace("|", "\\|")
