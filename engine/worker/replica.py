"""The engine of one data-parallel replica, whose first rank has a scheduler and a client."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import torch

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.distributed.mesh import Mesh
from nibble.engine.errors import EngineError
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.endpoints import Listener
from nibble.engine.scheduler.lockstep import Lockstep
from nibble.engine.scheduler.scheduler import Plan
from nibble.engine.worker.loop import Engine

CLIENT_LOST = "its connection to the first host's server broke"


class ReplicaEngine(Engine):
    """All ranks start up together. After that, a rank hears only from its replica's first rank.

    The client reaches the first replica as it does a single engine, and the others at the
    endpoints in `ready`. The replicas of a model without experts share nothing, and run freely.
    """

    def __init__(
        self,
        config: EngineConfig,
        ranks: Ranks,
        control: Control,
        device: torch.device,
        failed_kernels: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(config, ranks, control, device, failed_kernels=failed_kernels)
        replicas = Mesh.of(config).replicas
        firsts = [members[0] for members in replicas]
        self._control = control.split(replicas)
        self._first_rank = firsts[ranks.data.rank]

        in_lockstep = control.rank in firsts and self.runner.model.num_replicas > 1
        peers = control.link([rank for rank in firsts if in_lockstep and rank != control.rank])
        policy, bucket_of = self.scheduler.draft_policy, self.runner.buckets.of
        self._lockstep = Lockstep(self.scheduler, policy, peers, bucket_of) if peers else None

        self._listener = Listener(control.address) if control.rank in firsts[1:] else None
        endpoints = control.all_gather(self._listener and self._listener.endpoint)
        self.ready = replace(self.ready, other_replicas=[each for each in endpoints if each])

    def follow(self) -> None:
        """Follow the replica's first rank or, on that rank, wait for the client and serve it."""
        if self._listener is None:
            super().follow()
            return
        with closing(self._listener):
            (client,) = self._listener.accept(1).values()
        self.serve(client)
        # On a shutdown, this rank has been ended before its client's channel closes.
        raise EngineError(CLIENT_LOST)

    def _poll(self, channel: Channel, timeout: float | None) -> bool:
        peers = self._lockstep.peers if self._lockstep and timeout != 0 else ()
        return channel in Channel.poll_any([channel, *peers], timeout)

    def _schedule(self) -> Plan | None:
        if self._lockstep is None:
            return super()._schedule()
        # An empty step in flight counts as work. Otherwise this replica would wait for that step
        # before it votes on the next, and every device would idle in between.
        if not (self.has_work or self._lockstep.is_awaited):
            return None
        return self._lockstep.schedule(self._read_verify_step)

    def _read_verify_step(self) -> None:
        if self.scheduler.is_verifying:
            self._collect()
