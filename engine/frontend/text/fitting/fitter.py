"""The steps that fit a conversation to a template, and the check that the prompt shows it."""

import json
import re
import reprlib
from typing import Any

from nibble.engine.errors import RequestError
from nibble.engine.frontend.text.fitting.call_format import CallFormat
from nibble.engine.frontend.text.fitting.call_turns import CallTurns
from nibble.engine.frontend.text.fitting.probes import QUESTION, TOOLS, Prober, Render, word
from nibble.engine.frontend.text.fitting.results import pair_results
from nibble.engine.frontend.text.fitting.roles import SYSTEM_ROLES, Roles
from nibble.engine.frontend.text.fitting.tools import Tools, as_text
from nibble.engine.frontend.text.messages import Json, paragraphs

# Granite 3.1's template tells the model to open calls with this, but shows no call in history.
_GRANITE_CALL = "<|tool_call|>"
# A run of words. It skips switches such as `/no_think`, which some templates act on and remove.
_PHRASE = re.compile(r"(?<![/\w])[^\W_]+(?: [^\W_]+)*")


class Fitter:
    """What one template shows of conversations with tools, or of those without.

    works         whether it shows a lone user message. If not, nothing can be learnt about it
    probe_output  all the prompts that the probes gave, in which its control tokens can be seen
    """

    def __init__(self, render: Render, with_tools: bool) -> None:
        def render_parts(messages: list[Json], variables: Json) -> str:
            return render(_as_parts(messages), variables)

        # Some templates raise at any tools, and some take content only as a list of parts.
        probers = {
            (takes_tools, takes_parts): Prober(
                render_parts if takes_parts else render, TOOLS if takes_tools else None
            )
            for takes_tools in ((True, False) if with_tools else (False,))
            for takes_parts in (False, True)
        }
        usable = next((key for key, prober in probers.items() if prober.shows(QUESTION)), None)
        self.works, self.probe_output = usable is not None, ""
        self._takes_tools, self._takes_parts = usable or (True, False)
        if usable is None:
            return
        prober = probers[usable]
        self._tools = Tools(prober) if self._takes_tools else None
        is_granite = _GRANITE_CALL in prober.render([QUESTION], tools=TOOLS)
        self._calls = CallTurns(prober, _GRANITE_CALL if is_granite else "")
        self._roles = Roles(prober, self._calls.fit)
        document = {"doc_id": 1, "title": "A title", "text": word("document")}
        self._shows_documents = word("document") in prober.render([QUESTION], documents=[document])
        self.probe_output = "\n".join(prober.prompts)

    def fit(
        self, messages: list[Json], tools: list[Any] | None, documents: Any
    ) -> tuple[list[Json], list[Any] | None]:
        """Return the messages and tools for the template."""
        messages = pair_results(messages)
        if not self.works:
            return CallFormat().apply(messages), tools
        messages = self._roles.fit_names(messages)
        notes = []  # for the system message
        if documents and isinstance(documents, list | tuple) and not self._shows_documents:
            notes.append(as_text("Use these documents:", list(documents)))
        if tools and not (self._tools and self._tools.are_shown):
            notes.append(as_text("You can call these tools:", tools))
        if notes:
            has_system = messages[0]["role"] in SYSTEM_ROLES
            system = messages.pop(0) if has_system else {"role": "system", "content": ""}
            messages.insert(0, system | {"content": paragraphs(system["content"], *notes)})
        messages = self._roles.fit_order(self._roles.fit_system(messages))
        # Results may have become user messages, so the order is fitted once more.
        messages = self._roles.fit_order(self._calls.fit(messages))
        return messages, self._tools.fit(tools) if tools and self._tools else None

    def with_content_format(self, messages: list[Json]) -> list[Json]:
        return _as_parts(messages) if self._takes_parts else messages


def check_shown(messages: list[Json], prompt: str) -> None:
    """Raise if the prompt lacks a message, for a reason that no probe foresaw.

    It looks for one phrase of each, since templates trim, quote and escape the rest.
    """
    prompt, position = prompt.casefold(), 0
    for message in messages:
        content = message["content"]
        if message["role"] == "assistant" and ("<" in content or "[" in content):
            continue  # templates remove reasoning that is written into the content
        phrase = max(_PHRASE.findall(content[-200:]), key=len, default="")
        if len(phrase) < 3:
            continue
        # Searching on from the last match keeps the work linear.
        forms = phrase.casefold(), json.dumps(phrase)[1:-1].casefold()
        matches = (prompt.find(form, start) for start in (position, 0) for form in forms)
        position = next((match for match in matches if match >= 0), -1)
        if position < 0:
            raise RequestError(
                f"the chat template does not show the message {reprlib.repr(content)} with the "
                f"role {reprlib.repr(message['role'])}: give it another role, or start the server "
                "with another --chat-template",
                "messages",
            )


def _as_parts(messages: list[Json]) -> list[Json]:
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
