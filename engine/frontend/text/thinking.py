"""Translates a request's thinking switch and reasoning effort into the words of a chat template."""

from nibble.engine.frontend.text.fitting.probes import QUESTION, Prober, Render
from nibble.engine.frontend.text.messages import Json

THINKING_SWITCHES = ("enable_thinking", "thinking")
LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")


class ThinkingVariables:
    """Knows how one template is told to think: by a switch, a mode, or levels of effort."""

    def __init__(self, source: str, render: Render) -> None:
        def quotes(word: str) -> bool:
            return f"'{word}'" in source or f'"{word}"' in source

        def prompt(on: bool, **effort: str) -> str:
            switches = dict.fromkeys(THINKING_SWITCHES, on)
            return Prober(render, None).render([QUESTION], **switches, **effort)

        self._has_mode = "thinking_mode" in source and quotes("disabled")  # as MiniMax-M3's
        self._off = "no_think" if quotes("no_think") else "none"  # Hy3 has its own word.
        self._levels: list[str] = []  # those that it neither refuses nor takes for "off"
        self._effort_is_switch = self._is_off_by_default = False
        if "reasoning_effort" in source:
            off, default = prompt(False, reasoning_effort=self._off), prompt(True)
            prompts = {level: prompt(True, reasoning_effort=level) for level in LEVELS}
            self._levels = [level for level in LEVELS if prompts[level] not in ("", off)]
            self._effort_is_switch = bool(off) and quotes(self._off) and default == prompt(False)
            self._is_off_by_default = default == off

    def translate(self, variables: Json) -> Json:
        """Return the variables with those added that this template reads."""
        variables = dict(variables)
        effort = variables.pop("reasoning_effort", None)
        given = (variables[name] for name in THINKING_SWITCHES if name in variables)
        on = next(given, None if effort is None else effort != "none")
        if effort is not None:
            variables = dict.fromkeys(THINKING_SWITCHES, on) | variables
        if on is not None and self._has_mode:
            variables.setdefault("thinking_mode", "enabled" if on else "disabled")
        if on is not None and self._effort_is_switch:
            default = "medium" if self._is_off_by_default else None
            effort = (effort or default) if on else "none"
        return variables if effort is None else variables | {"reasoning_effort": self._word(effort)}

    def _word(self, effort: object) -> object:
        """The template's nearest level, and of two the higher. A word of its own is kept."""
        if effort == "none":
            return self._off
        if effort not in LEVELS or not self._levels:
            return effort
        wanted = LEVELS.index(effort)
        return min(reversed(self._levels), key=lambda level: abs(LEVELS.index(level) - wanted))
