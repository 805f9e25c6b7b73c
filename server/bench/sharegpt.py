"""Reads ShareGPT files, and samples conversations from them as `vllm bench serve` does."""

import json
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from nibble.engine.errors import ConfigError
from nibble.server.bench.prompts import Conversation, Sample, numbered_lines, read_dataset

_ROLES = dict.fromkeys(("human", "user"), "user") | {"system": "system"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "assistant", "bing", "bard", "model"), "assistant")
# vLLM's limits on a conversation's first exchange, in tokens.
_MIN_TOKENS, _MAX_PROMPT_TOKENS, _MAX_TOTAL_TOKENS = 4, 1024, 2048

TokenCounter = Callable[[str], Awaitable[int]]


class Transcript(NamedTuple):
    """One recorded conversation."""

    system: str
    exchanges: list[tuple[str, str]]  # a user's message, and the assistant's answer


def read_transcripts(path: str) -> list[Transcript]:
    """Read a JSON array of conversations, or JSON Lines with one on each line."""
    entries = _entries(path, read_dataset(path))
    transcripts = [found for found in map(_transcript, entries) if found.exchanges]
    if not transcripts:
        raise ConfigError(
            f"{path} holds no conversation in which a user gets an answer. An entry looks like "
            '{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hi"}]}'
        )
    if skipped := len(entries) - len(transcripts):
        print(
            f"Skipped {skipped:,} of {len(entries):,} entries, in which no user gets an answer",
            file=sys.stderr,
        )
    return transcripts


def _entries(path: str, text: str) -> list[Any]:
    line = 0  # of JSON Lines; 0 while the file is parsed whole
    try:
        try:
            document = json.loads(text)
            return document if isinstance(document, list) else [document]
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
        entries = []
        for line, content in numbered_lines(text):  # noqa: B007
            entries.append(json.loads(content))
        return entries
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {line or error.lineno}: not JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read as JSON: {error}") from None


def _transcript(entry: Any) -> Transcript:
    """An entry's exchanges, up to the first message that is empty, a tool's or out of turn."""
    messages = [_message(message) for message in _messages(entry)]
    first = next((i for i, (role, _) in enumerate(messages) if role == "user"), len(messages))
    system = "\n\n".join(text for role, text in messages[:first] if role == "system")
    exchanges = []
    for question, answer in zip(messages[first::2], messages[first + 1 :: 2], strict=False):
        if (question[0], answer[0]) != ("user", "assistant") or not (question[1] and answer[1]):
            break
        exchanges.append((question[1], answer[1]))
    return Transcript(system, exchanges)


def _messages(entry: Any) -> list[Any]:
    keys = ("conversations", "conversation", "messages") if isinstance(entry, dict) else ()
    return next((entry[key] for key in keys if isinstance(entry.get(key), list)), [])


def _message(message: Any) -> tuple[str | None, str]:
    """The role and text of a message in ShareGPT's form or in OpenAI's."""
    if not isinstance(message, dict):
        return None, ""
    role = _ROLES.get(str(message.get("from") or message.get("role")).strip().lower())
    text = message.get("value") or message.get("content")
    # Scraped text may hold half of a surrogate pair, which tokenizers and servers refuse.
    return role, text.encode(errors="replace").decode() if isinstance(text, str) else ""


class Sampler:
    """Hands out conversations in order, and counts the tokens of only those that it reaches.

    Each run goes on where the last one stopped, so that it does not find its prompts cached.
    """

    def __init__(
        self,
        transcripts: list[Transcript],
        count_tokens: TokenCounter,
        output_length: int | None,
        num_requests: int,
        chat: bool,
    ) -> None:
        self._unread: Iterator[Transcript] = iter(transcripts)
        self._count_tokens, self._output_length = count_tokens, output_length
        self._num_requests, self._chat = num_requests, chat
        self._usable: list[Conversation] = []
        self._num_taken = 0

    async def take(self, count: int, oversample: bool) -> list[Conversation]:
        """The next `count` conversations. With `oversample`, a short file's are repeated."""
        first = self._num_taken
        while len(self._usable) < first + count and (transcript := next(self._unread, None)):
            if conversation := await self._conversation(transcript):
                self._usable.append(conversation)
        if not self._usable:
            raise ConfigError(
                f"no conversation in --dataset-path begins with a prompt of {_MIN_TOKENS} to "
                f"{_MAX_PROMPT_TOKENS} tokens and an answer of at least {_MIN_TOKENS}, together at "
                f"most {_MAX_TOTAL_TOKENS}. --dataset-name custom has no such limits"
            )
        self._num_taken += count if oversample else min(count, len(self._usable))
        return [self._usable[i % len(self._usable)] for i in range(first, self._num_taken)]

    async def _conversation(self, transcript: Transcript) -> Conversation | None:
        """The requests for a transcript, or None if its first exchange is outside vLLM's limits."""
        (question, answer), *later = transcript.exchanges[: self._num_requests]
        prompt_tokens, max_tokens = await self._count_tokens(question), await self._length(answer)
        if (
            not _MIN_TOKENS <= prompt_tokens <= _MAX_PROMPT_TOKENS
            or prompt_tokens + max_tokens > _MAX_TOTAL_TOKENS
            or (max_tokens < _MIN_TOKENS and not self._output_length)
        ):
            return None
        first = Sample(question, max_tokens)
        if transcript.system and self._chat:
            system = {"role": "system", "content": transcript.system}
            first = Sample([system, {"role": "user", "content": question}], max_tokens)
        elif transcript.system:
            first = Sample(f"{transcript.system}\n\n{question}", max_tokens)
        return [first, *[Sample(text, await self._length(reply)) for text, reply in later]]

    async def _length(self, answer: str) -> int:
        return self._output_length or max(1, await self._count_tokens(answer))
