"""Probes: small conversations that are rendered to learn what a chat template shows.

Each text in a probe is a made-up word, so finding the word in the prompt proves that it is shown.
"""

from collections.abc import Callable, Sequence
from typing import Any

from nibble.engine.frontend.text.messages import Json

Render = Callable[[list[Json], Json], str]  # from messages and the template's variables

FUNCTIONS = ("probefirst", "probesecond")


def word(name: str) -> str:
    return f"probe{name}word"


def say(role: str, name: str) -> Json:
    """Return a message whose content is `word(name)`."""
    return {"role": role, "content": word(name)}


def tool(name: str, parameters: Json) -> Json:
    function = {"name": name, "description": word("purpose"), "parameters": parameters}
    return {"type": "function", "function": function}


_PARAMETERS = {
    "type": "object",
    "properties": {word("key"): {"type": "string", "description": "A value."}},
    "required": [word("key")],
}
TOOLS = [tool(name, _PARAMETERS) for name in FUNCTIONS]
QUESTION = say("user", "question")


class Prober:
    """Renders probes with one template. `prompts` collects everything that it has rendered."""

    def __init__(self, render: Render, tools: list[Json] | None) -> None:
        self._render, self._tools = render, tools
        self.prompts: list[str] = []

    def render(self, messages: list[Json], **variables: Any) -> str:
        """Return the prompt, or "" if the template raises."""
        defaults = {"tools": self._tools, "add_generation_prompt": True}
        try:
            prompt = self._render(messages, defaults | variables)
        except Exception:  # a template is a program, and may raise anything
            return ""
        self.prompts.append(prompt)
        return prompt

    def shows(self, *messages: Json) -> bool:
        """Return whether the content of each message is in the prompt, in their order."""
        contents = [message["content"] for message in messages if message["content"]]
        return in_order(self.render(list(messages)), contents)


def has_all(prompt: str, words: Sequence[str]) -> bool:
    prompt = prompt.lower()
    return all(each in prompt for each in words)


def in_order(prompt: str, words: Sequence[str]) -> bool:
    prompt, position = prompt.lower(), 0
    for each in words:
        if (position := prompt.find(each, position)) < 0:
            return False
        position += len(each)
    return True
