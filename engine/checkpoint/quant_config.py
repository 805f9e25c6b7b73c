"""`QuantConfig`: what a checkpoint's config says of its quantization, for any exporter."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch

from nibble.engine.checkpoint.files import aliases
from nibble.kernels.weight import Format

PER_CHANNEL = -1  # the group size that means one scale for each output channel


@dataclass(frozen=True)
class QuantScheme:
    """How the config says that one module is quantized."""

    format: Format
    group_size: int = 0  # the inputs that share a scale, or PER_CHANNEL, or 0 for per tensor
    block_rows: int = 1  # the outputs that share a scale
    zero_points: bool = False
    act_order: bool = False
    signed: bool = False  # int4 codes and zero points are stored in two's complement
    scale_dtype: torch.dtype | None = None  # of integers, where that is known not to be the model's
    activation_bits: int = 16
    static_input: bool = False  # activations are quantized with a stored scale


NVFP4, MXFP4 = QuantScheme(Format.NVFP4, 16), QuantScheme(Format.MXFP4, 32)
MXFP8 = QuantScheme(Format.FP8, 32)  # Its scales are powers of two, which are read as bfloat16.


class ModulePatterns:
    """A set of modules, given by exact names, globs and `re:` patterns.

    A module is in the set if it or one of its parents matches.
    """

    def __init__(self, patterns: Iterable[str] | None = None) -> None:
        self.exact: set[str] = set()
        self.patterns: list[re.Pattern[str]] = []
        for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
            if _is_exact(pattern):
                self.exact.add(pattern)
            elif pattern.startswith("re:"):
                self.patterns.append(re.compile(pattern[3:]))
            else:
                self.patterns.append(re.compile(fnmatch.translate(pattern)))

    def __contains__(self, module: str) -> bool:
        for name in aliases(module):
            while name:
                if name in self.exact or any(pattern.match(name) for pattern in self.patterns):
                    return True
                name = name.rpartition(".")[0]
        return False


Rule = tuple[ModulePatterns, QuantScheme]


def group_rules(schemes: Iterable[tuple[str, QuantScheme]]) -> list[Rule]:
    """Turn pairs of a module pattern and its scheme into few rules.

    A config may name 100,000 modules. Exact names come first, as one set for each scheme, and the
    other patterns keep their order.
    """
    exact: dict[QuantScheme, list[str]] = {}
    others = []
    for pattern, scheme in schemes:
        if _is_exact(pattern):
            exact.setdefault(scheme, []).append(pattern)
        else:
            others.append((ModulePatterns([pattern]), scheme))
    return [*((ModulePatterns(names), scheme) for scheme, names in exact.items()), *others]


def _is_exact(pattern: str) -> bool:
    return not (pattern.startswith("re:") or "*" in pattern or "?" in pattern)


@dataclass(frozen=True)
class QuantConfig:
    """A parsed `quantization_config`."""

    method: str  # empty for an unquantized checkpoint
    default: QuantScheme | None = None
    rules: list[Rule] = field(default_factory=list)  # the first match wins
    excluded: ModulePatterns = field(default_factory=ModulePatterns)
    zeros_minus_one: bool = False  # zero points are stored less one, as in GPTQ v1
    awq_order: bool = False  # a word holds eight int4 values in AWQ's order

    @cached_property
    def schemes(self) -> list[QuantScheme]:
        """Every distinct scheme that the config declares."""
        schemes = [self.default, *(scheme for _, scheme in self.rules)]
        return [scheme for scheme in dict.fromkeys(schemes) if scheme]

    def declared(self, module: str) -> QuantScheme | None:
        """The module's scheme by the config alone, or None if it is unquantized.

        Exclusion lists are often wrong, so this is for when there are no tensors to look at.
        """
        return None if module in self.excluded else self._rule(module)

    def candidates(self, module: str, *formats: Format) -> list[QuantScheme]:
        """The declared schemes of these formats, with the module's own first."""
        schemes = [scheme for scheme in self.schemes if scheme.format in formats]
        if len(schemes) > 1:
            own = self._rule(module)
            schemes.sort(key=lambda scheme: scheme != own)
        return schemes

    def _rule(self, module: str) -> QuantScheme | None:
        return next((scheme for names, scheme in self.rules if module in names), self.default)
