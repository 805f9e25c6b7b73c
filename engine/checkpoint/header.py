"""Reads and validates a safetensors file's header, which says where each tensor lies."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from nibble.engine.errors import CheckpointError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
FLOATS = ("BF16", "F16", "F32", "F64")

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(eq=False)
class WeightFile:
    """A safetensors file, and what `holes.check_zeros` has learnt of it."""

    path: Path
    entries: list["Entry"] = field(default_factory=list, repr=False)  # in the order of their data
    judged_zeros: range = range(0)  # the last stretch of zeros that was looked at
    has_hole: bool = False


class Entry(NamedTuple):
    """One tensor's entry in a safetensors header. `name` is as in the file, for messages."""

    name: str
    file: WeightFile
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def part(self, index: int) -> "Entry":
        """The entry of `tensor[index]`."""
        offset = self.offset + index * (self.nbytes // self.shape[0])
        return self._replace(shape=self.shape[1:], offset=offset)

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.name} in {self.path} {problem}")

    def expect(self, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> None:
        """Raise unless the tensor has one of these dtypes and one of these shapes."""
        if self.dtype not in dtypes:
            raise self.error(f"has dtype {self.dtype}, but must be {' or '.join(dtypes)}")
        if self.shape not in shapes:
            raise self.error(
                f"has shape {list(self.shape)}, but the config implies {list(shapes[0])}"
            )


def read_header(path: Path) -> list[Entry]:
    """The file's tensors. It raises if the file is short, damaged or not safetensors at all."""
    file = WeightFile(path)
    file.entries = sorted(_entries(file), key=lambda entry: entry.offset)
    return file.entries


def _entries(file: WeightFile) -> Iterator[Entry]:
    path = file.path
    again = "Download or copy it again"
    try:
        size = path.stat().st_size
        with path.open("rb") as stream:
            opening = stream.read(8)
            start = 8 + int.from_bytes(opening, "little")
            text = stream.read(start - 8) if start <= min(size, _MAX_HEADER_BYTES) else b""
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    if opening == b"version ":
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    if size < start <= _MAX_HEADER_BYTES:
        raise CheckpointError(f"{path} is truncated: it ends within its header. {again}")
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        needed = start + max((info["data_offsets"][1] for info in header.values()), default=0)
        if size < needed:
            raise CheckpointError(f"{path} is truncated: {size:,} of {needed:,} bytes. {again}")
        for name, info in header.items():
            first, last = info["data_offsets"]
            entry = Entry(name, file, info["dtype"], tuple(info["shape"]), start + first)
            if first < 0 or (entry.dtype in DTYPES and entry.nbytes != last - first):
                raise entry.error(f"has a size that does not fit its shape. {again}")
            yield entry
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CheckpointError(f"{path} is damaged or is not a safetensors file. {again}") from None
