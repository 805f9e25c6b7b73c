"""Indexes a checkpoint's safetensors files, and reads slices of many tensors at once.

The safetensors library would map whole files and return one tensor a call. Reading from the
offsets instead fills a stack of experts in place and keeps the files out of the process's memory.
"""

import math
import mmap
import os
from bisect import bisect_left
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nibble.engine.checkpoint import holes
from nibble.engine.checkpoint.files import (
    INDEX_FILE,
    is_mtp,
    is_text,
    mtp_layers,
    read_index,
    text_name,
    weight_files,
)
from nibble.engine.checkpoint.header import DTYPES, Entry, read_header
from nibble.engine.errors import CheckpointError

ALL = slice(None)
HOST = torch.device("cpu")

_CHUNK_BYTES = 2 << 20  # the most that a thread reads at once, and the least that gets a thread
_STAGING_BYTES = 64 << 20


class Module(NamedTuple):
    """A module's name and its tensors, keyed by the last part of their names."""

    name: str
    tensors: dict[str, Entry]


class Checkpoint:
    """An index of the text model's tensors in a folder, or of the `mtp` layers', by `text_name`."""

    def __init__(self, folder: Path, mtp: bool = False) -> None:
        self.index = read_index(folder, mtp)
        self.files = weight_files(folder, self.index)
        self.entries: dict[str, Entry] = {}
        mtp_indices, is_wanted = mtp_layers(folder), is_mtp if mtp else is_text
        for path in self.files:
            for entry in read_header(path):
                if entry.name in self.index or is_wanted(entry.name, mtp_indices):
                    self._add(entry)
        self._modules: dict[str, dict[str, Entry]] = {}
        for name, entry in self.entries.items():
            module, _, last = name.rpartition(".")
            self._modules.setdefault(module, {})[last] = entry
        self._sorted = sorted(self._modules)

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise self.missing(name)
        return self.entries[name]

    def module(self, name: str) -> Module:
        return Module(name, self._modules.get(name, {}))

    def modules_under(self, name: str) -> list[Module]:
        """The module itself, if it has tensors, and all the modules that it contains."""
        first, last = (bisect_left(self._sorted, name + mark) for mark in "./")
        names = [name] if name in self._modules else []
        return [self.module(inner) for inner in names + self._sorted[first:last]]

    def missing(self, name: str) -> CheckpointError:
        """The error for an absent tensor. It names the file that should hold the tensor."""
        own = text_name(name)
        listed = [file for key, file in self.index.items() if text_name(key) == own]
        name = next((key for key in self.index if text_name(key) == own), name)
        beside = [entry.path for entry in self.module(own.rpartition(".")[0]).tensors.values()]
        paths = [path for path in self.files if path.name in listed] or beside[:1] or self.files
        where = paths[0] if len(paths) == 1 else f"{paths[0]} and the other {len(paths) - 1} files"
        return CheckpointError(f"{name} is missing from {where}")

    def _add(self, entry: Entry) -> None:
        name = text_name(entry.name)
        other = self.entries.get(name)
        if other is None or self.index.get(entry.name) == entry.path.name:
            self.entries[name] = entry
        elif entry.name not in self.index:
            raise entry.error(f"is also in {other.path.name}; remove the file that does not belong")


def holds_mtp(folder: Path) -> bool:
    """Whether a model has MTP layers. Many exports drop them, whatever their config.json says."""
    if (folder / INDEX_FILE).exists():
        return bool(read_index(folder, mtp=True))
    return bool(Checkpoint(folder, mtp=True).entries)


_Chunk = tuple[Entry, int, int]  # consecutive rows of an entry: their file offset and their number


def read(
    entries: Sequence[Entry], rows: slice = ALL, columns: slice = ALL, device: torch.device = HOST
) -> Tensor:
    """Read `tensor[rows, columns]` of each entry, stacked. All have one dtype and shape."""
    shape, dtype = entries[0].shape, DTYPES[entries[0].dtype]
    height, width = (*shape, 1, 1)[:2]
    row_range, column_range = range(height)[rows], range(width)[columns]
    cell_bytes = math.prod(shape[2:]) * dtype.itemsize
    sliced = (len(row_range), len(column_range))[: len(shape)] + shape[2:]
    out = torch.empty(len(entries), *sliced, dtype=dtype, device=device)
    if not out.numel():
        return out
    out_rows = out.view(-1).view(torch.uint8).view(len(entries) * len(row_range), -1)
    step = max(1, _CHUNK_BYTES // out_rows.shape[1])
    spans = [
        ((top * width + column_range.start) * cell_bytes, min(step, row_range.stop - top))
        for top in row_range[::step]
    ]
    chunks = [(entry, entry.offset + skip, count) for entry in entries for skip, count in spans]
    (_fill if out.is_cpu else _fill_staged)(chunks, width * cell_bytes, out_rows)
    return out


def _fill_staged(chunks: Sequence[_Chunk], stride: int, out_rows: Tensor) -> None:
    """Fill a device tensor through pinned buffers, copying one while the next is read.

    torch reuses its pinned memory, which spares the page faults of a new buffer and the driver's
    own copy.
    """
    count, done = max(1, _STAGING_BYTES // (chunks[0][2] * out_rows.shape[1])), 0
    for first in range(0, len(chunks), count):
        piece = chunks[first : first + count]
        shape = sum(height for *_, height in piece), out_rows.shape[1]
        staged = torch.empty(shape, dtype=torch.uint8, pin_memory=out_rows.is_cuda)
        _fill(piece, stride, staged)
        out_rows[done : done + len(staged)].copy_(staged, non_blocking=True)
        done += len(staged)


def _fill(chunks: Sequence[_Chunk], stride: int, out_rows: Tensor) -> None:
    """Fill a host tensor from rows that lie `stride` bytes apart, on several threads if it pays."""
    target, width = out_rows.numpy().reshape(-1).data, out_rows.shape[1]
    ends = list(accumulate(height * width for _, _, height in chunks))
    jobs = list(zip(chunks, ends, strict=True))
    copy = _copy if width == stride else partial(_copy_strided, width, stride)
    with ExitStack() as stack:
        paths = {entry.path for entry, _, _ in chunks}
        files = {path: stack.enter_context(path.open("rb", 0)).fileno() for path in paths}

        def fill(share: list[tuple[_Chunk, int]]) -> None:
            for (entry, offset, height), end in share:
                if not copy(files[entry.path], offset, target[end - height * width : end]):
                    raise entry.error("is cut short: the file changed while it was read")

        threads = min(torch.get_num_threads(), 8, len(chunks), out_rows.nbytes // _CHUNK_BYTES)
        if threads > 1:
            pool = stack.enter_context(ThreadPoolExecutor(threads))
            list(pool.map(fill, [jobs[i::threads] for i in range(threads)]))
        else:
            fill(jobs)
    if holes.is_matrix(chunks[0][0]):
        _check_for_holes(chunks, ends, stride, out_rows.numpy())


def _check_for_holes(
    chunks: Sequence[_Chunk], ends: list[int], stride: int, out_rows: np.ndarray
) -> None:
    """Have each stretch of zeros in what was read judged. `ends` is where each chunk ends in it."""
    blocks, size = holes.zero_blocks(out_rows.reshape(-1))
    if not len(blocks):
        return
    positions, width = blocks * size + size // 2, out_rows.shape[1]
    owners = np.searchsorted(ends, positions, side="right")
    firsts = (np.diff(blocks, prepend=-2) > 1) | (np.diff(owners, prepend=-1) > 0)
    for position, owner in zip(positions[firsts].tolist(), owners[firsts].tolist(), strict=True):
        entry, offset, height = chunks[owner]
        row, column = divmod(position - (ends[owner] - height * width), width)
        holes.check_zeros(entry.file, offset + row * stride + column)


def _copy(file: int, offset: int, target: memoryview) -> bool:
    """Fill `target` from a file offset. Return False if the file ends first."""
    while 0 < (count := os.preadv(file, [target], offset)) < len(target):
        target, offset = target[count:], offset + count
    return count > 0


def _copy_strided(width: int, stride: int, file: int, offset: int, target: memoryview) -> bool:
    """Like `_copy`, but from rows of `width` bytes that lie `stride` bytes apart."""
    height = len(target) // width
    lead = offset % mmap.ALLOCATIONGRANULARITY
    length = lead + (height - 1) * stride + width
    try:
        mapped = mmap.mmap(file, length, access=mmap.ACCESS_READ, offset=offset - lead)
    except ValueError:
        return False
    with mapped:
        rows = np.asarray(target).reshape(height, width)
        rows[:] = np.ndarray(rows.shape, np.uint8, mapped, lead, (stride, 1))
    return True
