"""Gives tool calls and results the arguments, ids and names in the form that a template takes."""

import hashlib
import itertools
import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from nibble.engine.frontend.text.fitting.probes import FUNCTIONS, QUESTION, Prober, has_all, word
from nibble.engine.frontend.text.messages import Json

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class CallFormat:
    """The form of calls that a template shows.

    arguments_as_text  it prints arguments as they are, so it needs JSON text and not an object
    other_arguments    the types of arguments besides an object that it shows: str, list or both
    ids                "short" is Mistral's nine letters and digits. Kimi's are `functions.NAME:N`,
                       with N counted over the "conversation" or within each "turn"
    named_results      it needs the function's name in a result
    """

    arguments_as_text: bool = False
    other_arguments: tuple[type, ...] = ()
    ids: Literal["any", "short", "conversation", "turn"] = "any"
    named_results: bool = False

    def apply(self, messages: list[Json]) -> list[Json]:
        """Convert the calls and results of a conversation that has been through pair_results."""
        converted = []
        num_calls = 0
        unanswered: list[Json] = []  # the calls of the latest turn, last one first
        for message in messages:
            if message["role"] != "tool":
                unanswered = []
            if calls := message.get("tool_calls"):
                first = num_calls if self.ids == "conversation" else 0
                calls = [self._call(call, number) for number, call in enumerate(calls, first)]
                num_calls, unanswered = num_calls + len(calls), calls[::-1]
                message = message | {"tool_calls": calls}
            elif unanswered:
                call = unanswered.pop()
                message = message | {"tool_call_id": call["id"]}
                if self.named_results:
                    message["name"] = call["function"]["name"]
            elif message["role"] == "tool" and self.ids == "short":
                message = message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
            converted.append(message)
        return converted

    def _call(self, call: Json, number: int) -> Json:
        function = call["function"] | {"arguments": self._arguments(call["function"])}
        call = call | {"function": function} | ({} if "type" in call else {"type": "function"})
        if self.ids == "short":
            return call | {"id": _short_id(call.get("id"))}
        if self.ids == "any":
            return call
        return call | {"id": f"functions.{function['name']}:{number}"}

    def _arguments(self, function: Json) -> Any:
        given = function.get("arguments")
        value = parse_arguments(given)
        if not self.arguments_as_text:
            # A template that shows a list writes it as JSON, and so any other value too.
            kind = str if isinstance(value, str) else list
            if isinstance(value, dict) or kind in self.other_arguments:
                return value
        text = given if given and isinstance(given, str) else json.dumps(value, ensure_ascii=False)
        return text if self.arguments_as_text else {"arguments": text}


def parse_arguments(arguments: Any) -> Any:
    """Return a call's arguments as a JSON value, or as they are if they are not valid JSON."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        value = json.loads(arguments.strip() or "{}")
        if "\\u" in arguments:
            json.dumps(value, ensure_ascii=False).encode()  # it may spell a lone surrogate
    except (ValueError, RecursionError):
        return arguments
    return {} if value is None else value


def probe_round(*names: str, arguments: Any = None) -> list[Json]:
    """Return an assistant turn with a call for each name, followed by their results."""
    calls, results = [], []
    for name, function in zip(names, FUNCTIONS, strict=False):
        given = arguments or {word("key"): word(f"{name}argument")}
        id_ = f"call_{word(f'{name}id')}"
        calls.append({"id": id_, "function": {"name": function, "arguments": given}})
        results.append({"role": "tool", "tool_call_id": id_, "content": word(f"{name}result")})
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def probe_call_format(prober: Prober) -> CallFormat | None:
    """Return the template's format, or None if it does not show a call and its result."""

    def render(form: CallFormat, *messages: Json) -> str:
        return prober.render(form.apply([QUESTION, *messages]))

    python_repr = repr({word("key"): word("aargument")})
    for named, ids, as_text in itertools.product((False, True), ("any", "short"), (False, True)):
        form = CallFormat(as_text, ids=ids, named_results=named)  # type: ignore[arg-type]
        prompt = render(form, *probe_round("a"))
        if has_all(prompt, [word("aargument"), word("aresult")]) and python_repr not in prompt:
            break
    else:
        return None

    name = FUNCTIONS[0]
    if f"functions.{name}:0" in prompt:  # it numbers the calls itself, but not their results
        twice = render(form, *probe_round("a"), *probe_round("b"))
        form = replace(form, ids="conversation" if f"functions.{name}:1" in twice else "turn")
    elif prompt.count(name) <= render(form).count(name):  # only the id can name the function
        if word("aid") not in prompt:
            return None
        form = replace(form, ids="conversation")

    def shows(kind: type, arguments: str) -> bool:
        trial = replace(form, other_arguments=(kind,))
        return word("odd") in render(trial, *probe_round("a", arguments=arguments))

    samples = {str: '{"' + word("odd"), list: json.dumps([word("odd")])}
    shown = tuple(kind for kind, sample in samples.items() if shows(kind, sample))
    return replace(form, other_arguments=shown)


def _short_id(id_: Any) -> str:
    if isinstance(id_, str) and _SHORT_ID.fullmatch(id_):
        return id_
    return hashlib.sha256(ascii(id_).encode()).hexdigest()[:9]
