"""Forks a process for each grammar. The first rank starts it with its first grammar.

It indexes the vocabulary once, so a fork is ready in milliseconds. The engine asks for one by
sending a socket. When the engine closes that socket the fork is killed, whatever it is doing. When
the engine has gone, so are the fork server and all its forks.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import traceback
from typing import Any, NoReturn

from nibble.engine.grammar import worker
from nibble.engine.grammar.messages import Exited
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import RequestFailure


class ForkServer:
    def __init__(self, control: socket.socket, tokenizer: Any) -> None:
        self._control, self._tokenizer = control, tokenizer
        self._channels: dict[int, Channel] = {}  # our copy of each fork's end, by pid
        self._pids: dict[int, int] = {}  # by descriptor, while the engine's end is open
        self._wakeups, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poll = select.poll()
        self._poll.register(control, select.POLLIN)
        self._poll.register(self._wakeups, select.POLLIN)

    def serve(self) -> None:
        """Run until the engine has gone."""
        while True:
            ready = dict(self._poll.poll())
            for descriptor in ready.keys() & self._pids.keys():
                self._poll.unregister(descriptor)
                os.kill(self._pids.pop(descriptor), signal.SIGKILL)
            if self._wakeups.fileno() in ready:
                self._wakeups.recv(4096)
                self._reap()
            if self._control.fileno() in ready:
                _, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
                if not descriptors:
                    return
                self._fork(Channel.inherit(descriptors[0]))

    def _fork(self, channel: Channel) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            channel.send(RequestFailure(f"no process could be started for it: {error}"))
            channel.close()
            return
        if not pid:
            self._become_worker(channel)
        self._channels[pid], self._pids[channel.socket.fileno()] = channel, pid
        self._poll.register(channel.socket, select.POLLHUP)

    def _become_worker(self, channel: Channel) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            own = channel.socket.fileno()
            os.closerange(3, own)
            os.closerange(own + 1, os.sysconf("SC_OPEN_MAX"))
            worker.run(channel, self._tokenizer)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        while self._channels and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            channel = self._channels.pop(ended[0])
            if self._pids.pop(channel.socket.fileno(), None):
                self._poll.unregister(channel.socket)
                channel.send(Exited(os.waitstatus_to_exitcode(ended[1])))
            channel.close()


def main() -> None:
    setup, control = Channel.inherit(int(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            tokenizer = worker.build_tokenizer(setup.receive())
            gc.freeze()  # or a collection in a fork would copy every page that it shares
            ForkServer(control, tokenizer).serve()
    except BaseException:
        traceback.print_exc()
    os.killpg(os.getpid(), signal.SIGKILL)  # it leads a process group of its own


if __name__ == "__main__":
    main()
