"""Converts Gemma's arguments to JSON. Their keys are bare, and their strings are not escaped.

JSON's own strings are read too, since a grammar makes the model write JSON.
"""

import json
import re

from nibble.server.parsers.scanner import Reading, Scanner, Sink

_KEY = re.compile(r"[^<{}\[\],:]*")
_VALUE = re.compile(r"[^<{}\[\],]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# The chat template writes a null in earlier calls as Python does, and the model may copy that.
_PYTHON_SCALARS = {"None": "null", "True": "true", "False": "false"}


def read_bare_object(
    text: Scanner, quote: str, stops: tuple[str, ...], write: Sink
) -> Reading[None]:
    """Pass the object that begins here to `write`. It is left unclosed if it was cut off."""
    opened: list[str] = []  # the brackets that are not yet closed
    is_key = False
    while True:
        yield from text.space()
        if mark := (yield from text.take(*"{}[],:")):
            write(f"{mark} " if mark in ",:" else mark)
            if mark in "{[":
                opened.append(mark)
            elif mark in "}]":
                opened.pop()
            if not opened:
                return
            is_key = mark in "{," and opened[-1] == "{"
        elif (yield from text.take(quote)):
            write('"')
            if not (yield from text.until((quote,), lambda part: write(_string(part)[1:-1]))):
                return
            write('"')
        elif (yield from text.peek('"')):
            yield from text.json(write)
        elif (yield from text.peek(*stops)) or (yield from text.cut_off()):
            return
        else:
            word = (yield from text.take("<")) + (yield from text.run(_KEY if is_key else _VALUE))
            write(_string(word.strip()) if is_key else _scalar(word.strip()))


def _string(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)


def _scalar(word: str) -> str:
    return word if _SCALAR.fullmatch(word) else _PYTHON_SCALARS.get(word) or _string(word)
