"""A model's tokenizer, made safe for threads, for huge prompts and for streaming."""

import functools
import operator
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from nibble.engine.frontend.text import quirks
from nibble.engine.frontend.text.control_tokens import ChatPrompt
from nibble.engine.frontend.text.detokenizer import REPLACEMENT, ByteDetokenizer, WindowDetokenizer
from nibble.engine.ipc.protocol import GrammarVocabulary
from nibble.engine.params import unicode

_CHUNK_CHARS = 32768  # a long text is tokenized in chunks of this size to see if it overflows
_CUT_SLACK = 64  # more tokens than cutting a text in two can add
_BATCH_SIZE = 1024  # pieces of one prompt that are encoded at a time

# A byte-level vocabulary writes a printable byte as itself, and numbers the others from 256 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's byte fallback
_SENTENCEPIECE_DECODERS = {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}


@dataclass(frozen=True)
class TokenizerInfo:
    """What transformers knows about a tokenizer besides its algorithm, as plain JSON."""

    class_name: str
    size: int
    added_ids: dict[str, int]
    special_ids: list[int]
    special_tokens_map: dict[str, str]  # bos_token, eos_token and so on
    eos_token_id: int | None
    chat_template: str | dict[str, str] | None
    split_special_tokens: bool
    decoder_types: list[str]  # the steps of a fast tokenizer's decoder
    is_builtin_fast: bool  # a fast tokenizer of one of transformers' own classes


class Tokenizer:
    """Encodes, decodes and applies chat templates, from any thread.

    backend      our own copy of a fast (Rust) tokenizer, or None for one written in Python
    added_ids    the ids of the added tokens, by their text
    special_ids  the ids that skip_special_tokens leaves out
    """

    def __init__(self, info: TokenizerInfo, backend: Any, load_hf: Callable[[], Any]) -> None:
        self.info, self._load_hf = info, load_hf
        self.added_ids, self.special_ids = info.added_ids, frozenset(info.special_ids)
        self._added_text = {id_: text for text, id_ in self.added_ids.items()}
        self._size = info.size  # the model's embedding may have more rows
        self._backend = backend
        if backend is not None:
            backend.encode_special_tokens = info.split_special_tokens
            backend.no_truncation()
            backend.no_padding()
            quirks.disable_word_cache(backend)
        self._anchor = self.encode("a", add_special_tokens=False)
        self._token_bytes = _LazyTokenBytes(self._compute_token_bytes)
        decoders = set(info.decoder_types)
        self._byte_level = decoders == {"ByteLevel"}
        is_sentencepiece = bool(decoders) and decoders <= _SENTENCEPIECE_DECODERS
        self._tokens_have_fixed_bytes = self._byte_level or is_sentencepiece

    @functools.cached_property
    def matched_tokens(self) -> tuple[dict[str, int], frozenset[int]]:
        """The ids of all tokens that are matched in a text, and those that count as special."""
        unlisted = quirks.tiktoken_special_ids(self.hf) if self._backend is None else {}
        unlisted = {text: id_ for text, id_ in unlisted.items() if text not in self.added_ids}
        return self.added_ids | unlisted, self.special_ids.union(unlisted.values())

    @functools.cached_property
    def hf(self) -> Any:
        """transformers' tokenizer. The first use may import torch, which takes seconds."""
        return self._load_hf()

    def apply_chat_template(self, source: str, messages: list[Any], options: dict[str, Any]) -> str:
        """Render `messages` with the Jinja template `source`, in transformers' sandbox."""
        renderer = self._chat_renderer
        return renderer.apply_chat_template(
            messages, chat_template=source, tokenize=False, **options
        )

    @functools.cached_property
    def _chat_renderer(self) -> Any:
        if not self.info.is_builtin_fast:  # the class may extend the method, as Kimi-K2.5's does
            return self.hf
        # The base class has the same method, and imports in a third of the time, without torch.
        from transformers import PreTrainedTokenizerBase

        return PreTrainedTokenizerBase(**self.info.special_tokens_map)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of a text. In a ChatPrompt, no token spans one of the breaks."""
        unicode("prompt", text)
        if not (isinstance(text, ChatPrompt) and text.breaks):
            return self._encode_batch([text], add_special_tokens)[0]
        first, *rest = text.pieces()
        ids = self.encode(first, False)
        for start in range(0, len(rest), _BATCH_SIZE):
            ids += self._encode_mid_text(rest[start : start + _BATCH_SIZE])
        if not add_special_tokens:
            return ids
        wrapped = self.encode("a")
        start = wrapped.index(self._anchor[0])
        return [*wrapped[:start], *ids, *wrapped[start + len(self._anchor) :]]

    def _encode_mid_text(self, pieces: list[str]) -> list[int]:
        """Encode pieces without the space that SentencePiece adds at the start of a text.

        Each is encoded after a character that does not merge with it, whose ids are then dropped.
        """
        leads = ["0" if piece[:1].isalpha() else "a" for piece in pieces]
        lead_ids = {"0": self.encode("0", False), "a": self._anchor}
        encoded = self._encode_batch(list(map(operator.add, leads, pieces)), False)
        ids = []
        for lead, piece, with_lead in zip(leads, pieces, encoded, strict=True):
            count = len(lead_ids[lead])
            is_apart = with_lead[:count] == lead_ids[lead]
            ids += with_lead[count:] if is_apart else self.encode(piece, False)
        return ids

    def _encode_batch(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if self._backend is None:
            return self.hf(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        # Only the batch call releases the GIL.
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def overflowing_tail(self, text: str, limit: int) -> str | None:
        """Return a suffix of `text` that alone has over `limit` tokens, or None if the text is
        too short to tell. The work grows with `limit`, not with the text."""
        if len(text) <= max(_CHUNK_CHARS, 4 * limit):
            return None
        prompt = text if isinstance(text, ChatPrompt) else ChatPrompt(text)
        count = 0
        for start in range(len(text) - _CHUNK_CHARS, 0, -_CHUNK_CHARS):
            count += len(self.encode(prompt.part(start, start + _CHUNK_CHARS), False)) - _CUT_SLACK
            if count > limit:
                return prompt.part(start, len(text))
        return None

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        skipped = self.special_ids if skip_special_tokens else ()
        known = [token for token in token_ids if token < self._size and token not in skipped]
        if self._backend is None:
            return self.hf.decode(known)
        if len(known) > _CHUNK_CHARS:  # only the batch call releases the GIL
            return self._backend.decode_batch([known], skip_special_tokens=False)[0]
        return self._backend.decode(known, skip_special_tokens=False)

    def id_to_token(self, token: int) -> Any:
        """Return the token as the vocabulary writes it, or None if there is no such id."""
        if token >= self._size:
            return None
        if self._backend is None:
            return self.hf.convert_ids_to_tokens(token)
        return self._backend.id_to_token(token)

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token stands for in the middle of a text. They include its
        leading space, and may be only part of a character."""
        return self._token_bytes[token]

    def token_text(self, token: int) -> str:
        return self._token_bytes[token].decode(errors="replace")

    def detokenizer(
        self, prompt: Sequence[int], skipped_ids: Container[int]
    ) -> ByteDetokenizer | WindowDetokenizer:
        """Return an incremental detokenizer for the tokens that follow `prompt`."""
        if self._tokens_have_fixed_bytes:
            return ByteDetokenizer(self._token_bytes, skipped_ids)
        return WindowDetokenizer(self.decode, prompt, skipped_ids)

    def _compute_token_bytes(self, token: int) -> bytes:
        if token in self._added_text:
            return self._added_text[token].encode()
        piece = self.id_to_token(token)
        if not isinstance(piece, str):
            return piece or b""
        if not self._byte_level:
            # Decoded alone, a token would lose its leading space.
            text = self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]
            if REPLACEMENT not in text:
                return text.encode()
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
        if _BYTE_OF.keys() >= set(piece):
            return bytes(_BYTE_OF[letter] for letter in piece)
        return piece.encode() if self._byte_level else text.encode()


class _LazyTokenBytes(dict[int, bytes]):
    """Each token's bytes, computed on first use: the whole vocabulary would delay start-up."""

    def __init__(self, compute: Callable[[int], bytes]) -> None:
        self._compute = compute

    def __missing__(self, token: int) -> bytes:
        return self.setdefault(token, self._compute(token))


def vocabulary_of(tokenizer: Tokenizer, size: int) -> GrammarVocabulary:
    """Describe the tokenizer to the grammar matcher, for a model with `size` logits."""
    tags = (id_ for text, id_ in tokenizer.added_ids.items() if text[:1] + text[-1:] == "<>")
    special = sorted(id_ for id_ in tokenizer.special_ids.union(tags) if id_ < size)
    return GrammarVocabulary([tokenizer.token_bytes(token) for token in range(size)], special)
