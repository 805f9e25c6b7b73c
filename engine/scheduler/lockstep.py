"""Keeps the schedulers of data-parallel replicas in lockstep.

Replicas that share experts meet in every MoE block, so all of them must run each step, with one
shape. Before a step, their schedulers exchange a few numbers over sockets. That happens while the
devices run the previous step, and reads nothing from them.

A replica without work runs an empty step, which is all padding. When no replica has work, no round
of votes is opened, and all of them sleep.
"""

from collections.abc import Callable, Sequence
from typing import Any

from nibble.engine.ipc import codec
from nibble.engine.ipc.channel import Channel
from nibble.engine.scheduler.draft_policy import DraftPolicy
from nibble.engine.scheduler.scheduler import Plan, Scheduler
from nibble.engine.scheduler.step import Shape, Step


class Lockstep:
    """One replica's side of the agreement.

    `peers` lead to the other replicas' schedulers. `bucket_of` gives a step's padded size.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        draft_policy: DraftPolicy | None,
        peers: Sequence[Channel],
        bucket_of: Callable[[Step], object],
    ) -> None:
        self.peers = peers
        self._scheduler, self._draft_policy, self._bucket_of = scheduler, draft_policy, bucket_of

    @property
    def is_awaited(self) -> bool:
        """Whether another replica has opened a round, and waits for this one's `schedule`."""
        return any(peer.poll() for peer in self.peers)

    def schedule(self, read_verify_step: Callable[[], None]) -> Plan | None:
        """Plan the next step together with the other replicas. Return None if none has any work.

        `read_verify_step` must give the scheduler the result of a verify step that is in flight.
        """
        plan = self._schedule_verify(self._draft_policy) if self._draft_policy else None
        if plan is None:
            read_verify_step()
            plan = self._scheduler.schedule_plain()
        shapes = [shape for shape in self._exchange(plan and plan.step.shape) if shape]
        if not shapes:
            return None
        plan = plan or Plan(Step(skips_draft_model=True))
        own = self._bucket_of(plan.step)
        plan.step.padded_to = Shape(
            max(shape.num_tokens for shape in shapes),
            max(shape.num_seqs for shape in shapes),
            all(shape.decode_only for shape in shapes),
        )
        plan.sets_pace = own == self._bucket_of(plan.step)
        return plan

    def _schedule_verify(self, policy: DraftPolicy) -> Plan | None:
        """Plan a verify step if every replica can. The one with the most sequences sets its count.

        A vote is a replica's sequences and the drafts that it wants, or None if it cannot verify.
        """
        seqs = self._scheduler.verify_candidates()
        ends = None if seqs is None else self._scheduler.room_to_verify(seqs)
        vote = None if ends is None else [len(ends), policy.choose(len(ends)) if ends else 0]
        votes = self._exchange(vote)
        if ends is None or None in votes:
            return None
        _, count = max(votes)
        return self._scheduler.schedule_verify(ends, count) if count else None

    def _exchange(self, vote: Any) -> list[Any]:
        """Return every replica's vote, in an order that differs between them."""
        data = codec.encode(vote)
        for peer in self.peers:
            peer.send_encoded(data)
        return [vote, *(peer.receive() for peer in self.peers)]
