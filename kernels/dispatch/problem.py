"""The inputs of kernel selection: what is to be computed, and what the user has asked for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import torch

from nibble.kernels.gemm.dequant import sm90_gemv, sm90_persistent_gemm
from nibble.kernels.gemm.dequant.layout import is_mxfp8
from nibble.kernels.gemm.fp8 import activations, sm90_gemm
from nibble.kernels.gemm.fp8.layers import W8A8
from nibble.kernels.specs import FeedForward
from nibble.kernels.weight import QuantWeight, Scheme

Cause = Literal["hardware", "checkpoint", "shape", "missing", "user", "self-check", "timing"]


@dataclass(frozen=True)
class Reason:
    """One objection to a kernel."""

    cause: Cause
    detail: str

    def __str__(self) -> str:
        return f"{self.detail} [{self.cause}]"


@dataclass(frozen=True)
class Layer:
    """What selection needs to know of a linear layer, an MLP or one rank's experts."""

    schemes: tuple[Scheme, ...]  # The distinct schemes of its projections.
    routed: bool = False
    hidden: int = 0
    width: int = 0
    activation: str | None = None
    biased: bool = False
    dtype: torch.dtype = torch.bfloat16
    # Why each of Hopper's CUDA kernels takes none of its projections, if that is so.
    against_sm90_gemm: tuple[Reason, ...] = ()
    against_sm90_gemv: tuple[Reason, ...] = ()
    # What the shapes of its W8A8 projections have against `fp8`, and against its Hopper GEMM.
    against_fp8: tuple[Reason, ...] = ()
    against_sm90_fp8_gemm: tuple[Reason, ...] = ()
    sm90_mxfp8: bool = False  # Its W8A8 projections are all MXFP8 that Hopper's W8A16 GEMM takes.

    @classmethod
    def linear(cls, weights: Sequence[QuantWeight], dtype: torch.dtype) -> "Layer":
        sizes = weights[0].k, sum(weight.n for weight in weights)
        return cls(_schemes(weights), False, *sizes, dtype=dtype, **_objections(weights, dtype))

    @classmethod
    def feed_forward(cls, spec: FeedForward, routed: bool, dtype: torch.dtype) -> "Layer":
        weights, sizes = weights_of(spec), (spec.up.k, spec.up.n)
        biased = any(bias is not None for bias in (spec.gate_bias, spec.up_bias, spec.down_bias))
        name, against = spec.activation.name, _objections(weights, dtype)
        return cls(_schemes(weights), routed, *sizes, name, biased, dtype, **against)

    @property
    def scheme(self) -> str:
        return " + ".join(map(str, self.schemes))

    @property
    def has_quantized_activations(self) -> bool:
        """Whether its checkpoint was made for quantized activations."""
        return any(scheme.activation_bits < 16 for scheme in self.schemes)

    @property
    def kind(self) -> str:
        """The layers that lose a kernel together when it fails on one of them.

        Sizes are left out, because ranks with uneven shards must agree on it.
        """
        return f"{self.scheme} {'experts' if self.routed else 'linear layers'}"


@dataclass(frozen=True)
class Options:
    """The user's choices, and what the self-check has found in earlier attempts to start."""

    wanted: str = "auto"  # --moe-backend
    emulate_activations: bool = False
    aiter_off: tuple[str, ...] = ()  # The environment's settings that turn AITER off.
    failed: Mapping[str, str] = field(default_factory=dict)  # What went wrong, by `failure_key`.
    disabled: frozenset[str] = frozenset()  # --disable-kernels
    slower: Mapping[str, str] = field(default_factory=dict)  # What timing found, by `failure_key`.

    @property
    def allows_aiter(self) -> bool:
        """Whether AITER may still be chosen. If not, it is never imported."""
        has_failed = any(key.split()[0] == "aiter" for key in self.failed)
        is_off = self.aiter_off or "aiter" in self.disabled
        return self.wanted in ("auto", "aiter") and not is_off and not has_failed


def failure_key(kernel: str, layer: Layer | None) -> str:
    """Name a failure. A GEMM fails for one kind of layer, and any other kernel for the model."""
    return f"{kernel} for {layer.kind}" if layer else kernel


def weights_of(spec: FeedForward) -> list[QuantWeight]:
    return [weight for weight in (spec.gate, spec.up, spec.down) if weight is not None]


def _schemes(weights: Sequence[QuantWeight]) -> tuple[Scheme, ...]:
    return tuple(dict.fromkeys(weight.scheme for weight in weights))


def _objections(weights: Sequence[QuantWeight], dtype: torch.dtype) -> dict[str, Any]:
    """A layer's `against_` fields, and `sm90_mxfp8`.

    `fp8` must take every W8A8 projection. A fast path has no objection if it takes one.
    """
    w8a8 = [weight for weight in weights if weight.scheme == W8A8]
    against: dict[str, Any] = {"against_fp8": _reasons(map(activations.unsupported, w8a8))}
    against["sm90_mxfp8"] = bool(w8a8) and all(
        is_mxfp8(weight) and not sm90_persistent_gemm.unsupported(weight, dtype) for weight in w8a8
    )
    for name, kernel, candidates in (
        ("against_sm90_gemm", sm90_persistent_gemm, weights),
        ("against_sm90_gemv", sm90_gemv, weights),
        ("against_sm90_fp8_gemm", sm90_gemm, w8a8),
    ):
        found = [kernel.unsupported(weight, dtype) for weight in candidates]
        against[name] = _reasons(found) if all(found) else ()
    return against


def _reasons(found: Iterable[list[tuple[str, str]]]) -> tuple[Reason, ...]:
    """The distinct reasons among each weight's causes and clauses."""
    return tuple(dict.fromkeys(Reason(cast(Cause, c), text) for each in found for c, text in each))
