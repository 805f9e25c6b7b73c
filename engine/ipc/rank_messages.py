"""The messages between ranks and their supervisor, and between the hosts' supervisors."""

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
    address: str  # this host's IP address, as the other hosts reach it
    master_address: str  # host 0's
    failed_kernels: dict[str, str]  # those that failed in earlier starts, with the reasons


@message
@dataclass(frozen=True)
class Heartbeat:
    """A rank's periodic sign of life, which also says what it is doing."""

    rank: int
    section: int | None = None  # constant within one `Control.watched` section; None outside
    location: str = ""  # the function that its main thread is in
    startup_step: str = ""  # names the section, if it is one of start-up


@message
@dataclass(frozen=True)
class Fault:
    """A rank has failed. `reason` is the message for the user."""

    reason: str
    # Set for an unexpected exception, which may only be a symptom of another rank's death.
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
    """The first message on a connection to host 0: one for a host, then one for each rank."""

    node_rank: int
    rank: int | None
    options_json: str


@message
@dataclass(frozen=True)
class Start:
    """Every host has joined."""

    num_first_ranks: int = 1  # on host 0


@message
@dataclass(frozen=True)
class Stop:
    """The sender is shutting down, after a failure or, with None, on request."""

    failure: str | None


@message
@dataclass(frozen=True)
class Restart:
    """Sent instead of Stop: all hosts join again, and start new ranks without these kernels."""

    failed_kernels: dict[str, str]
