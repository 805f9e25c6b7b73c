"""Each kernel's reasons for not running: what the card, the checkpoint or a library lacks.

What a card lacks is never blamed on a library too.
"""

import re
from collections.abc import Iterator, Sequence

import torch

from nibble.kernels.dispatch.machine import AITER_ARCH, AITER_SWITCHES, Machine
from nibble.kernels.dispatch.problem import Layer, Options, Reason, failure_key
from nibble.kernels.gemm.fp8.layers import W8A8
from nibble.kernels.runtime.launch import GLUON_VERSIONS
from nibble.kernels.runtime.target import stands_in_for
from nibble.kernels.weight import Format

NEEDS_GPU = Reason("hardware", "it needs a GPU")


def against_aiter(layer: Layer, machine: Machine, options: Options) -> Iterator[Reason]:
    if machine.gpu.arch.name != AITER_ARCH:
        yield _card_lacks(machine, f"is not a {AITER_ARCH} card, such as an MI350X")
    elif machine.aiter is None and machine.aiter_error:
        yield Reason("missing", f"importing AITER raised {machine.aiter_error}")
    elif machine.aiter is None:
        yield Reason("missing", f"AITER is not installed; the {AITER_ARCH} image has it")
    elif machine.aiter_error:
        advice = f"{machine.library('AITER')}; {AITER_SWITCHES[0]}=0 avoids it"
        yield Reason("self-check", f"importing AITER raised {machine.aiter_error} ({advice})")
    yield from _against_checkpoint(layer, (Format.MXFP4,))
    if layer.activation != "silu" or layer.biased:
        yield Reason("shape", "it takes only gated SiLU experts without biases")
    if layer.dtype == torch.float32:
        yield Reason("user", "--dtype is float32")
    for setting in options.aiter_off:
        yield Reason("user", f"{setting} is set")


def against_native(layer: Layer, machine: Machine, options: Options) -> Iterator[Reason]:
    arch = machine.gpu.arch
    lacking = {s.format for s in layer.schemes if s.format.is_fp4} - set(arch.block_scaled)
    if not arch.block_scaled:
        known = "has no FP4 tensor cores" if arch.known else "is not known to have FP4 tensor cores"
        yield _card_lacks(machine, known)
    elif lacking:
        formats = " and ".join(arch.block_scaled)
        yield _card_lacks(machine, f"has FP4 tensor cores for {formats} only")
    elif _version_tuple(machine.triton) < _version_tuple(arch.since_triton):
        yield Reason(
            "missing",
            f"Triton {machine.triton} cannot use the FP4 tensor cores of {arch.name}, "
            f"and Triton {arch.since_triton} can",
        )
    yield from _against_checkpoint(layer, (Format.NVFP4, Format.MXFP4))


def against_fp8(layer: Layer, machine: Machine, options: Options) -> Iterator[Reason]:
    if not (arch := machine.gpu.arch).fp8:
        known = "has no FP8 tensor cores" if arch.known else "is not known to have FP8 tensor cores"
        yield _card_lacks(machine, known)
    # A linear layer may have weight-only projections too, such as an unquantized gate.
    is_linear = layer.activation is None
    others = [s for s in layer.schemes if s != W8A8 and (s.activation_bits < 16 or not is_linear)]
    if others or W8A8 not in layer.schemes:
        yield from _against_checkpoint(layer, (Format.FP8,), 8)
    yield from layer.against_fp8
    if arch.name == "sm_90" and options.wanted != "fp8":
        for reason in _without_sm90_fp8_gemm(layer, machine, options):
            clause = f"on Hopper it is faster only with sm90_fp8_gemm, and {reason.detail}"
            yield Reason(reason.cause, clause)
        # Scaling the sums after every MMA takes as many cycles as FP8 saves, and spills registers.
        if layer.sm90_mxfp8 and "sm90_persistent_gemm" not in options.disabled:
            yield Reason("checkpoint", "Hopper's FP8 MMA cannot apply MXFP8's scale for each 32")
    if options.emulate_activations:
        yield Reason("user", "--emulate-activations is set, and it does not round small batches")
    if "dequant" in options.disabled:
        yield Reason("user", "--disable-kernels names dequant, which runs its small batches")


def against_sm90_fp8_gemm(layer: Layer, machine: Machine, options: Options) -> Iterator[Reason]:
    yield from _against_nvrtc(machine)
    yield from layer.against_sm90_fp8_gemm


def _without_sm90_fp8_gemm(layer: Layer, machine: Machine, options: Options) -> Iterator[Reason]:
    yield from against_sm90_fp8_gemm(layer, machine, options)
    if "sm90_fp8_gemm" in options.disabled:
        yield Reason("user", "--disable-kernels names that")
    if failure := options.failed.get(failure_key("sm90_fp8_gemm", layer)):
        yield Reason("self-check", f"that failed {failure}")


def against_dequant(layer: Layer, machine: Machine, options: Options) -> Iterator[Reason]:
    yield from against_triton(layer, machine, options)
    if options.emulate_activations and layer.has_quantized_activations:
        yield Reason("user", "--emulate-activations is set, and it does not round activations")


def against_sm90_gemm(layer: Layer, machine: Machine, options: Options) -> Iterator[Reason]:
    yield from _against_nvrtc(machine)
    yield from layer.against_sm90_gemm


def against_sm90_gemv(layer: Layer, machine: Machine, options: Options) -> Iterator[Reason]:
    yield from _against_nvrtc(machine)
    yield from layer.against_sm90_gemv


def against_gluon(layer: Layer | None, machine: Machine, options: Options) -> Iterator[Reason]:
    if not machine.triton.startswith(GLUON_VERSIONS):
        known = " or ".join(version.rstrip(".") for version in GLUON_VERSIONS)
        yield Reason("missing", f"it is written for Triton {known}, not {machine.triton}")


def against_nvrtc(layer: Layer | None, machine: Machine, options: Options) -> Iterator[Reason]:
    """The one objection to a CUDA kernel that takes every checkpoint."""
    return _against_nvrtc(machine)


def against_triton(layer: Layer | None, machine: Machine, options: Options) -> Iterator[Reason]:
    """The one objection to a portable Triton kernel."""
    if machine.gpu.arch.name == "cpu":
        yield NEEDS_GPU


def compiler_caution(machine: Machine) -> str | None:
    """A warning about a known fault of this Triton on this card, which the self-check can miss."""
    arch = machine.gpu.arch
    if not arch.tensor_memory or stands_in_for() or _version_tuple(machine.triton) >= (3, 7):
        return None
    return (
        f"Triton {machine.triton} can compile a race into matrix products on {arch.name} "
        "(triton-lang/triton#9871), which makes results wrong now and then. Install Triton 3.7.1"
    )


def _against_nvrtc(machine: Machine) -> Iterator[Reason]:
    if machine.nvrtc is None:
        yield Reason("missing", "there is no NVRTC to compile it; torch's CUDA builds bring one")


def _against_checkpoint(
    layer: Layer, formats: Sequence[Format], needed: int = 4
) -> Iterator[Reason]:
    present = list(dict.fromkeys(scheme.format for scheme in layer.schemes))
    if others := [format for format in present if format not in formats]:
        found = " and ".join("unquantized" if f is Format.PLAIN else f for f in others)
        yield Reason("checkpoint", f"the weights are {found}, not {' or '.join(formats)}")
    elif len(present) > 1:
        yield Reason("checkpoint", "the projections differ in format")
    elif bits := max({scheme.activation_bits for scheme in layer.schemes} - {needed}, default=0):
        kind = "weight-only" if bits == 16 else f"made for {bits}-bit activations"
        needs = f"this needs {needed}-bit activations"
        yield Reason("checkpoint", f"the checkpoint is {kind}, and {needs}")


def _card_lacks(machine: Machine, what: str) -> Reason:
    gpu = machine.gpu
    return NEEDS_GPU if gpu.arch.name == "cpu" else Reason("hardware", f"{gpu} {what}")


def _version_tuple(version: str) -> tuple[int, ...]:
    """Turn 3.7.1+rocm7.2 into (3, 7, 1)."""
    return (*map(int, re.findall(r"\d+", version.split("+")[0])), 0, 0, 0)[:3]
