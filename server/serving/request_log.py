"""What is recorded about one HTTP request, and the log of its inputs and outputs."""

import dataclasses
import json
import logging
import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.types import Scope

from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.outputs import Delta
from nibble.engine.params import SamplingParams
from nibble.server.config import ServerConfig

logger = logging.getLogger(__name__)

_SCOPE_KEY = "nibble.request"
_CLIENT_ID = re.compile(rb"[\x20-\x7e]{1,256}")
_MAX_PARAM_CHARACTERS = 200  # A schema or a logit bias can take megabytes.


@dataclass(frozen=True)
class GenerationStats:
    """A request's work, over all its prompts and choices. The times are of time.monotonic()."""

    params: SamplingParams
    num_sequences: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    finish_reasons: list[str]  # the distinct ones among stop, length, abort and error
    submitted_at: float
    scheduled_at: float | None
    first_token_at: float | None
    last_token_at: float | None


class RequestRecord:
    """The middleware creates one for each request, and a generation route adds its statistics."""

    def __init__(self, scope: Scope) -> None:
        scope[_SCOPE_KEY] = self
        self.arrived_at = time.monotonic()
        self.response_id: str | None = None  # the `id` in a generation's body
        self.generation: GenerationStats | None = None
        self.status: int | None = None  # as it was sent
        self.disconnected = False  # The client left before the response was complete.
        self.failed = False  # A stream ended with an error event.
        given = _CLIENT_ID.fullmatch(dict(scope["headers"]).get(b"x-request-id", b""))
        self._client_id = given[0].decode() if given else None
        self._random_id = uuid.uuid4().hex

    @staticmethod
    def of(scope: Scope) -> "RequestRecord":
        return scope[_SCOPE_KEY]

    @property
    def id(self) -> str:
        """The client's X-Request-Id, or else the response's id, or else a random one."""
        return self._client_id or self.response_id or self._random_id


def quoted(text: str) -> str:
    """Quote a client's text for a log line, unless it is one plain word."""
    return text if re.fullmatch(r"[\w.:/-]+", text, re.ASCII) else json.dumps(text)


class RequestLogger:
    """Logs one request for --enable-log-requests and --enable-log-outputs, at vLLM's levels."""

    def __init__(self, config: ServerConfig, request_id: str, streamed: bool) -> None:
        self._id = quoted(request_id)
        self._limit = config.max_log_len
        self._with_inputs = config.enable_log_requests
        self._with_outputs = config.enable_log_requests and config.enable_log_outputs
        self._with_deltas = streamed and config.enable_log_deltas
        self._texts: dict[int, list[str]] = {}  # of each unfinished choice

    def log_inputs(self, prompts: Sequence[Prepared]) -> None:
        if not self._with_inputs:
            return
        params = prompts[0].params
        values = ((field.name, getattr(params, field.name)) for field in dataclasses.fields(params))
        text = ", ".join(
            f"{name}={repr(value)[:_MAX_PARAM_CHARACTERS]}"
            for name, value in values
            if value is not None
        )
        logger.info("Received request %s: %s", self._id, text)
        for prompt in prompts if logger.isEnabledFor(logging.DEBUG) else ():
            logger.debug(
                "Request %s details: prompt: %r, prompt_token_ids: %s",
                self._id,
                prompt.prompt and prompt.prompt[: self._limit],
                list(prompt.prompt_token_ids[: self._limit]),
            )

    def log_outputs(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas if self._with_outputs else ():
            self._texts.setdefault(delta.index, []).append(delta.text)
            if self._with_deltas and delta.text:
                self._log_output(f"choice {delta.index}, streaming delta", delta.text, None)
            if delta.finish_reason:
                text = "".join(self._texts.pop(delta.index))
                self._log_output(f"choice {delta.index}", text, delta.finish_reason)

    def _log_output(self, part: str, text: str, finish_reason: str | None) -> None:
        message = "Generated response %s (%s): output: %r, finish_reason: %s"
        logger.info(message, self._id, part, text[: self._limit], finish_reason)
