"""Turns a JSON schema, a regex, a list of choices or a GBNF grammar into llguidance's Lark."""

import importlib
import json
from typing import Any

from nibble.engine.errors import RequestError
from nibble.engine.grammar.matcher import check, library
from nibble.engine.ipc.protocol import Grammar
from nibble.engine.params import StructuredOutputsParams, refuse, unicode

MAX_SCHEMA_DEPTH = 100  # of objects and arrays in a schema's JSON
MAX_GRAMMAR_CHARACTERS = 2**20

# Unbounded whitespace lets a model stall inside a document until max_tokens.
_WHITESPACE = r" ?|\n{1,2}[ \t]{0,40}"
_NAME = "structured_outputs"


def structured_grammar(wanted: StructuredOutputsParams) -> Grammar:
    if wanted.grammar is None:
        return checked(f"start: {structured_rule(wanted)}\n", _NAME)
    source = unicode(_NAME, wanted.grammar)
    converter = importlib.import_module(f"{library().__name__}.gbnf_to_lark")
    if len(source) <= MAX_GRAMMAR_CHARACTERS:
        try:
            source = converter.any_to_lark(source)
        except Exception as error:
            raise RequestError(f"{_NAME} is not a valid grammar: {error}", _NAME) from None
    return checked(source, _NAME)


def structured_rule(wanted: StructuredOutputsParams) -> str:
    """Return the constraint as the right side of a Lark rule."""
    if wanted.choice is not None:
        if not isinstance(wanted.choice, list | tuple) or not wanted.choice:
            raise refuse(_NAME, "given a list of at least one choice", wanted.choice)
        return " | ".join(literal(unicode(_NAME, choice)) for choice in wanted.choice)
    if wanted.regex is not None:
        return _regex(unicode(_NAME, wanted.regex))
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
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            raise refuse(name, "given a JSON schema that is an object", schema)
        if _is_deeper(schema, MAX_SCHEMA_DEPTH):
            raise RequestError(f"{name} has a schema nested over {MAX_SCHEMA_DEPTH} deep", name)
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
    if len(unicode(name, lark)) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"{name} makes a grammar over {MAX_GRAMMAR_CHARACTERS} characters", name)
    check(grammar := Grammar(lark), name)
    return grammar


def _regex(pattern: str) -> str:
    return f"/{library().regex_to_lark(pattern, '')}/" if pattern else '""'


def _is_deeper(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    return bool(level)
