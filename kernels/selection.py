"""Which kernel runs a weight, and why another does not. The log and errors print this answer."""

from dataclasses import dataclass
from typing import Literal

from nibble.kernels.weight import Scheme

KERNELS = ("dequant", "reference")  # in order of preference
ALIASES = {"emulation": "reference"}


@dataclass(frozen=True)
class Reason:
    cause: Literal["hardware", "user"]
    detail: str


@dataclass(frozen=True)
class Choice:
    scheme: Scheme
    kernel: str
    passed_over: dict[str, list[Reason]]

    def __str__(self) -> str:
        notes = [f"not {k}: {r.detail}" for k, reasons in self.passed_over.items() for r in reasons]
        if self.scheme.activation_bits < 16:
            notes.insert(0, "activations are not rounded")
        return f"{self.scheme} runs on {self.kernel}" + (f" ({'; '.join(notes)})" if notes else "")


class KernelError(ValueError):
    """The kernel that the user asked for cannot run."""


def choose_kernel(scheme: Scheme, has_gpu: bool, wanted: str = "auto") -> Choice:
    wanted = ALIASES.get(wanted, wanted)
    if wanted not in ("auto", *KERNELS):
        raise KernelError(f"--moe-backend {wanted} is not one of auto, {', '.join(KERNELS)}")
    reasons = []
    if not has_gpu:
        reasons.append(Reason("hardware", "it needs a GPU"))
    if wanted == "reference":
        reasons.append(Reason("user", "--moe-backend is reference"))
    if not reasons:
        return Choice(scheme, "dequant", {})
    if wanted == "dequant":
        raise KernelError(f"--moe-backend dequant cannot run: {reasons[0].detail}. Use auto")
    return Choice(scheme, "reference", {"dequant": reasons})
