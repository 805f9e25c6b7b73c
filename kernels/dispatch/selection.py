"""Which kernel runs a layer, and why each faster one does not.

`choose_kernel` is a pure function. The log, the errors and `nibble explain` print its answer.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from nibble.configs.gpus import Vendor
from nibble.kernels.dispatch.machine import AITER_ARCH, AITER_SWITCHES, Machine
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import Format, QuantWeight, Scheme

KERNELS = ("aiter", "native", "dequant", "reference")  # in order of preference
ALIASES = {"emulation": "reference"}


class KernelError(ValueError):
    """The kernel that the user asked for cannot run."""


@dataclass(frozen=True)
class Layer:
    """What the choice depends on, of a linear layer, an MLP or one rank's experts."""

    schemes: tuple[Scheme, ...]  # the distinct ones of its projections
    routed: bool = False
    hidden: int = 0
    width: int = 0
    activation: str | None = None
    biased: bool = False
    dtype: torch.dtype = torch.bfloat16

    @classmethod
    def linear(cls, weights: Sequence[QuantWeight], dtype: torch.dtype) -> "Layer":
        return cls(_schemes(weights), False, weights[0].k, sum(w.n for w in weights), dtype=dtype)

    @classmethod
    def feed_forward(cls, spec: FeedForward, routed: bool, dtype: torch.dtype) -> "Layer":
        schemes = _schemes((spec.gate, spec.up, spec.down))
        biased = any(bias is not None for bias in (spec.gate_bias, spec.up_bias, spec.down_bias))
        return cls(schemes, routed, spec.up.k, spec.up.n, spec.activation.name, biased, dtype)

    @property
    def scheme(self) -> str:
        return " + ".join(map(str, self.schemes))

    @property
    def rounds(self) -> bool:
        """Whether its checkpoint was made for rounded activations."""
        return any(scheme.activation_bits < 16 for scheme in self.schemes)


@dataclass(frozen=True)
class Options:
    """The user's choices, and what the self-check has found."""

    wanted: str = "auto"  # --moe-backend
    emulate_activations: bool = False
    aiter_off: tuple[str, ...] = ()  # the settings that say so
    failed: Mapping[str, str] = field(default_factory=dict)  # by kernel: what went wrong

    def __post_init__(self) -> None:
        object.__setattr__(self, "wanted", ALIASES.get(self.wanted, self.wanted))
        if self.wanted not in ("auto", *KERNELS):
            names = ", ".join(KERNELS)
            raise KernelError(f"--moe-backend {self.wanted} is not one of auto, {names}")

    @property
    def allows_aiter(self) -> bool:
        wanted = self.wanted in ("auto", "aiter")
        return wanted and not self.aiter_off and "aiter" not in self.failed


@dataclass(frozen=True)
class Reason:
    cause: Literal["hardware", "checkpoint", "shape", "missing", "user", "self-check"]
    detail: str

    def __str__(self) -> str:
        return f"{self.detail} [{self.cause}]"


@dataclass(frozen=True)
class Choice:
    layer: Layer
    kernel: str
    rounds: bool  # whether activations are rounded as the checkpoint describes
    passed_over: dict[str, list[Reason]]

    @property
    def headline(self) -> str:
        part = "Experts" if self.layer.routed else "Linear layers"
        note = ", without rounding activations" * (self.layer.rounds and not self.rounds)
        return f"{part}: {self.layer.scheme} runs on {self.kernel}{note}"

    def __str__(self) -> str:
        kernels_by_reasons: dict[str, list[str]] = {}
        for kernel, reasons in self.passed_over.items():
            kernels_by_reasons.setdefault(_join(reasons), []).append(kernel)
        notes = (f"Not {' or '.join(names)}: {why}" for why, names in kernels_by_reasons.items())
        return ". ".join([self.headline, *notes])


def choose_kernel(layer: Layer, machine: Machine, options: Options) -> Choice:
    """The first kernel with no objection.

    The user's choice binds the experts. Other layers take no kernel before it in the order, and
    may take a later one: few checkpoints have them in the experts' scheme.
    """
    passed_over: dict[str, list[Reason]] = {}
    for kernel in _candidates(layer, machine, options):
        reasons = list(objections(kernel, layer, machine, options))
        if not reasons:
            rounds = options.emulate_activations if kernel == "reference" else kernel != "dequant"
            return Choice(layer, kernel, rounds and layer.rounds, passed_over)
        if kernel == options.wanted and layer.routed:
            raise _refusal(kernel, f"cannot run {layer.scheme} experts", reasons)
        passed_over[kernel] = reasons
    raise AssertionError("nothing objects to the reference")


def check_wanted(machine: Machine, options: Options) -> None:
    """Raise if the user's choice can run no checkpoint at all."""
    if options.wanted != "auto":
        rounds = options.wanted != "dequant"
        easiest = Layer((Scheme(Format.MXFP4, 4 if rounds else 16),), True, 1024, 1024, "silu")
        if reasons := list(objections(options.wanted, easiest, machine, options)):
            raise _refusal(options.wanted, "cannot run", reasons)


def _candidates(layer: Layer, machine: Machine, options: Options) -> Sequence[str]:
    """AITER is AMD's library for experts. To others it is no news that it does not run."""
    nvidia = machine.gpu.arch.vendor is Vendor.NVIDIA
    return KERNELS if layer.routed and (options.wanted == "aiter" or not nvidia) else KERNELS[1:]


def objections(kernel: str, layer: Layer, machine: Machine, options: Options) -> Iterator[Reason]:
    """Every reason against one kernel. What a card lacks is never blamed on a library too."""
    if kernel == "reference":
        return
    if kernel == "aiter":
        yield from _against_aiter(layer, machine, options)
    elif kernel == "native":
        yield from _against_native(layer, machine)
    else:
        yield from _against_dequant(layer, machine, options)
    if options.wanted in KERNELS[KERNELS.index(kernel) + 1 :]:
        yield Reason("user", f"--moe-backend is {options.wanted}")
    if kernel in options.failed:
        yield Reason("self-check", options.failed[kernel])


def _against_aiter(layer: Layer, machine: Machine, options: Options) -> Iterator[Reason]:
    if machine.gpu.arch.name != AITER_ARCH:
        yield _lacks(machine, f"is not a {AITER_ARCH} card, such as an MI350X")
    elif machine.aiter is None and machine.aiter_error:
        yield Reason("missing", f"importing AITER raised {machine.aiter_error}")
    elif machine.aiter is None:
        yield Reason("missing", f"AITER is not installed; the {AITER_ARCH} image has it")
    elif machine.aiter_error:
        advice = f"{machine.library('aiter')}; {AITER_SWITCHES[0]}=0 avoids it"
        yield Reason("self-check", f"importing AITER raised {machine.aiter_error} ({advice})")
    yield from _against_checkpoint(layer, (Format.MXFP4,))
    if layer.activation != "silu" or layer.biased:
        yield Reason("shape", "it takes only gated SiLU experts without biases")
    if layer.dtype == torch.float32:
        yield Reason("user", "--dtype is float32")
    for setting in options.aiter_off:
        yield Reason("user", f"{setting} is set")


def _against_native(layer: Layer, machine: Machine) -> Iterator[Reason]:
    arch = machine.gpu.arch
    lacking = {s.format for s in layer.schemes if s.format.is_fp4} - set(arch.block_scaled)
    if not arch.block_scaled:
        known = "has no FP4 tensor cores" if arch.known else "is not known to have FP4 tensor cores"
        yield _lacks(machine, known)
    elif lacking:
        yield _lacks(machine, f"has FP4 tensor cores for {' and '.join(arch.block_scaled)} only")
    elif _numbers(machine.triton) < _numbers(arch.since_triton):
        yield Reason(
            "missing",
            f"Triton {machine.triton} cannot use the FP4 tensor cores of {arch.name}, "
            f"and Triton {arch.since_triton} can",
        )
    yield from _against_checkpoint(layer, (Format.NVFP4, Format.MXFP4))


def _against_dequant(layer: Layer, machine: Machine, options: Options) -> Iterator[Reason]:
    if machine.gpu.arch.name == "cpu":
        yield Reason("hardware", "it needs a GPU")
    if options.emulate_activations and layer.rounds:
        yield Reason("user", "--emulate-activations is set, and it does not round activations")


def _against_checkpoint(layer: Layer, formats: Sequence[Format]) -> Iterator[Reason]:
    present = list(dict.fromkeys(scheme.format for scheme in layer.schemes))
    if others := [format for format in present if format not in formats]:
        found = " and ".join("unquantized" if f is Format.PLAIN else f for f in others)
        yield Reason("checkpoint", f"the weights are {found}, not {' or '.join(formats)}")
    elif len(present) > 1:
        yield Reason("checkpoint", "the projections differ in format")
    elif (bits := max(scheme.activation_bits for scheme in layer.schemes)) != 4:
        kind = "weight-only" if bits == 16 else f"made for {bits}-bit activations"
        yield Reason("checkpoint", f"the checkpoint is {kind}, and this needs 4-bit activations")


def _lacks(machine: Machine, what: str) -> Reason:
    gpu = machine.gpu
    return Reason("hardware", "it needs a GPU" if gpu.arch.name == "cpu" else f"{gpu} {what}")


def _refusal(kernel: str, what: str, reasons: Sequence[Reason]) -> KernelError:
    return KernelError(f"--moe-backend {kernel} {what}: {_join(reasons)}. Use --moe-backend auto")


def _join(reasons: Sequence[Reason]) -> str:
    return "; ".join(map(str, reasons))


def _schemes(weights: Sequence[QuantWeight | None]) -> tuple[Scheme, ...]:
    return tuple(dict.fromkeys(weight.scheme for weight in weights if weight is not None))


def _numbers(version: str) -> tuple[int, ...]:
    """3.7.1+rocm7.2 as (3, 7, 1)."""
    return (*map(int, re.findall(r"\d+", version.split("+")[0])), 0, 0, 0)[:3]
