"""A model's tokenizer, made safe for threads, for huge prompts and for streaming."""

import functools
import json
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from nibble.engine.frontend.text.detokenizer import REPLACEMENT, ByteDetokenizer, WindowDetokenizer
from nibble.engine.ipc.protocol import GrammarVocabulary
from nibble.engine.params import unicode

_CHUNK = 32768  # characters that are tokenized at a time to size up a long text
_CUT_SLACK = 64  # more tokens than cutting a text in two can add

# Byte-level vocabularies spell a printable byte as itself, and number the others from 256 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's byte fallback
_SENTENCEPIECE_STEPS = {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}


@dataclass(frozen=True)
class Traits:
    """What transformers knows of a tokenizer beside its algorithm, as plain JSON."""

    class_name: str
    size: int
    added_ids: dict[str, int]
    special_ids: list[int]
    named_tokens: dict[str, str]  # bos_token and its like
    eos_token_id: int | None
    chat_template: str | dict[str, str] | None
    splits_special_tokens: bool
    is_stock: bool  # transformers' own class around a Rust tokenizer, which can do without it


class Tokenizer:
    """`backend` is a Rust tokenizer of our own, or None for one written in Python.

    added_ids    the ids of the added tokens, by their text
    special_ids  those that skip_special_tokens leaves out
    """

    def __init__(self, traits: Traits, backend: Any, load_hf: Callable[[], Any]) -> None:
        self.traits, self._load_hf = traits, load_hf
        self.added_ids, self.special_ids = traits.added_ids, frozenset(traits.special_ids)
        self._added_text = {id_: text for text, id_ in self.added_ids.items()}
        self._size = traits.size  # a model may have more rows
        self._backend = backend
        if backend is not None:
            _configure(backend, traits)
        self._anchor = self.encode("a", add_special_tokens=False)
        self._spelling = _Memo(self._spell)
        steps = _decoder_steps(self._backend)
        self._byte_level = steps == {"ByteLevel"}
        self._spelt_in_bytes = self._byte_level or bool(steps and steps <= _SENTENCEPIECE_STEPS)

    @functools.cached_property
    def hf(self) -> Any:
        """transformers' object. The first use may take seconds."""
        return self._load_hf()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        unicode("prompt", text)
        if self._backend is None:
            return self.hf(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        # The batch call is the one that lets go of the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def overflowing_tail(self, text: str, limit: int) -> str | None:
        """An end of `text` that alone has over `limit` tokens, or None if the text is too short
        to tell. The work grows with `limit`, not with the text."""
        if len(text) <= max(_CHUNK, 4 * limit):
            return None
        count = 0
        for start in range(len(text) - _CHUNK, 0, -_CHUNK):
            count += len(self.encode(text[start : start + _CHUNK], False)) - _CUT_SLACK
            if count > limit:
                return text[start:]
        return None

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        hidden = self.special_ids if skip_special_tokens else ()
        known = [token for token in token_ids if token < self._size and token not in hidden]
        if self._backend is None:
            return self.hf.decode(known)
        return self._backend.decode(known, skip_special_tokens=False)

    def piece(self, token: int) -> Any:
        """As the vocabulary writes the token, or None if it has no such id."""
        if token >= self._size:
            return None
        if self._backend is None:
            return self.hf.convert_ids_to_tokens(token)
        return self._backend.id_to_token(token)

    def token_bytes(self, token: int) -> bytes:
        """As the token stands inside a text: with its leading space, or part of a character."""
        return self._spelling[token]

    def token_text(self, token: int) -> str:
        return self._spelling[token].decode(errors="replace")

    def stream(
        self, prompt: Sequence[int], skipped_ids: Container[int]
    ) -> ByteDetokenizer | WindowDetokenizer:
        """A decoder of the tokens that follow `prompt`."""
        if self._spelt_in_bytes:
            return ByteDetokenizer(self._spelling, skipped_ids)
        return WindowDetokenizer(self.decode, prompt, skipped_ids)

    def _spell(self, token: int) -> bytes:
        if token in self._added_text:
            return self._added_text[token].encode()
        piece = self.piece(token)
        if not isinstance(piece, str):
            return piece or b""
        if not self._byte_level:
            # Alone, a token would lose its leading space.
            text = self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]
            if REPLACEMENT not in text:
                return text.encode()
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
        if _BYTE_OF.keys() >= set(piece):
            return bytes(_BYTE_OF[letter] for letter in piece)
        return piece.encode() if self._byte_level else text.encode()


class _Memo(dict[int, bytes]):
    """Filled as tokens come up, since spelling a whole vocabulary would delay start-up."""

    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell = spell

    def __missing__(self, token: int) -> bytes:
        return self.setdefault(token, self._spell(token))


def _configure(backend: Any, traits: Traits) -> None:
    backend.encode_special_tokens = traits.splits_special_tokens
    backend.no_truncation()
    backend.no_padding()
    # Each thread would keep 10,000 words, at up to 8 KB apiece, to save a sixth of the time.
    if resize_cache := getattr(backend.model, "_resize_cache", None):
        resize_cache(0)


def _decoder_steps(backend: Any) -> set[str]:
    if backend is None or backend.decoder is None:
        return set()
    decoder = json.loads(backend.decoder.__getstate__())
    return {step["type"] for step in decoder.get("decoders", [decoder])}


def vocabulary_of(tokenizer: Tokenizer, size: int) -> GrammarVocabulary:
    """The tokenizer as grammars see it, for a model with `size` logits."""
    tags = (id_ for text, id_ in tokenizer.added_ids.items() if text[:1] + text[-1:] == "<>")
    special = sorted(id_ for id_ in tokenizer.special_ids.union(tags) if id_ < size)
    return GrammarVocabulary([tokenizer.token_bytes(token) for token in range(size)], special)
