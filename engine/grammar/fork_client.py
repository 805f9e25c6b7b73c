"""Starts the fork server from the engine's process, and asks it for grammar processes."""

import contextlib
import socket
import subprocess
import sys
import weakref

from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import GrammarVocabulary


class ForkClient:
    """Owns the fork server's process, which ends with this object or with our process."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        (setup, their_setup), (control, their_control) = socket.socketpair(), socket.socketpair()
        with their_setup, their_control:
            descriptors = [their_setup.fileno(), their_control.fileno()]
            module = "nibble.engine.grammar.fork_server"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._setup, self._control = Channel(setup), control
        control.setblocking(False)
        self._setup.send(vocabulary)
        weakref.finalize(self, hang_up, setup, control)

    def fork(self) -> Channel:
        """Return a channel to a new grammar process, which `hang_up` stops."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"f"], [theirs.fileno()])
        return Channel(ours)


def hang_up(*sockets: socket.socket) -> None:
    """Close sockets at once. Channel.close would first wait for what has yet to be sent."""
    for sock in sockets:
        with sock, contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
