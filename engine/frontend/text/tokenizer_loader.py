"""Loads a folder's tokenizer, from the tokenizer cache or else through transformers."""

import functools
import json
from pathlib import Path
from typing import Any

import tokenizers

from nibble.engine.checkpoint.config_json import read_json
from nibble.engine.errors import CheckpointError, ConfigError
from nibble.engine.frontend.text import quirks, tokenizer_cache
from nibble.engine.frontend.text.tokenizer import Tokenizer, TokenizerInfo

_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.tiktoken", "token*.py")
_TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/*", "tokenizer_config.json")


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer:
    # Without its files, transformers would quietly build a tokenizer that knows no words.
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise CheckpointError(
            f"{folder} holds no tokenizer: name one with --tokenizer, or send token ids with "
            "--skip-tokenizer-init"
        )
    # Without trust_remote_code, transformers would quietly substitute a tokenizer of its own.
    if not trust_remote_code and _is_remote_code(folder):
        raise ConfigError(
            f"the tokenizer in {folder} is Python code from the model's repository: if you "
            "trust it, pass --trust-remote-code"
        )
    try:
        return _load(folder.absolute(), trust_remote_code)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        if isinstance(error, UnicodeDecodeError):  # which holds the bytes, but not their file
            paths = (path for pattern in _TEMPLATE_FILES for path in folder.glob(pattern))
            damaged = (
                f"{path} is not UTF-8" for path in paths if path.read_bytes() == error.object
            )
            cause = next(damaged, cause)
        raise CheckpointError(
            f"the tokenizer in {folder} cannot be loaded ({type(error).__name__}: {cause}): "
            "download its files again, or name another with --tokenizer"
        ) from None


def _load(folder: Path, trust_remote_code: bool) -> Tokenizer:
    @functools.cache
    def load_hf() -> Any:
        with quirks.loadable_folder(folder, trust_remote_code) as loadable:
            return _from_pretrained(loadable, _minimal_config(folder), trust_remote_code)

    path = tokenizer_cache.path_for(folder, trust_remote_code)
    if cached := tokenizer_cache.read(path):
        return Tokenizer(*cached, load_hf)
    hf = load_hf()
    if not hasattr(hf, "backend_tokenizer"):
        return Tokenizer(_info(hf, []), None, load_hf)
    # We use a copy, since a script's calls to `hf` change its padding and truncation in place.
    serialized = hf.backend_tokenizer.to_str()
    info = _info(hf, quirks.decoder_types(json.loads(serialized)))
    if info.is_builtin_fast:
        tokenizer_cache.write(path, info, serialized)
    return Tokenizer(info, tokenizers.Tokenizer.from_str(serialized), load_hf)


def _info(hf: Any, decoder_types: list[str]) -> TokenizerInfo:
    added = hf.added_tokens_decoder
    flagged = (id_ for id_, token in added.items() if token.special)
    is_builtin = type(hf).__module__.startswith("transformers.")
    return TokenizerInfo(
        class_name=type(hf).__name__,
        size=max([len(hf), *(id_ + 1 for id_ in added)]),
        added_ids={str(token): id_ for id_, token in added.items()},
        special_ids=list({*flagged, *hf.all_special_ids}),
        special_tokens_map=hf.special_tokens_map,
        eos_token_id=hf.eos_token_id,
        chat_template=hf.chat_template,
        split_special_tokens=bool(getattr(hf, "split_special_tokens", False)),
        decoder_types=decoder_types,
        is_builtin_fast=is_builtin and hasattr(hf, "backend_tokenizer"),
    )


def _from_pretrained(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    import transformers  # takes seconds, so the engine has been started first

    hf = transformers.AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=trust_remote_code
    )
    if quirks.is_mislabelled_as_llama(hf, folder):
        return transformers.TokenizersBackend.from_pretrained(folder)
    if not hasattr(hf, "backend_tokenizer"):
        quirks.restore_added_tokens(hf, _tokenizer_config(folder))
    return hf


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.exists() else {}


def _is_remote_code(folder: Path) -> bool:
    is_fast = (folder / "tokenizer.json").exists()
    return not is_fast and bool(_tokenizer_config(folder).get("auto_map"))


def _minimal_config(folder: Path) -> Any:
    """Return a model config with only the keys by which transformers picks a tokenizer's class.

    Without one it would load the whole config, run the repository's code for that, and fail on
    things that no tokenizer needs.
    """
    import transformers

    path = folder / "config.json"
    config = read_json(path) if path.exists() else {}
    keys = {"name_or_path": str(folder)}
    keys |= {key: config[key] for key in ("tokenizer_class", "model_name") if key in config}
    if (model_type := config.get("model_type")) in transformers.CONFIG_MAPPING:
        return transformers.AutoConfig.for_model(model_type, **keys)
    return transformers.PreTrainedConfig(**keys)
