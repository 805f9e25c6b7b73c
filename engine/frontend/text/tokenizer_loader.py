"""Loads a folder's tokenizer through transformers, mending what published ones get wrong."""

import codecs
import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers

from nibble.engine.checkpoint.config_json import read_json
from nibble.engine.errors import CheckpointError, ConfigError
from nibble.engine.frontend.text import tokenizer_cache
from nibble.engine.frontend.text.tokenizer import Tokenizer, Traits

_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.tiktoken", "token*.py")
_SETTINGS = ("tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt")


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer:
    # Without its files, transformers would quietly build a tokenizer that knows no words.
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise CheckpointError(
            f"{folder} holds no tokenizer: name one with --tokenizer, or send token ids with "
            "--skip-tokenizer-init"
        )
    # Untrusted, transformers would put a tokenizer of its own choosing in that one's place.
    if not trust_remote_code and _is_remote_code(folder):
        raise ConfigError(
            f"the tokenizer in {folder} is Python code from the model's repository: if you "
            "trust it, pass --trust-remote-code"
        )
    try:
        return _load(folder.absolute(), trust_remote_code)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"the tokenizer in {folder} cannot be loaded ({type(error).__name__}: {cause}): "
            "download its files again, or name another with --tokenizer"
        ) from None


def _load(folder: Path, trust_remote_code: bool) -> Tokenizer:
    @functools.cache
    def load_hf() -> Any:
        with _without_byte_order_marks(folder) as readable:
            return _from_pretrained(readable, _hints(folder), trust_remote_code)

    path = tokenizer_cache.path_for(folder, trust_remote_code)
    if kept := tokenizer_cache.read(path):
        return Tokenizer(*kept, load_hf)
    hf = load_hf()
    traits = _traits(hf)
    if not hasattr(hf, "backend_tokenizer"):
        return Tokenizer(traits, None, load_hf)
    # A copy: transformers' calls change padding and truncation in place, whenever a script likes.
    serialized = hf.backend_tokenizer.to_str()
    if traits.is_stock:
        tokenizer_cache.write(path, traits, serialized)
    return Tokenizer(traits, tokenizers.Tokenizer.from_str(serialized), load_hf)


def _traits(hf: Any) -> Traits:
    added = hf.added_tokens_decoder
    flagged = (id_ for id_, token in added.items() if token.special)
    is_own_class = type(hf).__module__.startswith("transformers.")
    return Traits(
        class_name=type(hf).__name__,
        size=max([len(hf), *(id_ + 1 for id_ in added)]),
        added_ids={str(token): id_ for id_, token in added.items()},
        special_ids=list({*flagged, *hf.all_special_ids}),
        named_tokens=hf.special_tokens_map,
        eos_token_id=hf.eos_token_id,
        chat_template=hf.chat_template,
        splits_special_tokens=bool(getattr(hf, "split_special_tokens", False)),
        is_stock=is_own_class and hasattr(hf, "backend_tokenizer"),
    )


def _from_pretrained(folder: Path, hints: Any, trust_remote_code: bool) -> Any:
    import transformers  # takes seconds, so the engine has been started first

    if trust_remote_code:
        _restore_moved_names()
    hf = transformers.AutoTokenizer.from_pretrained(
        folder, config=hints, trust_remote_code=trust_remote_code
    )
    # DeepSeek labels byte-level vocabularies as Llama's, a class that would drop their spaces.
    if type(hf).__name__ == "LlamaTokenizer" and _is_byte_level(folder):
        return transformers.TokenizersBackend.from_pretrained(folder)
    if not hasattr(hf, "backend_tokenizer"):
        _restore_added_tokens(hf, folder)
    return hf


def _restore_moved_names() -> None:
    """Kimi-K2's tokenizer, as copied into many quantized repositories, is for transformers 4."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from transformers.models.gpt2 import tokenization_gpt2

    vars(tokenization_gpt2).setdefault("bytes_to_unicode", bytes_to_unicode)


def _restore_added_tokens(hf: Any, folder: Path) -> None:
    """Kimi-K2's keeps its markers of calls and reasoning from transformers, and so from parsers."""
    from transformers import AddedToken

    listed = _settings(folder).get("added_tokens_decoder") or {}
    known = hf.added_tokens_decoder
    hf.add_tokens(
        [
            AddedToken(token["content"], special=token.get("special", False), normalized=False)
            for id_, token in listed.items()
            if int(id_) not in known and hf.convert_tokens_to_ids(token["content"]) == int(id_)
        ]
    )


def _settings(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.exists() else {}


def _is_remote_code(folder: Path) -> bool:
    return not (folder / "tokenizer.json").exists() and bool(_settings(folder).get("auto_map"))


def _is_byte_level(folder: Path) -> bool:
    path = folder / "tokenizer.json"
    decoder = (read_json(path).get("decoder") if path.exists() else None) or {}
    return any(step.get("type") == "ByteLevel" for step in decoder.get("decoders", [decoder]))


def _hints(folder: Path) -> Any:
    """What transformers picks a tokenizer's class by. Left to itself it would load the whole
    config, with the repository's code for that, and fail on things that no tokenizer needs."""
    import transformers

    path = folder / "config.json"
    settings = read_json(path) if path.exists() else {}
    hints = {"name_or_path": str(folder)}
    hints |= {key: settings[key] for key in ("tokenizer_class", "model_name") if key in settings}
    if (model_type := settings.get("model_type")) in transformers.CONFIG_MAPPING:
        return transformers.AutoConfig.for_model(model_type, **hints)
    return transformers.PreTrainedConfig(**hints)


@contextlib.contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """Some editors start a file with one, and transformers then cannot parse it."""
    files = (path for pattern in _SETTINGS for path in folder.glob(pattern))
    marked = {path for path in files if _starts_with(path, codecs.BOM_UTF8)}
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for path in folder.iterdir():
            if path in marked:
                Path(copy, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(copy, path.name).symlink_to(path.resolve())
        yield Path(copy)


def _starts_with(path: Path, prefix: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix
