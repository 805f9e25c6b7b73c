"""Converts the keywords of vLLM's `LLM` to an EngineConfig, by the rules of the server's flags."""

import difflib
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from nibble.engine.config import EngineConfig
from nibble.engine.errors import ConfigError
from nibble.engine.frontend import vllm_compat

logger = logging.getLogger(__name__)

_SERVER_ONLY = ("served_model_name", "reasoning_parser")


def engine_config(model: str | os.PathLike[str], keywords: Mapping[str, Any]) -> EngineConfig:
    given = _given_options(keywords)
    try:
        for warning in vllm_compat.check_vllm_args(given):
            logger.warning("%s", _as_keywords(warning))
    except ConfigError as error:
        raise ConfigError(_as_keywords(str(error))) from None
    if given.get("max_model_len") in (-1, "auto"):
        del given["max_model_len"]
    return vllm_compat.build_engine_config(given | {"model": os.fspath(model)})


def _given_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that are set. Those that only vLLM has are spelt as its flags."""
    given = {}
    for name, value in keywords.items():
        flag = name.replace("_", "-")
        if vllm_compat.is_vllm_only(flag):
            if value or flag not in vllm_compat.REFUSED:
                given[flag] = value
        elif name in (*vllm_compat.ENGINE_ARGS, *_SERVER_ONLY):
            given[name] = value
        else:
            close = difflib.get_close_matches(name, vllm_compat.ENGINE_ARGS, n=1)
            hint = f"did you mean {close[0]}?" if close else "leave it out"
            raise ConfigError(f"LLM has no keyword {name}: {hint}")
    return {name: value for name, value in given.items() if value is not None}


def _as_keywords(message: str) -> str:
    """Rewrite the flags that a message names as the keywords of `LLM`."""
    return re.sub(r"--(?:no-)?([a-z][\w-]*)", lambda flag: flag[1].replace("-", "_"), message)
