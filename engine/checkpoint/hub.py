"""Resolves a model's name to a local folder, downloading it from a hub if need be."""

import glob
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.checkpoint.files import IGNORED_FILES, SINGLE_FILE, read_index
from nibble.engine.config import EngineConfig
from nibble.engine.errors import CheckpointError

logger = logging.getLogger(__name__)

# These match the configs, the index, the tokenizer and its code, and chat templates.
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")


def locate(
    name: str,
    *,
    revision: str | None = None,
    download_dir: str | None = None,
    weights: bool,
    mtp: bool = False,
) -> Path:
    """The model's folder. For a hub repository, download its small files and perhaps `weights`.

    The weights are those of the text model or, with `mtp`, those of its MTP layers.
    """
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return path
    if path.is_file():
        raise CheckpointError(f"{name} is a file; give the folder that holds config.json")
    if not name or name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1:
        raise CheckpointError(f"the model folder {name!r} does not exist")
    use_modelscope = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
    download = _from_modelscope if use_modelscope else _from_hugging_face

    def fetch(wanted: Sequence[str], unwanted: Sequence[str] = ()) -> Path:
        return download(name, revision, download_dir, list(wanted), list(unwanted))

    # Subfolders such as original/, metal/ and onnx/ hold the model again, for other engines.
    folder = fetch(SMALL_FILES, ["*/*"])
    if not weights:
        return folder
    what = "MTP layers" if mtp else "weights"
    logger.info("Downloading the %s of %s, unless they are cached", what, name)
    folder = fetch(
        [glob.escape(file) for file in sorted({*read_index(folder, mtp).values()})] or [SINGLE_FILE]
    )
    if not any(folder.glob("*.safetensors")):
        folder = fetch(["*.safetensors"], ["*/*", *IGNORED_FILES])
    return folder


def locate_config(config: EngineConfig) -> tuple[Path, dict[str, Any]]:
    """Return the model's folder and its config.json with the overrides. No weights are fetched."""
    where: dict[str, Any] = {"revision": config.revision, "download_dir": config.download_dir}
    folder = locate(config.model, weights=False, **where)
    return folder, read_config(folder, config.hf_overrides)


def _from_hugging_face(
    name: str, revision: str | None, cache: str | None, wanted: list[str], unwanted: list[str]
) -> Path:
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            cache_dir=cache,
            allow_patterns=wanted,
            ignore_patterns=unwanted,
        )
    except Exception as error:  # the client raises its own, its HTTP library's and the system's
        # Offline, a cache that another program filled may lack only files that nothing reads.
        # Whatever else it lacks is named when it is opened.
        if partial := getattr(error, "snapshot_path", None):
            return Path(partial)
        raise CheckpointError(_explain(error, name, revision)) from error
    return Path(folder)


def _explain(error: Exception, name: str, revision: str | None) -> str:
    """Word a failed download as its cause and its fix."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated: ask for access on its Hugging Face page, then set HF_TOKEN or "
            "run `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}; give a branch, a tag or a commit"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{name!r} is neither a folder nor a model on Hugging Face. Check the spelling; "
            "for a private model, set HF_TOKEN"
        )
    uncached = f"{name!r} is not a folder and is not fully in the Hugging Face cache"
    if constants.HF_HUB_OFFLINE:
        return f"{uncached}, and HF_HUB_OFFLINE forbids downloading it"
    return f"{uncached}, and downloading it failed: {_first_line(error.__cause__ or error)}"


def _from_modelscope(
    name: str, revision: str | None, cache: str | None, wanted: list[str], unwanted: list[str]
) -> Path:
    from huggingface_hub import constants

    try:
        from modelscope import snapshot_download
    except ImportError:
        raise CheckpointError(
            "VLLM_USE_MODELSCOPE is set, but ModelScope is not installed: "
            "pip install 'nibble-serve[modelscope]'"
        ) from None
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            cache_dir=cache,
            allow_patterns=wanted,
            ignore_patterns=unwanted,
            local_files_only=constants.HF_HUB_OFFLINE,
        )
    except Exception as error:
        raise CheckpointError(
            f"{name!r} is not a folder, and ModelScope did not supply it: {_first_line(error)}"
        ) from error
    return Path(folder)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
