"""Incremental detokenizers. They never split a character, and their pieces add up to the text."""

import codecs
from collections.abc import Callable, Container, Mapping, Sequence

REPLACEMENT = "\ufffd"


class ByteDetokenizer:
    """Detokenizes a vocabulary in which each token stands for fixed bytes, as nearly all do.

    tokenizers' DecodeStream decodes a window again for each token and cannot be flushed; this
    is one look-up and one call into the UTF-8 codec.
    """

    def __init__(self, token_bytes: Mapping[int, bytes], skipped_ids: Container[int]) -> None:
        self._token_bytes = token_bytes
        self._skipped_ids = skipped_ids
        self._pending = b""  # the start of a character

    def step(self, token: int) -> str:
        if token in self._skipped_ids:
            return ""
        data = self._pending + self._token_bytes[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")


class WindowDetokenizer:
    """Detokenizes with any tokenizer, by decoding a sliding window with and without new tokens."""

    _CONTEXT = 4  # prompt tokens that decide whether the output starts with a space
    _LONGEST_WAIT = 64  # tokens; keeps an endless run of invalid bytes from taking quadratic time

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        skipped_ids: Container[int],
    ) -> None:
        self._decode = decode
        self._skipped_ids = skipped_ids
        self._context = list(prompt[-self._CONTEXT :])
        if decode(self._context).endswith(REPLACEMENT):
            self._context = []
        self._pending: list[int] = []

    def step(self, token: int) -> str:
        if token in self._skipped_ids:
            return ""
        self._pending.append(token)
        text = self._pending_text()
        if (not text or text.endswith(REPLACEMENT)) and len(self._pending) < self._LONGEST_WAIT:
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        text, self._pending = self._pending_text(), []
        return text

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
