"""Keeps text that spells a control token, such as `<|im_end|>`, from being encoded as that token.

Before rendering, a random sentinel is put inside each such spelling in the users' text. After
rendering, the sentinels are removed and their offsets kept. The tokenizer encodes the text on each
side of such an offset apart, so it cannot match the token. The template's own tokens have none.

The assistant's text keeps its tokens. A second sentinel, which leaves no offset, hides the tags
that it mentions from the template, which would cut the text at `</think>` or refuse it.
"""

import itertools
import re
import secrets
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Self

from nibble.engine.frontend.text.messages import Json, with_reasoning

# Digits pass unchanged through a template's tojson, upper and escape filters.
_SENTINEL, _TAG_SENTINEL = (str(10**15 + secrets.randbelow(9 * 10**15)) for _ in range(2))

_BRACKETED = re.compile(r"<.+>|\[.+\]")
_HTML_TAG = re.compile(r"</?(?!think>)[a-z][a-z0-9]*>")  # Gemma's vocabulary has `<table>`
_TAG_START = re.compile(r"<(?=[^<>\s]{1,40}>)")
_DELIMITED_WORD = re.compile(r"[^\w\s].*[^\W\d_]")
_FIRST_WORD = re.compile(r"[\W\d_]*[^\W\d_]+(?=[\W\d_])")
# Templates look these keys up, so they must not change.
_KEYWORDS = {"type", "function", "name", "description", "parameters", "properties", "required"}
_KEYWORDS |= {"items", "enum", "default", "title", "text"}


class ChatPrompt(str):
    """A rendered chat. No token may span one of the offsets in `breaks`, which ascend.

    String operations return a plain `str`, in which the users' text would be control tokens again.
    """

    breaks: Sequence[int]

    def __new__(cls, text: str, breaks: Sequence[int] = ()) -> Self:
        prompt = super().__new__(cls, text)
        prompt.breaks = breaks
        return prompt

    def pieces(self) -> list[str]:
        return [self[start:end] for start, end in itertools.pairwise([0, *self.breaks, len(self)])]

    def masked(self) -> str:
        """Return the text with a NUL at each break, so that a search finds only real tokens."""
        return "\0".join(self.pieces())

    def part(self, start: int, end: int) -> "ChatPrompt":
        inside = self.breaks[bisect_right(self.breaks, start) : bisect_right(self.breaks, end - 1)]
        return ChatPrompt(self[start:end], [offset - start for offset in inside])


def find_control_tokens(
    added_ids: dict[str, int], special_ids: Collection[int], probe_output: str
) -> list[str]:
    """Return the added tokens that structure a chat, whether or not they are flagged as special.

    Added runs of spaces, words and HTML tags are ordinary text, unless the template writes the tag.
    """
    return [
        token
        for token, id_ in added_ids.items()
        if id_ in special_ids
        or (_BRACKETED.fullmatch(token) and not _HTML_TAG.fullmatch(token))
        or (_DELIMITED_WORD.match(token) and token in probe_output)
    ]


class Escaper:
    """Puts sentinels into the inputs of a template, and turns them into breaks in its output."""

    def __init__(self, control_tokens: Iterable[str]) -> None:
        # A single character cannot be split, and whitespace is always text.
        tokens = [token for token in control_tokens if len(token.strip()) > 1]
        self._escaped = {token: _with_sentinel(token) for token in tokens}
        self._pattern = re.compile(_trie_pattern(tokens) if tokens else "(?!)")
        self._prefixes = {token[:end] for token in tokens for end in range(1, len(token))}
        self._initials = re.compile("|".join({re.escape(token[0]) for token in tokens}) or "(?!)")
        self._longest = max(map(len, tokens), default=0)

    def escape_message(self, message: Json) -> Json:
        if message["role"] != "assistant":
            return {key: self.escape(value) for key, value in message.items()}
        if not _is_unparsed_reply(message["content"]):
            message = message | {"content": _hide_tags(message["content"])}
        if reasoning := message.get("reasoning"):
            message = with_reasoning(message, _hide_tags(reasoning))
        # What the model wrote stays, but ids and names must still equal the results' and tools'.
        calls = [
            call
            | {key: self.escape(call[key]) for key in call.keys() & {"id"}}
            | {"function": call["function"] | {"name": self.escape(call["function"]["name"])}}
            for call in message.get("tool_calls", ())
        ]
        return message | {"tool_calls": calls} if calls else message

    def escape(self, value: Any, keys_are_names: bool = False) -> Any:
        """Return a copy of a JSON value with sentinels in its strings and keys."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        if not isinstance(value, dict):
            return value
        escaped = {}
        for key, item in value.items():
            holds_names = key == "properties" and not keys_are_names
            escaped[self._escape_key(key, keys_are_names)] = self.escape(item, holds_names)
        return escaped

    def finish(self, rendered: str) -> ChatPrompt:
        """Remove the sentinels. Only those that lie inside a control token become breaks."""
        pieces = rendered.replace(_TAG_SENTINEL, "").split(_SENTINEL)
        text = "".join(pieces)
        offsets = dict.fromkeys(itertools.accumulate(map(len, pieces[:-1])))
        return ChatPrompt(text, [offset for offset in offsets if self._splits_token(text, offset)])

    def _escape_text(self, text: str) -> str:
        count = 1
        while count:  # one token may lie inside another
            text, count = self._pattern.subn(lambda match: self._escaped[match[0]], text)
        # The start of a token could be completed by whatever the template writes next.
        end = len(text.rstrip())
        for initial in self._initials.finditer(text, max(0, end - self._longest), end):
            if text[initial.start() : end] in self._prefixes:
                return text[:end] + _SENTINEL + text[end:]
        return text

    def _escape_key(self, key: Any, is_name: bool) -> Any:
        if not isinstance(key, str) or key in _KEYWORDS:
            return key
        # Qwen3-Coder's template writes any other keyword of a schema as `<key>...</key>`.
        is_tag = self._pattern.match(f"<{key}>") or self._pattern.match(f"</{key}>")
        return (_SENTINEL if is_tag and not is_name else "") + self._escape_text(key)

    def _splits_token(self, text: str, offset: int) -> bool:
        for initial in self._initials.finditer(text, max(0, offset - self._longest), offset):
            if (match := self._pattern.match(text, initial.start())) and match.end() > offset:
                return True
        return False


def without_sentinels(text: str) -> str:
    return text.replace(_SENTINEL, "").replace(_TAG_SENTINEL, "")


def _is_unparsed_reply(content: str) -> bool:
    """Return whether an assistant's text holds its reasoning, for the template to take out.

    Such a text starts with a tag, or closes the prompt's `<think>` outside a sentence.
    """
    before, closed, _ = content.partition("</think>")
    is_mentioned = "<think>" in before or before.endswith(tuple(" `'\"("))
    return content.lstrip().startswith("<") or (bool(closed) and not is_mentioned)


def _hide_tags(text: str) -> str:
    return _TAG_START.sub(f"<{_TAG_SENTINEL}", text)


def _with_sentinel(token: str) -> str:
    """Put the sentinel after the token's first word. The pre-tokenizers of GPT-style vocabularies
    split there anyway, so the ids are those that the spelling has as ordinary text."""
    match = _FIRST_WORD.match(token)
    offset = match.end() if match else 1
    return token[:offset] + _SENTINEL + token[offset:]


def _trie_pattern(tokens: list[str]) -> str:
    """Return a regex for the longest of `tokens`, with common prefixes factored out.

    Vocabularies reserve up to thousands of tokens, which a flat regex would try at every `<`.
    """
    branches = [
        re.escape(initial) + _trie_pattern([token[1:] for token in group])
        for initial, group in itertools.groupby(sorted(filter(None, tokens)), lambda t: t[0])
    ]
    if "" in tokens:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
