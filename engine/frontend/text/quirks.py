"""Workarounds for published tokenizers and for the libraries that load them.

Every use of a private name of transformers or tokenizers belongs here. No library is patched.
"""

import codecs
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nibble.engine.checkpoint.config_json import read_json

_TEXT_FILES = ("tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt")
# Kimi-K2's tokenizer, as copied into many quantized repositories, is written for transformers 4.
_OLD_IMPORT = b"from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode"
_NEW_IMPORT = b"from transformers.convert_slow_tokenizer import bytes_to_unicode"


def disable_word_cache(backend: Any) -> None:
    """Turn off a fast tokenizer's cache of words, for which tokenizers has no public switch.

    Each thread would keep 10,000 words, at up to 8 KB apiece, to save a sixth of the time.
    """
    if resize_cache := getattr(backend.model, "_resize_cache", None):
        resize_cache(0)


@contextlib.contextmanager
def loadable_folder(folder: Path, trust_remote_code: bool) -> Iterator[Path]:
    """Yield `folder`, or a temporary copy in which files that transformers rejects are corrected.

    Those are files that an editor began with a byte order mark, and code with an outdated import.
    """
    corrected = {}
    for path in (path for pattern in _TEXT_FILES for path in folder.glob(pattern)):
        with path.open("rb") as file:
            if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
                corrected[path] = file.read()
    for path in folder.glob("token*.py") if trust_remote_code else ():
        if _OLD_IMPORT in (code := path.read_bytes()):
            corrected[path] = code.replace(_OLD_IMPORT, _NEW_IMPORT)
    if not corrected:
        yield folder
        return
    with tempfile.TemporaryDirectory() as parent:
        # transformers keeps remote code by its folder's name, so a random one would pile up copies.
        (copy := Path(parent, folder.name)).mkdir()
        for path in folder.iterdir():
            if path in corrected:
                (copy / path.name).write_bytes(corrected[path])
            else:
                (copy / path.name).symlink_to(path.resolve())
        yield copy


def is_mislabelled_as_llama(hf: Any, folder: Path) -> bool:
    """Whether a byte-level vocabulary is labelled as Llama's, as DeepSeek's are.

    That class would drop its spaces.
    """
    path = folder / "tokenizer.json"
    is_llama = type(hf).__name__ == "LlamaTokenizer"
    return is_llama and path.exists() and "ByteLevel" in decoder_types(read_json(path))


def decoder_types(tokenizer_json: dict[str, Any]) -> list[str]:
    """Return the types of the decoder's steps in a serialized fast tokenizer."""
    decoder = tokenizer_json.get("decoder")
    return [step.get("type") for step in decoder.get("decoders", [decoder])] if decoder else []


def restore_added_tokens(hf: Any, tokenizer_config: dict[str, Any]) -> None:
    """Register the added tokens that a Python tokenizer knows but does not pass to transformers.

    Kimi-K2's omits its markers of tool calls and reasoning, which the reply parsers need.
    """
    from transformers import AddedToken

    listed = tokenizer_config.get("added_tokens_decoder") or {}
    known = hf.added_tokens_decoder
    hf.add_tokens(
        [
            AddedToken(token["content"], special=token.get("special", False), normalized=False)
            for id_, token in listed.items()
            if int(id_) not in known and hf.convert_tokens_to_ids(token["content"]) == int(id_)
        ]
    )


def tiktoken_special_ids(hf: Any) -> dict[str, int]:
    """Return the special tokens of the tiktoken encoding inside a Python tokenizer, if it has one.

    Kimi's matches hundreds of reserved tokens in a text that transformers knows nothing of.
    """
    import tiktoken

    encodings = [value for value in vars(hf).values() if isinstance(value, tiktoken.Encoding)]
    return {text: e.encode_single_token(text) for e in encodings for text in e.special_tokens_set}
