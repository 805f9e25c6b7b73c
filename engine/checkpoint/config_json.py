"""Reads config.json into one form, whichever version of transformers saved it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nibble.engine.errors import CheckpointError


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Read config.json with the text model's keys at the top level, and apply `overrides`.

    The result always has `dtype` (perhaps None) and `rope_parameters`. The latter has `rope_type`
    and `rope_theta` only if the file gives them, since defaults differ by family. `overrides` may
    use the keys of transformers 4 or 5.
    """
    path = Path(folder) / "config.json"
    if not path.exists():
        raise CheckpointError(
            f"{folder} has no config.json; give the folder of a model in Hugging Face's layout"
        )
    config = _flatten_text_config(read_json(path))
    overrides = _flatten_text_config(overrides or {})
    dtype = _dtype(overrides) or _dtype(config)
    rope = _rope(config, path) | _rope(overrides, "--hf-overrides")
    if overrides.get("rope_scaling", True) is None and "rope_parameters" not in overrides:
        rope["rope_type"] = "default"
    if type(count := overrides.get("num_hidden_layers")) is int:
        # These lists overrule num_hidden_layers, so they must be shortened with it.
        lists = "layers_block_type", "hybrid_override_pattern"
        config |= {k: config[k][:count] for k in lists if isinstance(config.get(k), list | str)}
    config |= overrides
    for old in ("torch_dtype", "rope_scaling", "rope_theta"):
        config.pop(old, None)
    return config | {"dtype": dtype, "rope_parameters": rope}


def _flatten_text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    outer = dict(config)
    text = outer.pop("text_config", None) or outer.pop("llm_config", None)
    if not isinstance(text, dict):
        return outer
    if outer.get("tie_word_embeddings"):  # lm_head belongs to the multimodal wrapper
        text = text | {"tie_word_embeddings": True}
    # Gemma 4 lists the token that ends a turn in its wrapper alone.
    own, wrappers = text.get("eos_token_id"), outer.get("eos_token_id")
    if isinstance(wrappers, list) and own is not None:
        own = own if isinstance(own, list) else [own]
        text = text | {"eos_token_id": own + [id_ for id_ in wrappers if id_ not in own]}
    return outer | {k: v for k, v in text.items() if v is not None or k not in outer}


def _dtype(config: Mapping[str, Any]) -> str | None:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return str(dtype).removeprefix("torch.") if dtype else None


def _rope(config: Mapping[str, Any], origin: Path | str) -> dict[str, Any]:
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        given = config.get(key) or {}
        if not isinstance(given, dict):
            raise CheckpointError(f"{origin}: {key} must be an object, not {given!r}")
        rope |= {name: value for name, value in given.items() if value is not None}
        if "type" in rope:
            legacy_type = rope.pop("type")
            rope["rope_type"] = given.get("rope_type") or legacy_type
    return {name: value for name, value in rope.items() if value is not None}
