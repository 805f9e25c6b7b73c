"""Finds the files that hold the text model's weights, and normalizes tensor names."""

import re
from pathlib import Path

from nibble.engine.checkpoint.config_json import read_config, read_json
from nibble.engine.errors import CheckpointError

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# These files hold other copies of the weights, or are not the model at all.
IGNORED_FILES = ("consolidated*", "adapter*", "expected*", "optimizer*")

# Some versions of transformers save Qwen3.5 with the wrapper's name three times over.
_WRAPPER = re.compile(
    r"^language_model\.(model\.(?=mtp\.))?|^model\.(?=mtp\.)|(?<=^model\.)(language_model\.)+"
)
_BACKBONE = re.compile(r"^backbone\.")
_DRAFT_LAYER = re.compile(r"^(model\.)?midlayer\.")  # EAGLE-3's only layer
_BARE = re.compile(r"(layers|embed_tokens|norm)\.")
_USUAL_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_OTHER_MODEL = re.compile(
    r"(model\.)?(mtp|(vision|audio|sound)_\w+|visual|embed_(vision|audio)|\w+_projector|mlp1|patch_merge_mlp)\."
)
# The config keys that may give the number of multi-token prediction (MTP) layers.
MTP_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
_SHARD = re.compile(r"(.+)-\d+-of-(\d+)\.safetensors")


def text_name(name: str) -> str:
    """The name that a tensor would have in a checkpoint of the text model alone."""
    if name.startswith("model.layers."):  # the fast path, for nearly all of some 100,000 names
        return name
    name = f"lm_{name}" if name.startswith("head.") else name  # DeepSeek-V4's
    name = _DRAFT_LAYER.sub("layers.0.", name)
    name = f"model.{name}" if _BARE.match(name) else _WRAPPER.sub("", name, count=1)
    return _BACKBONE.sub("model.", name)


def aliases(name: str) -> tuple[str, ...]:
    """The names that a checkpoint may give a module of the text model."""
    stems = "model.language_model.", "backbone.", "language_model.backbone."
    names = name, f"language_model.{name}", *(name.replace("model.", stem, 1) for stem in stems)
    # DeepSeek-V4 has no `model.`, and a config may give its experts' projections the usual names.
    parent, _, last = name.rpartition(".")
    if ".ffn." in name and last in _USUAL_PROJECTIONS:
        names += (f"{parent}.{_USUAL_PROJECTIONS[last]}",)
    return *names, "head" if name == "lm_head" else name.removeprefix("model.")


def mtp_layers(folder: Path) -> range:
    """The indices of the MTP layers that config.json declares. They follow the other layers."""
    config = read_config(folder) if (folder / "config.json").exists() else {}
    first = config.get("num_hidden_layers")
    count = next((config[key] for key in MTP_LAYER_KEYS if config.get(key) is not None), 0)
    if not isinstance(first, int) or not isinstance(count, int):
        return range(0)
    return range(first, first + count)


def is_text(name: str, mtp_indices: range) -> bool:
    """Whether a tensor belongs to the text model, and not to a vision tower or an MTP layer."""
    name = text_name(name)
    layer = _LAYER.match(name)
    return int(layer[1]) not in mtp_indices if layer else not _OTHER_MODEL.match(name)


def is_mtp(name: str, mtp_indices: range) -> bool:
    """Whether a tensor belongs to an MTP layer."""
    name = text_name(name)
    layer = _LAYER.match(name)
    return int(layer[1]) in mtp_indices if layer else name.startswith("mtp.")


def read_index(folder: Path, mtp: bool = False) -> dict[str, str]:
    """Map each tensor of the text model, or else of the `mtp` layers, to its file.

    Without an index, the map is empty.
    """
    if not (folder / INDEX_FILE).exists():
        return {}
    files = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
        raise CheckpointError(f"{folder / INDEX_FILE} has no weight_map from tensors to file names")
    mtp_indices, is_wanted = mtp_layers(folder), is_mtp if mtp else is_text
    return {name: file for name, file in files.items() if is_wanted(name, mtp_indices)}


def weight_files(folder: Path, index: dict[str, str]) -> list[Path]:
    """The safetensors files to read. It raises if any is missing."""
    listed = [folder / name for name in sorted(set(index.values()))]
    absent = [path.name for path in listed if not path.exists()]
    # Tools that merge shards into one file often leave the old index beside it.
    if len(absent) == len(listed) and (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if absent:
        raise CheckpointError(
            f"{folder / INDEX_FILE} names {len(absent)} missing file(s): {', '.join(absent[:5])}. "
            "Download or copy the model again"
        )
    return listed or _unlisted_files(folder)


def _unlisted_files(folder: Path) -> list[Path]:
    """The weight files of a folder that has no index."""
    found = [
        p for p in sorted(folder.glob("[!.]*.safetensors")) if not any(map(p.match, IGNORED_FILES))
    ]
    shards = {path: match for path in found if (match := _SHARD.fullmatch(path.name))}
    for stem, total in sorted({match.groups() for match in shards.values()}):
        count = sum(match.groups() == (stem, total) for match in shards.values())
        if count < int(total):
            raise CheckpointError(
                f"{folder} has only {count} of the files {stem}-*-of-{total}.safetensors. "
                "Download or copy the model again"
            )
    if found:
        return [folder / SINGLE_FILE] if folder / SINGLE_FILE in found else list(shards) or found
    others = sorted(p.name for p in folder.iterdir() if p.suffix in (".bin", ".pt", ".gguf"))
    if others:
        raise CheckpointError(
            f"{folder} has {others[0]} but no .safetensors weights, the only kind that Nibble "
            "reads. Load the model in transformers and save it with save_pretrained()"
        )
    raise CheckpointError(
        f"{folder} has no .safetensors weights. For random weights, pass --load-format dummy"
    )
