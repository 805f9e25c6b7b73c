"""Runs a chat template on plain JSON as transformers does, without the seconds of importing it."""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

_MARK = "NIBBLE_CONTINUES_HERE"


def is_plain(value: Any) -> bool:
    """Other objects have methods that the sandbox knows nothing about."""
    if type(value) is dict:
        return all(type(key) is str and is_plain(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (str, int, float, bool)


def render(source: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    variables = {"documents": None} | variables
    template = compile_template(source)
    if not variables.pop("continue_final_message", False):
        return template.render(variables, messages=messages)
    *earlier, last = messages
    marked = last | {"content": f"{last['content']}{_MARK} "}
    text, found, after = template.render(variables, messages=[*earlier, marked]).rpartition(_MARK)
    if not found or last["content"].strip() not in text:
        raise ValueError("continue_final_message is set, but the template drops part of it")
    # A template that trims the space after the mark would have trimmed the message too.
    return text if after.startswith(" ") else text.rstrip()


@functools.lru_cache(maxsize=32)
def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise,
        strftime_now=lambda format: datetime.now().strftime(format),
        dict=_Dict(),
        namespace=lambda *args, **kwargs: _Namespace(dict(*args, **kwargs)),
    )
    return environment.from_string(source)


class _Generation(Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _Dict:
    """The class itself would hand out `dict.update`, which changes what the sandbox holds fixed."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Namespace(Namespace):
    """Python looks up names like `__html__` on any object, outside the sandbox's checks."""

    def __init__(self, values: dict[str, Any]) -> None:
        Namespace.__init__(self)
        for name, value in values.items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}: such names are unsafe")
        Namespace.__setitem__(self, name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
