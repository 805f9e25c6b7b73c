"""Loads what the front end needs of a model: tokenizer, chat template and sampling defaults."""

import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.engine.checkpoint.config_json import read_config, read_json
from nibble.engine.checkpoint.hub import locate
from nibble.engine.config import EngineConfig
from nibble.engine.errors import ConfigError, RequestError
from nibble.engine.frontend.text.chat_template import ChatTemplate, read_template
from nibble.engine.frontend.text.tokenizer import Tokenizer
from nibble.engine.frontend.text.tokenizer_loader import load_tokenizer
from nibble.engine.params import SamplingParams

logger = logging.getLogger(__name__)

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", *_PENALTIES, "max_new_tokens")


@dataclass(frozen=True)
class ModelFiles:
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    model_type: str
    eos_token_ids: frozenset[int]
    defaults: dict[str, Any]  # fields of SamplingParams


def load_model_files(config: EngineConfig) -> ModelFiles:
    started = time.monotonic()
    if config.chat_template:
        read_template(config.chat_template)  # a wrong path is reported before any download
    folder = _locate(config.model, config.revision, config)
    hf_config = read_config(folder, config.hf_overrides)
    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file) if generation_file.exists() else {}
    defaults = _defaults(config, generation)
    # The model's EOS ids hold whatever --generation-config says. config.json's is only a fallback,
    # since it may be just its class's default, as in NVIDIA's MiniMax-M2.5.
    listed_eos = generation.get("eos_token_id")
    eos = [hf_config.get("eos_token_id") if listed_eos in (None, []) else listed_eos]
    eos.append(config.override_generation_config.get("eos_token_id"))

    tokenizer = template = None
    if not config.skip_tokenizer_init:
        if config.tokenizer or config.tokenizer_revision:
            name = config.tokenizer or config.model
            revision = config.revision if name == config.model else None
            folder = _locate(name, config.tokenizer_revision or revision, config)
        tokenizer = load_tokenizer(folder, config.trust_remote_code)
        template = ChatTemplate(
            tokenizer,
            config.chat_template,
            folder=folder,
            model_type=hf_config.get("model_type"),
            trust_control_tokens=config.trust_control_tokens,
        )
        eos.append(tokenizer.info.eos_token_id)
        if hf_config.get("model_type") == "gpt_oss":  # a tool call ends its reply, listed or not
            eos.append(tokenizer.added_ids.get("<|call|>"))
        logger.info("Loaded the tokenizer in %.1f s", time.monotonic() - started)
    ids = [id_ for value in eos for id_ in (value if isinstance(value, list) else [value])]
    eos_ids = frozenset(id_ for id_ in ids if isinstance(id_, int))
    return ModelFiles(tokenizer, template, hf_config.get("model_type", ""), eos_ids, defaults)


def _locate(name: str, revision: str | None, config: EngineConfig) -> Path:
    return locate(name, revision=revision, download_dir=config.download_dir, weights=False)


def _defaults(config: EngineConfig, generation: dict[str, Any]) -> dict[str, Any]:
    if config.generation_config in ("auto", "vllm"):
        settings = generation if config.generation_config == "auto" else {}
    else:
        path = Path(os.path.expanduser(config.generation_config))
        settings = read_json(path if path.is_file() else path / "generation_config.json")
    settings = settings | config.override_generation_config
    defaults = {name: settings[name] for name in _DEFAULTS if settings.get(name) is not None}
    if "max_new_tokens" in defaults:
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(
            f"in the generation config, {error}: correct it with --override-generation-config"
        ) from None
    if defaults:
        logger.info("Sampling defaults from the generation config: %s", defaults)
    return defaults
