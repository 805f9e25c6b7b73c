"""A replica without a model: at a fixed pace, it gives each request the same token again."""

import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.endpoints import Listener
from nibble.engine.ipc.protocol import Abort, EngineOutputs, PackedSubmit, Ready, SchedulerStats
from nibble.engine.ipc.rank_messages import Launch
from nibble.engine.launcher.process import EngineProcess
from nibble.engine.worker import main


class StubReplica:
    """`hf_overrides` has its `token`, its `step_seconds` and the `vocab_size`."""

    def __init__(self, config: EngineConfig, control: Control, launch: Launch) -> None:
        self._script = config.hf_overrides
        self._listener = Listener(control.address) if control.rank else None
        endpoints = control.all_gather(self._listener and self._listener.endpoint)
        ready = Ready(8192, self._script["vocab_size"], 256, 1 << 16, 16, "cpu", 0)
        self.ready = replace(ready, other_replicas=endpoints[1:])

    def follow(self) -> None:
        assert self._listener
        self.serve(self._listener.accept(1)[0])

    def serve(self, channel: Channel) -> None:
        remaining: dict[int, int] = {}  # each request's tokens
        tokens, due = [self._script["token"]], time.monotonic()
        while True:
            due = max(due + self._script["step_seconds"], time.monotonic())
            scheduled: dict[int, int] = {}
            while channel.poll(max(0, due - time.monotonic()) if remaining else None):
                match message := channel.receive():
                    case PackedSubmit():
                        for request in message.unpack().requests:
                            remaining[request.id] = request.sampling.max_tokens
                            scheduled[request.id] = 0
                    case Abort(ids):
                        for request_id in ids:
                            remaining.pop(request_id, None)
            generated = dict.fromkeys(remaining, tokens)
            finished = {id_: "length" for id_, left in remaining.items() if left == 1}
            remaining = {id_: left - 1 for id_, left in remaining.items() if left > 1}
            stats = SchedulerStats(len(remaining))
            channel.send(EngineOutputs(stats, scheduled, generated, finished=finished))


def serve() -> None:
    """Run `nibble serve` with the command line's flags, and these stubs as its ranks."""
    from nibble.server.cli.main import main as nibble

    sys.path.append(str(Path(__file__).parent))
    stubs = partial(EngineProcess, module=Path(__file__).stem)
    with mock.patch("nibble.engine.frontend.replicas.EngineProcess", stubs):
        sys.exit(nibble(["serve", *sys.argv[1:]]))


if __name__ == "__main__":
    main.main(StubReplica)
