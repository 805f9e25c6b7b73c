"""Parses and times the server-sent events (SSE) of one streamed answer, without any HTTP."""

import json
from dataclasses import dataclass, field
from typing import Any

_GENERATED = ("content", "reasoning", "reasoning_content", "tool_calls", "refusal")
_decode = json.JSONDecoder().decode


@dataclass
class Stream:
    """One request's outcome. Times are `time.perf_counter` readings."""

    sent: float
    token_times: list[float] = field(default_factory=list)  # one for each chunk of tokens
    ended: float | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    conversation: int = 0  # the index of the request's conversation in its run
    turn: int = 0  # the request's index in that conversation
    _texts: list[str] = field(default_factory=list)
    _partial_line: bytes = b""

    @property
    def output_tokens(self) -> int:
        return self.usage.get("completion_tokens", len(self.token_times))

    @property
    def text(self) -> str:
        """All that was generated, reasoning included."""
        return "".join(self._texts)

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or self.error:
                continue
            payload = line[5:].strip()
            if payload == b"[DONE]":
                self.ended = self.ended or now
            elif payload:
                try:
                    self._read_chunk(_decode(payload.decode()), now)
                except (ValueError, TypeError, AttributeError, LookupError):
                    self.error = f"not an OpenAI chunk: {payload[:100].decode(errors='replace')}"

    def finish(self, now: float) -> None:
        """Record that the connection has closed, and fail a stream that is incomplete."""
        self.feed(b"\n", now)
        if self.error is None and self.ended is None:
            self.error = "the stream ended before its last chunk"
        elif self.error is None and not self.token_times:
            self.error = "the stream held no choices"

    def _read_chunk(self, chunk: dict[str, Any], now: float) -> None:
        if chunk.get("error") or chunk.get("object") == "error":
            self.error = f"error in the stream: {error_message(chunk)}"
            return
        if usage := chunk.get("usage"):
            counts = usage | (usage.get("prompt_tokens_details") or {})
            self.usage = {name: value for name, value in counts.items() if type(value) is int}
        if not (choices := chunk.get("choices")):
            return
        choice = choices[0]
        finish_reason = choice.get("finish_reason")
        if (delta := choice.get("delta")) is not None:
            has_token = any(map(delta.get, _GENERATED))  # a chunk with only the role has none
            # Some servers send reasoning under both names.
            reasoning = delta.get("reasoning") or delta.get("reasoning_content")
            texts = [reasoning, delta.get("content")]
        else:
            has_token = choice.get("text") or not finish_reason  # a token may have no text
            texts = [choice.get("text")]
        self._texts += [text for text in texts if isinstance(text, str)]
        if has_token or choice.get("token_ids") or (finish_reason and not self.token_times):
            self.token_times.append(now)
        if finish_reason in ("error", "abort"):
            self.error = f"the server ended the stream with finish_reason {finish_reason}"
        elif finish_reason:
            self.ended = now


def error_message(body: Any) -> str:
    """The message of OpenAI's error object, or of what a server sends in its place."""
    for key in ("error", "message"):
        if isinstance(body, dict):
            body = body.get(key, body)
    return " ".join(str(body).split())[:200]
