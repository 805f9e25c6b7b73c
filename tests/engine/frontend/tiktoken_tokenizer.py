"""A tokenizer in the style of Kimi's: Python over tiktoken. Tests copy it into a model's folder."""

import base64
from pathlib import Path
from typing import ClassVar

import tiktoken
from transformers import PreTrainedTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

LETTERS = bytes_to_unicode()
BYTES = {letter: byte for byte, letter in LETTERS.items()}


class TikTokenizer(PreTrainedTokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, added_tokens_decoder, **settings):
        lines = map(str.split, Path(vocab_file).read_text().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        added = {str(token): id_ for id_, token in added_tokens_decoder.items()}
        self.model = tiktoken.Encoding(
            "test", pat_str=r" ?\S+|\s+", mergeable_ranks=ranks, special_tokens=added
        )
        spelt = map(self.model.decode_single_token_bytes, range(self.model.n_vocab))
        self.pieces = ["".join(LETTERS[byte] for byte in token) for token in spelt]
        super().__init__(added_tokens_decoder=added_tokens_decoder, **settings)

    @property
    def vocab_size(self):
        return self.model.n_vocab

    def get_vocab(self):
        return {piece: id_ for id_, piece in enumerate(self.pieces)}

    def decode(self, token_ids, **options):
        return super().decode(token_ids, **options) if options else self.model.decode(token_ids)

    def convert_tokens_to_string(self, tokens):
        return bytes(BYTES[letter] for letter in "".join(tokens)).decode(errors="replace")

    def _tokenize(self, text):
        return [self.pieces[id_] for id_ in self.model.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, token):
        return self.pieces.index(token)

    def _convert_id_to_token(self, index):
        return self.pieces[index]
