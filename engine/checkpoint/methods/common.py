"""What the parsers share."""

from collections.abc import Mapping
from typing import Any

from nibble.engine.checkpoint.quant_config import PER_CHANNEL, QuantScheme
from nibble.kernels.weight import Format

Json = Mapping[str, Any]


class Unsupported(Exception):
    """A config asks for a feature that Nibble lacks. The message names the feature."""


def integer_format(bits: int) -> Format:
    if bits not in (4, 8):
        raise Unsupported(f"{bits}-bit quantization")
    return Format.INT4 if bits == 4 else Format.INT8


def checked_group_size(size: Any) -> int:
    if not isinstance(size, int) or (size < 1 and size != PER_CHANNEL):
        raise ValueError(f"a group size of {size!r} is neither a positive integer nor -1")
    return size


def block_fp8(block: Any) -> QuantScheme:
    """The scheme of FP8 weights with one scale for each `block`, given as rows and columns."""
    rows, columns = map(checked_group_size, block)
    return QuantScheme(Format.FP8, columns, rows)
