"""Detects from the ranks' heartbeats that the engine hangs, and says where."""

from dataclasses import dataclass

from nibble.engine.ipc.rank_messages import Heartbeat

HEARTBEAT_SECONDS = 0.5
_UNRESPONSIVE_SECONDS = 4 * HEARTBEAT_SECONDS  # also the shortest timeout that takes effect
_NCCL_ADVICE = (
    "A collective between the ranks is probably stuck. With NCCL, try NCCL_P2P_DISABLE=1, since "
    "IOMMU or ACS can break peer-to-peer transfers over PCIe, and NCCL_DEBUG=INFO to see its links"
)


@dataclass
class _RankState:
    heartbeat: Heartbeat  # the latest
    silent_seconds: float = 0.0
    section_seconds: float = 0.0


class Watchdog:
    """Reports a rank that sends no heartbeat, or stays in one watched section, for `timeout`."""

    def __init__(self, ranks: range, timeout: float) -> None:
        self._timeout = timeout
        self._states = {rank: _RankState(Heartbeat(rank)) for rank in ranks}

    def record(self, heartbeat: Heartbeat) -> None:
        state = self._states[heartbeat.rank]
        if heartbeat.section != state.heartbeat.section:
            state.section_seconds = 0.0
        state.heartbeat, state.silent_seconds = heartbeat, 0.0

    def advance(self, seconds: float) -> str | None:
        """Advance the clock, and return the error message if the engine now counts as hung."""
        # A longer gap means that this process was paused, perhaps together with the ranks.
        seconds = min(seconds, 2 * HEARTBEAT_SECONDS)
        for state in self._states.values():
            state.silent_seconds += seconds
            if state.heartbeat.section is not None:
                state.section_seconds += seconds
        quietest = max(self._states.values(), key=lambda state: state.silent_seconds)
        longest = max(state.section_seconds for state in self._states.values())
        if max(longest, quietest.silent_seconds) <= max(self._timeout, _UNRESPONSIVE_SECONDS):
            return None
        limit = f"{self._timeout:g} s (--distributed-timeout-seconds)"
        # The ranks that wait for a frozen one are stuck too, but their heartbeats continue.
        if quietest.silent_seconds >= _UNRESPONSIVE_SECONDS:
            return f"rank {quietest.heartbeat.rank} hangs: it has not answered within {limit}"
        stuck = max(self._states.values(), key=lambda state: state.section_seconds).heartbeat
        if stuck.startup_step:
            return (
                f"the engine hangs while {stuck.startup_step}: it has made no progress within "
                f"{limit}; {self._locations()}. {_NCCL_ADVICE}"
            )
        return f"the engine hangs: a step has not ended within {limit}; {self._locations()}"

    def _locations(self) -> str:
        """List where the ranks are. The rarest location, the likely culprit, comes first."""
        ranks_at: dict[str, list[str]] = {}
        for rank, state in self._states.items():
            heartbeat = state.heartbeat
            location = "idle" if heartbeat.section is None else f"in {heartbeat.location}"
            ranks_at.setdefault(location, []).append(f"rank {rank}")
        rarest_first = sorted(ranks_at.items(), key=lambda item: len(item[1]))
        return "; ".join(f"{', '.join(ranks)}: {location}" for location, ranks in rarest_first)
