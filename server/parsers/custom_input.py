"""Extracts a custom tool's text from the call that a model wrote, as it streams.

A custom tool takes free text. Chat templates know only functions, so the model is shown one with a
single string argument. A model that writes the bare text instead is understood as well.
"""

import contextlib
import json

from nibble.server.parsers.scanner import Reading, Scanner

INPUT_KEY = "input"

_ESCAPES = {f"\\{letter}": json.loads(f'"\\{letter}"') for letter in '"\\/bfnrt'}


class CustomInput:
    """Decodes the arguments of one call. The result does not depend on the chunking."""

    def __init__(self) -> None:
        self._text = Scanner()
        self._pieces: list[str] = []
        self._reading = self._read()

    def feed(self, arguments: str, last: bool = False) -> str:
        """Add a piece of the arguments, and return the text that is now known."""
        self._text.add(arguments)
        self._text.ended = last
        next(self._reading, None)
        text = "".join(self._pieces)
        self._pieces.clear()
        return text

    def _read(self) -> Reading[None]:
        text = self._text
        if (yield from text.expect(f'{{ "{INPUT_KEY}" : "')):
            yield from self._string()
            return
        written = [text.take_recorded()]
        if "{" in written[0]:  # it may be JSON with another key, which only its end can show
            yield from text.until((), written.append)
            self._pieces.append(_only_string("".join(written)))
        else:
            self._pieces += written
            yield from text.until((), self._pieces.append)

    def _string(self) -> Reading[None]:
        """Decode a JSON string up to its closing quote. An invalid escape stays as written."""
        text, write = self._text, self._pieces.append
        while (found := (yield from text.until(('"', "\\u", *_ESCAPES), write))) not in ('"', ""):
            if found in _ESCAPES:
                write(_ESCAPES[found])
                continue
            while True:  # a run of \u escapes is decoded together, to join surrogate pairs
                for _ in range(4):
                    found += yield from text.take(*"0123456789abcdefABCDEF")
                if not (yield from text.take("\\u")):
                    break
                found += "\\u"
            text.take_recorded()
            with contextlib.suppress(ValueError):
                found = json.loads(f'"{found}"')
            write(_valid(found))


def _only_string(arguments: str) -> str:
    """Return the text argument of a JSON object, or the whole text if there is none."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(arguments, strict=False)
        values = [value[INPUT_KEY]] if INPUT_KEY in value else list(value.values()) or [""]
        if len(values) == 1 and isinstance(values[0], str):
            return _valid(values[0])
    return arguments


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can hold a lone surrogate
