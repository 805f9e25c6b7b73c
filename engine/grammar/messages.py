"""The messages between the engine and a grammar's process.

The engine sends `Compile`, and then any number of `Advance`. The process answers each with `Mask`s,
in order. A protocol.RequestFailure or `Exited` is the last message that the engine reads.
"""

from dataclasses import dataclass

from nibble.engine.ipc.codec import message


@message
@dataclass(frozen=True)
class Compile:
    """Compile a grammar, and send the mask for its first token."""

    source: str
    deadline_seconds: float  # of CPU time, for the compilation and for each mask


@message
@dataclass(frozen=True)
class Advance:
    """Move each sequence past its tokens and send its next mask. A new id starts at the start."""

    tokens: dict[int, list[int]]  # by request id
    released: list[int]  # sequences that have ended


@message
@dataclass(frozen=True)
class Mask:
    """The tokens that may come next. The bit after the vocabulary's last says "the end"."""

    bits: bytes | None  # little-endian; None if the output is complete
    seconds: float  # of CPU time that it took
    memory_bytes: int  # by which the process has grown


@message
@dataclass(frozen=True)
class Exited:
    """The fork server's report that the process has ended."""

    code: int  # negative for a signal
