"""What a checkpoint's config files say about its quantization, in one form for all exporters."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from nibble.engine.checkpoint.files import aliases
from nibble.kernels.weight import Format

PER_CHANNEL = -1


@dataclass(frozen=True)
class QuantScheme:
    """How a config describes one module."""

    format: Format
    group_size: int = 0  # inputs that share a scale, or WHOLE_ROW; 0: one scale for the matrix
    block_rows: int = 1  # outputs that share a scale
    zero_points: bool = False
    act_order: bool = False
    activation_bits: int = 16
    static_input: bool = False  # activations are rounded with a stored scale


NVFP4, MXFP4 = QuantScheme(Format.NVFP4, 16), QuantScheme(Format.MXFP4, 32)


class ModulePatterns:
    """A set of modules: whole names, globs and `re:` patterns. Each covers what it contains."""

    def __init__(self, patterns: Iterable[str] | None = None) -> None:
        self.whole: set[str] = set()
        self.patterns: list[re.Pattern[str]] = []
        for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
            if pattern.startswith("re:"):
                self.patterns.append(re.compile(pattern[3:]))
            elif "*" in pattern or "?" in pattern:
                self.patterns.append(re.compile(fnmatch.translate(pattern)))
            else:
                self.whole.add(pattern)

    def __contains__(self, module: str) -> bool:
        for name in aliases(module):
            while name:
                if name in self.whole or any(pattern.match(name) for pattern in self.patterns):
                    return True
                name = name.rpartition(".")[0]
        return False


@dataclass(frozen=True)
class QuantConfig:
    method: str  # empty for an unquantized checkpoint
    default: QuantScheme | None = None
    rules: list[tuple[ModulePatterns, QuantScheme]] = field(
        default_factory=list
    )  # the first that matches holds
    excluded: ModulePatterns = field(default_factory=ModulePatterns)
    zeros_minus_one: bool = False  # GPTQ v1

    @cached_property
    def schemes(self) -> list[QuantScheme]:
        schemes = [self.default, *(scheme for _, scheme in self.rules)]
        return [scheme for scheme in dict.fromkeys(schemes) if scheme]

    def declared(self, module: str) -> QuantScheme | None:
        """By the config alone. Its lists are often wrong, so tensors overrule it."""
        return None if module in self.excluded else self._rule(module)

    def candidates(self, module: str, *formats: Format) -> list[QuantScheme]:
        """For a module whose tensors show one of `formats`: the specs to try, likeliest first."""
        schemes = [scheme for scheme in self.schemes if scheme.format in formats]
        if len(schemes) > 1:
            own = self._rule(module)
            schemes.sort(key=lambda scheme: scheme != own)
        return schemes

    def _rule(self, module: str) -> QuantScheme | None:
        return next((scheme for names, scheme in self.rules if module in names), self.default)
