"""JSON that reaches the chat template as it was sent, described for /openapi.json.

The engine's client checks these values, so pydantic only makes sure that they are objects.
"""

from typing import Annotated

from pydantic import WithJsonSchema

from nibble.server.routes.schemas import Json


def _object(required: Json, **optional: Json) -> Json:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _list(item: Json) -> Json:
    return {"type": "array", "items": item}


_TEXT = {"type": "string"}
_FUNCTION = {"enum": ["function"]}
_NAME = {"type": "string", "pattern": "^[A-Za-z0-9_.:/@-]{1,256}$"}
_SIGNATURE: Json = {
    "description": _TEXT,
    "parameters": {"type": "object", "description": "A JSON schema"},
    "strict": {"type": "boolean"},
}
_CALL = _object({"function": _object({"name": _NAME}, arguments=_TEXT)}, id=_TEXT, type=_FUNCTION)
_PARTS = _list(_object({"type": {"enum": ["text"]}, "text": _TEXT}))
_MESSAGE = _object(
    {"role": {"enum": ["system", "developer", "user", "assistant", "tool"]}},
    content={"anyOf": [_TEXT, _PARTS, {"type": "null"}]},
    reasoning=_TEXT,
    tool_calls=_list(_CALL),
    tool_call_id=_TEXT,
)
_CHAT_TOOL = _object({"type": _FUNCTION, "function": _object({"name": _NAME}, **_SIGNATURE)})
_RESPONSES_TOOL = _object({"type": _FUNCTION, "name": _NAME}, **_SIGNATURE)

ChatMessage = Annotated[Json, WithJsonSchema(_MESSAGE)]
ChatTool = Annotated[Json, WithJsonSchema(_CHAT_TOOL)]
ResponsesTool = Annotated[Json, WithJsonSchema(_RESPONSES_TOOL)]
