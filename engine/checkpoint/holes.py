"""Warns of holes: the stretches of zeros that an interrupted download leaves in a weight file.

Download tools give a file its full size first, so an unfinished one has a valid header. To find
its holes at no cost in I/O, each rank samples the bytes that it has just read. Only where those are
zero does it go back to the file, measure the whole stretch and judge it.

Intact checkpoints have zeros too: biases, zero points, padding, pruned rows or experts. But those
follow the tensors' structure, and a hole does not. The verdict is a heuristic, so it only warns.
"""

import logging
import math
import os
import re
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from nibble.engine.checkpoint.header import DTYPES, Entry, WeightFile

logger = logging.getLogger(__name__)

_MIN_HOLE_BYTES = 4096
_SCAN_BYTES = 1 << 16
_CHANCE = bytes(16)  # Dense weights have no run of this many zero bytes by chance.
_MAY_BE_ZERO = re.compile(r"(bias|zeros|zero_point|g_idx)$")


def is_matrix(entry: Entry) -> bool:
    """Whether a tensor holds weights or their scales, and so is not expected to be zero."""
    return len(entry.shape) > 1 and entry.dtype in DTYPES and not _MAY_BE_ZERO.search(entry.name)


def zero_blocks(data: np.ndarray) -> tuple[np.ndarray, int]:
    """The indices of the blocks of a byte array that are all zero, and the size of a block."""
    size = _MIN_HOLE_BYTES if len(data) >= 1 << 20 else 256
    blocks = data[: len(data) // size * size].view(np.uint64).reshape(-1, size // 8)
    candidates = np.flatnonzero(blocks[:, 0] == 0)
    return candidates[~blocks[candidates].any(axis=1)], size


def check_zeros(file: WeightFile, offset: int) -> None:
    """Warn, once for each file, if the zeros around a file offset are a hole."""
    if file.has_hole or offset in file.judged_zeros:
        return
    with file.path.open("rb", 0) as stream:
        descriptor = stream.fileno()
        file.judged_zeros = zeros = _zeros_around(descriptor, offset)
        if len(zeros) < _MIN_HOLE_BYTES:
            return
        matrices = _matrices_in(file.entries, zeros)
        file.has_hole = _spans_modules(matrices, zeros) or any(
            _cuts_a_row(descriptor, matrix, zeros) for matrix in matrices[:1] + matrices[-1:]
        )
    if file.has_hole:
        logger.warning(
            "%s looks damaged, as by an interrupted download: it has %s bytes of zeros from byte "
            "%s on, in %s%s. The model's output will be wrong. Download or copy the file again",
            file.path,
            f"{len(zeros):,}",
            f"{zeros.start:,}",
            matrices[0].name,
            f" and {len(matrices) - 1} more matrices" if matrices[1:] else "",
        )


def _zeros_around(descriptor: int, offset: int) -> range:
    """The file offsets of the unbroken stretch of zero bytes that includes `offset`."""
    start = stop = offset
    blank = bytes(_SCAN_BYTES)
    while (after := os.pread(descriptor, _SCAN_BYTES, stop)) == blank:
        stop += _SCAN_BYTES
    while (before := _read(descriptor, max(0, start - _SCAN_BYTES), start)) == blank:
        start -= _SCAN_BYTES
    start -= len(before) - len(before.rstrip(b"\0"))
    return range(start, stop + len(after) - len(after.lstrip(b"\0")))


def _matrices_in(entries: Sequence[Entry], zeros: range) -> list[Entry]:
    """The matrices that the zeros reach into by more than chance."""
    first, last = (
        bisect_right(entries, offset, key=lambda entry: entry.offset)
        for offset in (zeros.start, zeros.stop)
    )
    return [
        entry
        for entry in entries[max(0, first - 1) : last]
        if is_matrix(entry) and _overlap(entry, zeros) >= len(_CHANCE)
    ]


def _spans_modules(matrices: Sequence[Entry], zeros: range) -> bool:
    """Whether the zeros cover a whole matrix, and reach beyond one expert or attention block.

    Pruned experts may lie side by side, so a few of those, each matrix whole, do not count.
    """
    whole = [matrix for matrix in matrices if _overlap(matrix, zeros) == matrix.nbytes]
    parents = {matrix.name.rsplit(".", 2)[0] for matrix in matrices}
    only_experts = all(re.search(r"\.experts\.\d+$", parent) for parent in parents)
    pruned = only_experts and len(parents) <= 4 and len(whole) == len(matrices)
    return bool(whole) and len(parents) > 1 and not pruned


def _cuts_a_row(descriptor: int, matrix: Entry, zeros: range) -> bool:
    """Whether the zeros begin or end in the middle of a row, beside dense values.

    A matrix with padded columns or sparse rows has more zeros within two rows of such an edge.
    """
    # In a stack of experts [E, N, K], or gpt-oss's [E, N, K / 32, 16], a row is what follows N.
    row = math.prod(matrix.shape[2:] or matrix.shape[1:]) * DTYPES[matrix.dtype].itemsize
    start, stop = matrix.offset, matrix.offset + matrix.nbytes
    beside = []
    if zeros.start > start and (start - zeros.start) % row >= len(_CHANCE):
        beside.append(_read(descriptor, max(start, zeros.start - 2 * row), zeros.start))
    if zeros.stop < stop and (zeros.stop - start) % row >= len(_CHANCE):
        beside.append(_read(descriptor, zeros.stop, min(stop, zeros.stop + 2 * row)))
    return any(len(values) >= len(_CHANCE) and _CHANCE not in values for values in beside)


def _overlap(entry: Entry, zeros: range) -> int:
    return min(entry.offset + entry.nbytes, zeros.stop) - max(entry.offset, zeros.start)


def _read(descriptor: int, start: int, stop: int) -> bytes:
    return os.pread(descriptor, stop - start, start)
