"""What ranks and their supervisors tell each other."""

from dataclasses import dataclass, field

from nibble.engine.ipc.codec import message


@message
@dataclass(frozen=True)
class Launch:
    """A rank's first message. The descriptors are sockets that it has inherited."""

    config_json: str
    rank: int
    parent_pid: int
    log_level: int
    client_descriptor: int | None  # only on rank 0
    peer_descriptors: list[int]
    address: str  # this host's, as the others reach it
    first_address: str  # that of rank 0's host
    failed_kernels: dict[str, str]  # in earlier starts, and how


@message
@dataclass(frozen=True)
class Pulse:
    """A rank is alive."""

    rank: int
    task: int | None = None  # see Control.task
    place: str = ""  # the function that it is in


@message
@dataclass(frozen=True)
class Fault:
    reason: str
    # Set for an unforeseen exception, which may be a mere echo of another rank's death.
    traceback: str | None = None
    # The kernels to blame, each with what went wrong. The ranks can start again without them.
    failed_kernels: dict[str, str] = field(default_factory=dict)


@message
@dataclass(frozen=True)
class Suspect:
    """Until the next of these, the rank's death is this kernel's fault."""

    kernel: str | None
    advice: str = ""


@message
@dataclass(frozen=True)
class Hello:
    """Opens each connection to the first host: one for a host, then one for each of its ranks."""

    node_rank: int
    rank: int | None
    options_json: str


@message
@dataclass(frozen=True)
class Start:
    """Every host has joined."""


@message
@dataclass(frozen=True)
class Stop:
    """The first host's last word to the others."""

    failure: str | None


@message
@dataclass(frozen=True)
class Restart:
    """Instead of Stop: all hosts join again, and start new ranks that do without these kernels."""

    failed_kernels: dict[str, str]
