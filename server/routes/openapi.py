"""Describes, for /openapi.json, the JSON that reaches the chat template as it was sent.

The engine's client checks these values, so pydantic only makes sure that they are objects.
"""

from typing import Annotated

from pydantic import WithJsonSchema

from nibble.server.routes.schemas import Json


def _object(required: Json, **optional: Json) -> Json:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _list(item: Json) -> Json:
    return {"type": "array", "items": item}


def _any_of(*options: Json) -> Json:
    return {"anyOf": list(options)}


_TEXT = {"type": "string"}
_CUSTOM = {"enum": ["custom"]}
_FREE_TEXT: Json = {"description": _TEXT, "format": {"type": "object"}}
_FUNCTION = {"enum": ["function"]}
_NAME = {"type": "string", "pattern": "^[A-Za-z0-9_.:/@-]{1,256}$"}
_SIGNATURE: Json = {
    "description": _TEXT,
    "parameters": {"type": "object", "description": "A JSON schema"},
    "strict": {"type": "boolean"},
}
_FUNCTION_CALL = _object({"name": _NAME}, arguments=_TEXT)
_CALL = _any_of(
    _object({"function": _FUNCTION_CALL}, id=_TEXT, type=_FUNCTION),
    _object({"type": _CUSTOM, "custom": _object({"name": _NAME}, input=_TEXT)}, id=_TEXT),
)
_PARTS = _list(_object({"type": {"enum": ["text"]}, "text": _TEXT}))
_MESSAGE = _object(
    {"role": {"enum": ["system", "developer", "user", "assistant", "tool", "function"]}},
    content=_any_of(_TEXT, _PARTS, {"type": "null"}),
    reasoning=_TEXT,
    tool_calls=_list(_CALL),
    tool_call_id=_TEXT,
    function_call=_FUNCTION_CALL,
)
_CHAT_FUNCTION = _object({"name": _NAME}, **_SIGNATURE)
_CHAT_TOOL = _any_of(
    _object({"type": _FUNCTION, "function": _CHAT_FUNCTION}),
    _object({"type": _CUSTOM, "custom": _object({"name": _NAME}, **_FREE_TEXT)}),
)
_MEMBERS = (
    _object({"type": _FUNCTION, "name": _NAME}, **_SIGNATURE),
    _object({"type": _CUSTOM, "name": _NAME}, **_FREE_TEXT),
)
_NAMESPACE = _object(
    {"type": {"enum": ["namespace"]}, "name": _NAME, "tools": _list(_any_of(*_MEMBERS))},
    description=_TEXT,
)

ChatMessage = Annotated[Json, WithJsonSchema(_MESSAGE)]
ChatTool = Annotated[Json, WithJsonSchema(_CHAT_TOOL)]
ChatFunction = Annotated[Json, WithJsonSchema(_CHAT_FUNCTION)]
ResponsesTool = Annotated[Json, WithJsonSchema(_any_of(*_MEMBERS, _NAMESPACE))]
