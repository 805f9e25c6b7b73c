"""Which kernel runs a layer or an operation, and why each faster one does not.

Selection is a pure function. The log, the errors and `nibble explain` all print its answer.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from nibble.configs import gpus
from nibble.kernels.dispatch.machine import Machine, aiter_switches, detect_gpu
from nibble.kernels.dispatch.objections import NEEDS_GPU
from nibble.kernels.dispatch.problem import Layer, Options, Reason, failure_key
from nibble.kernels.dispatch.registry import FP8, GEMMS, KERNELS, OPERATIONS, REFERENCE, Kernel
from nibble.kernels.gemm.fp8.layers import W8A8
from nibble.kernels.runtime.target import HOPPER, stand_in_for
from nibble.kernels.weight import Format, Scheme

MOE_BACKENDS = [kernel.name for kernel in GEMMS]
_ALIASES = {"emulation": "reference", "grouped_gemm": "dequant"}


class KernelError(ValueError):
    """The user's choice of kernels is misspelt, or cannot run."""


@dataclass(frozen=True)
class Choice:
    """The kernel for a GEMM layer, or for one other operation of the whole model."""

    subject: str  # What the choice is for, as the log words it.
    layer: Layer | None
    kernel: Kernel
    passed_over: dict[str, list[Reason]]  # The faster kernels, by name.
    fast_paths: tuple[Kernel, ...]  # Those of `kernel` that may run.
    fast_paths_passed_over: dict[str, list[Reason]]
    rounds_activations: bool = False  # Whether they are quantized as the checkpoint describes.

    @property
    def disabled(self) -> frozenset[str]:
        """The names of the kernel's fast paths that must not run."""
        return frozenset(k.name for k in self.kernel.fast_paths if k not in self.fast_paths)

    @property
    def reasons(self) -> dict[str, list[Reason]]:
        """Every kernel and fast path that was passed over, with all the objections to it."""
        return self.passed_over | self.fast_paths_passed_over

    @property
    def headline(self) -> str:
        unrounded = (
            self.layer and self.layer.has_quantized_activations and not self.rounds_activations
        )
        note = ", without rounding activations" if unrounded else ""
        if self.kernel.skips_small_batches:
            note = ", rounding activations except in small batches"
        return f"{self.subject} runs on {self.kernel.name}{note}"

    def __str__(self) -> str:
        """The line in the start-up log."""
        if self.reasons and all(NEEDS_GPU in reasons for reasons in self.reasons.values()):
            return f"{self.headline}, because the other kernels need a GPU [hardware]"
        kernels_by_reasons: dict[str, list[str]] = {}
        for kernel, reasons in self.reasons.items():
            if kernel in self.fast_paths_passed_over:  # What it does not take is left to `explain`.
                reasons = [r for r in reasons if r.cause not in ("checkpoint", "shape")]
            if reasons:
                kernels_by_reasons.setdefault(_join(reasons), []).append(kernel)
        notes = (f"Not {' or '.join(names)}: {why}" for why, names in kernels_by_reasons.items())
        return ". ".join([self.headline, *notes])


def read_options(
    moe_backend: str = "auto",
    disable_kernels: str = "",
    emulate_activations: bool = False,
    failed: Mapping[str, str] | None = None,
) -> Options:
    """Check the user's flags, and combine them with the environment's switches."""
    wanted = _ALIASES.get(moe_backend, moe_backend)
    if wanted not in ("auto", *MOE_BACKENDS):
        raise KernelError(f"--moe-backend {wanted} is not one of auto, {', '.join(MOE_BACKENDS)}")
    names = disable_kernels.replace(",", " ").replace("-", "_").split()
    disabled = frozenset(_ALIASES.get(name, name) for name in names)
    allowed = [name for name in KERNELS if name != REFERENCE.name]
    if unknown := sorted(disabled.difference(allowed)):
        raise KernelError(f"--disable-kernels {unknown[0]!r} is not one of {', '.join(allowed)}")
    return Options(wanted, emulate_activations, aiter_switches(), failed or {}, disabled)


def check_kernel_target(card: str, machine: Machine) -> None:
    """Raise KernelError unless the machine's GPU can stand in for the card of --kernel-target."""
    others = [name for name in gpus.CARDS if gpus.card(name).arch.name not in (HOPPER, "cpu")]
    if card not in others:
        raise KernelError(f"--kernel-target {card!r} is not one of {', '.join(others)}")
    if machine.gpu.arch.name != HOPPER:
        raise KernelError(
            f"--kernel-target needs a Hopper GPU, such as an H100, and this is {machine.gpu}. "
            "Leave it out, and the card gets its own kernels"
        )


def use_kernel_target(card: str | None, device: torch.device) -> None:
    """Apply --kernel-target to this process, before it builds any layer."""
    if card is not None:
        check_kernel_target(card, Machine(detect_gpu(device), ""))
    stand_in_for(card)


def choose_gemm(layer: Layer, machine: Machine, options: Options) -> Choice:
    """Pick the first GEMM kernel with no objection.

    --moe-backend binds the experts. Other layers take no kernel before it in the order, and may
    take a later one, since few checkpoints have them in the experts' scheme.
    """
    subject = f"{'Experts' if layer.routed else 'Linear layers'}: {layer.scheme}"
    choice = _choose(subject, GEMMS[0], layer, machine, options)
    if layer.routed and (reasons := choice.passed_over.get(options.wanted)):
        raise _refusal(options.wanted, f"cannot run {layer.scheme} experts", reasons)
    return choice


def choose_operation(first: Kernel, machine: Machine, options: Options) -> Choice:
    """Pick the kernel for one of `OPERATIONS`: its first choice, or else a fallback."""
    return _choose(OPERATIONS[first], first, None, machine, options)


def check_wanted(machine: Machine, options: Options) -> None:
    """Raise KernelError if the user's --moe-backend can run no checkpoint at all."""
    if options.wanted != "auto":
        kernel = KERNELS[options.wanted]
        scheme = Scheme(Format.MXFP4, 4 if kernel.rounds_activations else 16)
        easiest = Layer((W8A8 if kernel is FP8 else scheme,), True, 1024, 1024, "silu")
        if reasons := list(all_objections(kernel, easiest, machine, options)):
            raise _refusal(kernel.name, "cannot run", reasons)


def all_objections(
    kernel: Kernel, layer: Layer | None, machine: Machine, options: Options
) -> Iterator[Reason]:
    """Yield a kernel's own objections, then the user's, the self-check's and timing's."""
    yield from kernel.objections(layer, machine, options)
    if layer and options.wanted in (later.name for later in kernel.chain()[1:]):
        yield Reason("user", f"--moe-backend is {options.wanted}")
    if kernel.name in options.disabled:
        yield Reason("user", "--disable-kernels names it")
    if failure := options.failed.get(failure_key(kernel.name, layer)):
        yield Reason("self-check", failure)
    if finding := options.slower.get(failure_key(kernel.name, layer)):
        yield Reason("timing", finding)


def _choose(
    subject: str, first: Kernel, layer: Layer | None, machine: Machine, options: Options
) -> Choice:
    def judge(kernels: Sequence[Kernel]) -> Iterator[tuple[Kernel, list[Reason]]]:
        for kernel in kernels:
            if kernel.applies(layer, machine, options):
                yield kernel, list(all_objections(kernel, layer, machine, options))

    passed_over = {}
    for kernel, reasons in judge(first.chain()):
        if not reasons:  # Nothing objects to the reference, which ends every chain.
            break
        passed_over[kernel.name] = reasons
    fast_paths = dict(judge(kernel.fast_paths))
    rounds = options.emulate_activations if kernel is REFERENCE else kernel.rounds_activations
    return Choice(
        subject,
        layer,
        kernel,
        passed_over,
        tuple(path for path, reasons in fast_paths.items() if not reasons),
        {path.name: reasons for path, reasons in fast_paths.items() if reasons},
        rounds and layer is not None and layer.has_quantized_activations,
    )


def _refusal(kernel: str, what: str, reasons: Sequence[Reason]) -> KernelError:
    return KernelError(f"--moe-backend {kernel} {what}: {_join(reasons)}. Use --moe-backend auto")


def _join(reasons: Sequence[Reason]) -> str:
    return "; ".join(map(str, reasons))
