"""Turns a JSON schema, a regex, a list of choices or a user's grammar into llguidance's Lark.

This runs in the caller's process, so it does only work that is linear in the input. The grammar is
parsed and compiled in its own process (worker.py), and an invalid one is refused from there.
"""

import json
from collections.abc import Iterator
from typing import Any

from nibble.engine.errors import RequestError
from nibble.engine.ipc.protocol import Grammar
from nibble.engine.params import StructuredOutputsParams, refuse, unicode

# docs/server.md states these limits.
MAX_GRAMMAR_CHARACTERS = 4 * 2**20
MAX_SCHEMA_DEPTH = 100  # of objects and arrays in a schema's JSON
MAX_ALTERNATIVES = 65_536  # in a list of choices, or in one enum
MAX_OPTIONAL_PROPERTIES = 4096  # of one object; the time of a mask grows with their square

# A line that starts with this holds a user's Lark or GBNF as a JSON string. worker.py expands it.
USER_GRAMMAR = "%user_grammar "

# Unbounded whitespace lets a model stall inside a document until max_tokens.
_WHITESPACE = r" ?|\n{1,2}[ \t]{0,40}"
_NAME = "structured_outputs"
_REGEX_ESCAPES = {
    code: f"\\x{code:02x}"
    for code in range(128)
    if not chr(code).isalnum() and chr(code) not in " _"
}


def structured_grammar(wanted: StructuredOutputsParams) -> Grammar:
    """Return the grammar that holds the whole output to the constraint."""
    if wanted.grammar is None:
        return checked(f"start: {structured_rule(wanted)}\n", _NAME)
    return checked(USER_GRAMMAR + literal(_bounded(wanted.grammar, _NAME)), _NAME)


def structured_rule(wanted: StructuredOutputsParams) -> str:
    """Return the constraint as the right side of a Lark rule."""
    if wanted.choice is not None:
        return _choice(wanted.choice)
    if wanted.regex is not None:
        return _regex(_bounded(wanted.regex, _NAME))
    if wanted.grammar is not None:
        return f"%lark {{\n{structured_grammar(wanted).source}\n}}"
    schema = {"type": "object"} if wanted.json is None else wanted.json
    return json_rule(schema, _NAME, compact=wanted.disable_any_whitespace)


def json_rule(schema: Any, name: str, compact: bool = False, lenient: bool = False) -> str:
    """Return a JSON schema, or its text, as the right side of a Lark rule.

    Errors name the request field `name`. `lenient` ignores the keywords that a grammar cannot
    enforce, instead of refusing them.
    """
    try:
        schema = json.loads(_bounded(schema, name)) if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            raise refuse(name, "given a JSON schema that is an object", schema)
        check_schema(schema, name)
        options: dict[str, Any] = {"whitespace_pattern": _WHITESPACE}
        if compact:
            options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        options |= {"lenient": lenient, "coerce_one_of": True}  # pydantic's unions are oneOf
        text = json.dumps(schema | {"x-guidance": options}, allow_nan=False, ensure_ascii=False)
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} has a schema that is not valid JSON: {error}", name) from None
    return f"%json {text}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def checked(lark: str, name: str) -> Grammar:
    """Return Lark text as a Grammar, if it is within the limit. Errors name the field `name`."""
    return Grammar(_bounded(lark, name), param=name)


def _bounded(text: str, name: str) -> str:
    check_length(len(unicode(name, text)), name)
    return text


def check_length(length: int, name: str) -> None:
    if length > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"{name} makes a grammar over {MAX_GRAMMAR_CHARACTERS} characters", name)


def _check_count(count: int, limit: int, what: str, name: str) -> None:
    if count > limit:
        raise RequestError(f"{name} has {count} {what}, over the limit of {limit}", name)


def _choice(choices: Any) -> str:
    """Return one regex for all the choices, which compiles far faster than a rule for each."""
    if not isinstance(choices, list | tuple) or not choices:
        raise refuse(_NAME, "given a list of at least one choice", choices)
    _check_count(len(choices), MAX_ALTERNATIVES, "choices", _NAME)
    check_length(sum(len(unicode(_NAME, choice)) for choice in choices), _NAME)
    pattern = "|".join(choice.translate(_REGEX_ESCAPES) for choice in choices)
    return f"/({pattern})/"


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark  # only here: the engine also runs without llguidance

    return f"/{regex_to_lark(pattern, '')}/" if pattern else '""'


def check_schema(schema: dict[str, Any], name: str) -> None:
    """Refuse a JSON schema that is over one of the limits."""
    for node in _objects(schema, name):
        if isinstance(values := node.get("enum"), list):
            _check_count(len(values), MAX_ALTERNATIVES, "values in an enum", name)
        if isinstance(properties := node.get("properties"), dict):
            required = node.get("required")
            count = len(properties) - (len(required) if isinstance(required, list) else 0)
            _check_count(count, MAX_OPTIONAL_PROPERTIES, "optional properties in an object", name)


def _objects(schema: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        yield from (item for item in level if isinstance(item, dict))
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
        if not level:
            return
    raise RequestError(f"{name} has a schema nested over {MAX_SCHEMA_DEPTH} deep", name)
