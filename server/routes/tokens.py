"""The routes /tokenize, /detokenize and /tokenizer_info."""

import sys
from array import array

from pydantic import Field, SkipValidation
from starlette.responses import Response

from nibble.engine.errors import RequestError
from nibble.engine.params import refuse
from nibble.server.config import MAX_DETOKENIZE_BYTES, MAX_MESSAGES, MAX_TOKENIZE_CHARACTERS
from nibble.server.routes.chat_input import ChatInput
from nibble.server.routes.conversation import render
from nibble.server.routes.openapi import ChatMessage
from nibble.server.routes.schemas import Json, Schema
from nibble.server.serving.service import Service
from nibble.server.serving.sliced_response import LargeJsonResponse
from nibble.server.serving.slices import DeferredJson
from nibble.server.serving.sse import json_response


class TokenizeRequest(ChatInput):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = Field(default_factory=list, max_length=MAX_MESSAGES)
    return_token_strs: bool = False


class DetokenizeRequest(Schema):
    model: str | None = None
    tokens: SkipValidation[list[int]]


def tokenize(service: Service, request: TokenizeRequest) -> Response:
    _check_model(service, request.model)
    if (request.prompt is not None) == bool(request.messages):
        raise RequestError("give either prompt or messages", "prompt")
    if request.prompt is None:
        request.convert_to_functions()
        tokens = encode(service, render(service, request), request.add_special_tokens)
    else:
        # As in generation, a plain prompt gets special tokens by default and a chat does not.
        special = request.add_special_tokens or "add_special_tokens" not in request.model_fields_set
        tokens = encode(service, request.prompt, special)
    client = service.client
    body: Json = {"count": len(tokens), "max_model_len": client.ready.max_model_len}
    ids, tokenizer = array("i"), client.tokenizer if request.return_token_strs else None
    for start in range(0, len(tokens), 2**16):  # each call holds the GIL
        ids.fromlist(tokens[start : start + 2**16])

    def build(deferred: DeferredJson) -> Json:
        strings = tokenizer and deferred.array(map(tokenizer.id_to_token, ids), len(ids))
        return body | {"tokens": deferred.ids(ids), "token_strs": strings}

    return LargeJsonResponse(service, build, sys.getsizeof(ids))


def detokenize(service: Service, request: DetokenizeRequest) -> Response:
    _check_model(service, request.model)
    if not isinstance(request.tokens, list):
        raise refuse("tokens", "a list of token ids", request.tokens)
    text = service.client.decode(request.tokens, MAX_DETOKENIZE_BYTES)
    return LargeJsonResponse(service, lambda json: {"prompt": json.text(text)}, sys.getsizeof(text))


def tokenizer_info(service: Service) -> Response:
    """Describe the tokenizer, so that lm-eval needs none of its own."""
    tokenizer, template = service.client.tokenizer, service.client.template
    if tokenizer is None or template is None:
        raise RequestError("with skip_tokenizer_init there is no tokenizer to describe")
    body: Json = {"tokenizer_class": tokenizer.info.class_name, "chat_template": template.source}
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
        body[name] = tokenizer.info.special_tokens_map.get(name)
    return json_response(body)


def encode(service: Service, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) > MAX_TOKENIZE_CHARACTERS:  # a tokenizer needs about 100 bytes a character
        message = f"the text is over the limit of {MAX_TOKENIZE_CHARACTERS} characters"
        raise RequestError(message, "prompt")
    return service.client.encode(text, add_special_tokens)


def _check_model(service: Service, name: str | None) -> None:
    if name != service.client.config.model:  # `vllm bench serve` sends /v1/models' `root`
        service.check_model(name)
