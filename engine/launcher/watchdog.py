"""Tells from the ranks' pulses whether one hangs, and which."""

from dataclasses import dataclass

from nibble.engine.ipc.rank_messages import Pulse

PULSE_SECONDS = 0.5
_MISSED_PULSES_SECONDS = 4 * PULSE_SECONDS


@dataclass
class _State:
    pulse: Pulse
    silent_seconds: float = 0.0
    task_seconds: float = 0.0


class Watch:
    def __init__(self, ranks: range, timeout: float) -> None:
        self._timeout = timeout
        self._states = {rank: _State(Pulse(rank)) for rank in ranks}

    def hear(self, pulse: Pulse) -> None:
        state = self._states[pulse.rank]
        if pulse.task != state.pulse.task:
            state.task_seconds = 0.0
        state.pulse, state.silent_seconds = pulse, 0.0

    def advance(self, seconds: float) -> str | None:
        """Let time pass, and describe the hang if there now is one."""
        # After a longer gap it is we who were paused, perhaps together with the ranks.
        seconds = min(seconds, 2 * PULSE_SECONDS)
        for state in self._states.values():
            state.silent_seconds += seconds
            if state.pulse.task is not None:
                state.task_seconds += seconds
        quietest = max(self._states.values(), key=lambda state: state.silent_seconds)
        longest = max(state.task_seconds for state in self._states.values())
        if max(longest, quietest.silent_seconds) <= max(self._timeout, _MISSED_PULSES_SECONDS):
            return None
        limit = f"{self._timeout:g} s (--distributed-timeout-seconds)"
        # The ranks that wait for a frozen one are stuck too, but their pulses go on.
        if quietest.silent_seconds >= _MISSED_PULSES_SECONDS:
            return f"rank {quietest.pulse.rank} hangs: it has not answered within {limit}"
        return f"the engine hangs: a step has not ended within {limit}; {self._places()}"

    def _places(self) -> str:
        ranks_at: dict[str, list[str]] = {}
        for rank, state in self._states.items():
            place = "idle" if state.pulse.task is None else f"in {state.pulse.place}"
            ranks_at.setdefault(place, []).append(f"rank {rank}")
        odd_first = sorted(ranks_at.items(), key=lambda item: len(item[1]))
        return "; ".join(f"{', '.join(ranks)}: {place}" for place, ranks in odd_first)
