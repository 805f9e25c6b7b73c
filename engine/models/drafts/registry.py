"""Tells which kind of draft a folder holds, and describes it."""

from pathlib import Path
from typing import Any

from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.errors import ConfigError
from nibble.engine.layers.architecture import Architecture
from nibble.engine.layers.drafts.architecture import DraftArchitecture
from nibble.engine.models.drafts import block, eagle3, mtp
from nibble.engine.models.hf_config import HFConfig


def read_draft_config(folder: Path) -> dict[str, Any]:
    """Read a draft's config.json, with the keys of each layout's sections at the top level."""
    layers = HFConfig(read_config(folder)).section("transformer_layer_config")
    return flatten_sections(read_config(folder, layers.values))


def flatten_sections(hf_config: dict[str, Any]) -> dict[str, Any]:
    config = HFConfig(hf_config)
    proposals = config.section("speculators_config").get_list("proposal_methods", dict)
    sections = (config.section(name).values for name in ("eagle_config", "dflash_config"))
    merged: dict[str, Any] = {}
    for values in (*proposals[:1], *sections, config.values):
        merged |= {key: value for key, value in values.items() if value is not None}
    return {**config.values, **merged}


def draft_method(hf_config: dict[str, Any]) -> str:
    """Return the method that a result of `read_draft_config` is for. A whole model means MTP."""
    config = HFConfig(hf_config)
    names = config.get_list("architectures", str)
    kind = " ".join([str(hf_config.get("speculators_model_type")), *names]).lower()
    if "eagle3" in kind:
        return "eagle3"
    if "dspark" in kind or "dflash" in kind:
        return "dspark" if "dspark" in kind or config.has("markov_rank") else "dflash"
    if str(hf_config.get("model_type")) in mtp.FAMILIES:
        return "mtp"
    found = " ".join(names) or "a model whose config.json lists no architectures"
    raise ConfigError(f"{found} is not an EAGLE-3, DFlash or DSpark draft")


def describe_draft(hf_config: dict[str, Any], target: Architecture) -> DraftArchitecture:
    """Describe a draft that is a model of its own, and check all that needs no weights."""
    config, method = HFConfig(hf_config), draft_method(hf_config)
    if method == "eagle3":
        return eagle3.describe(config, target)
    return block.describe(config, target, method)
