"""What a checkpoint's config files say about its quantization, in one form for all exporters."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from nibble.engine.checkpoint.files import spellings
from nibble.kernels.weight import Format

WHOLE_ROW = -1


@dataclass(frozen=True)
class Spec:
    """How a config describes one module."""

    format: Format
    group_size: int = 0  # inputs that share a scale, or WHOLE_ROW; 0: one scale for the matrix
    block_rows: int = 1  # outputs that share a scale
    zero_points: bool = False
    act_order: bool = False
    activation_bits: int = 16
    static_input: bool = False  # activations are rounded with a stored scale


NVFP4, MXFP4 = Spec(Format.NVFP4, 16), Spec(Format.MXFP4, 32)


class Names:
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
        for name in spellings(module):
            while name:
                if name in self.whole or any(pattern.match(name) for pattern in self.patterns):
                    return True
                name = name.rpartition(".")[0]
        return False


@dataclass(frozen=True)
class Recipe:
    method: str  # empty for an unquantized checkpoint
    default: Spec | None = None
    rules: list[tuple[Names, Spec]] = field(default_factory=list)  # the first that matches holds
    excluded: Names = field(default_factory=Names)
    zeros_minus_one: bool = False  # GPTQ v1

    @cached_property
    def specs(self) -> list[Spec]:
        specs = [self.default, *(spec for _, spec in self.rules)]
        return [spec for spec in dict.fromkeys(specs) if spec]

    def declared(self, module: str) -> Spec | None:
        """By the config alone. Its lists are often wrong, so tensors overrule it."""
        return None if module in self.excluded else self._rule(module)

    def candidates(self, module: str, *formats: Format) -> list[Spec]:
        """For a module whose tensors show one of `formats`: the specs to try, likeliest first."""
        specs = [spec for spec in self.specs if spec.format in formats]
        if len(specs) > 1:
            own = self._rule(module)
            specs.sort(key=lambda spec: spec != own)
        return specs

    def _rule(self, module: str) -> Spec | None:
        return next((spec for names, spec in self.rules if module in names), self.default)
