"""Downloads the model once on each host, and checks that all hosts have the same one."""

import dataclasses
import functools
import hashlib
import os
from contextlib import suppress
from pathlib import Path

from nibble.engine.checkpoint import hub
from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.checkpoint.files import read_index
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.errors import ConfigError, NibbleError
from nibble.engine.models.registry import describe
from nibble.engine.worker.startup.load_draft import find_draft

_SAMPLE_BYTES = 1 << 16


def fetch_model(config: EngineConfig, control: Control) -> EngineConfig:
    """Let this host's first rank download the model. Return the config with its local folder."""
    if control.size == 1:
        return config
    first = config.local_ranks[0]
    weights = config.load_format != "dummy"
    found = None
    if control.rank == first:
        folder = _download(config, weights)
        fingerprint = _fingerprint(folder, weights) if config.spans_hosts else None
        found = [bytes(folder), fingerprint, config.node_rank]
    by_rank = control.all_gather(found)
    for path, fingerprint, node in filter(None, by_rank):
        if fingerprint != by_rank[0][1]:
            raise ConfigError(
                f"the hosts must load the same model, but {os.fsdecode(by_rank[0][0])} on host 0 "
                f"and {os.fsdecode(path)} on host {node} differ in config.json or in their weights"
            )
    return dataclasses.replace(config, model=os.fsdecode(by_rank[first][0]))


def _download(config: EngineConfig, weights: bool) -> Path:
    locate = functools.partial(
        hub.locate, config.model, revision=config.revision, download_dir=config.download_dir
    )
    # A model that cannot be served is refused before its weights are fetched.
    hf_config = read_config(locate(weights=False), config.hf_overrides)
    architecture = describe(hf_config, config.max_model_len)
    folder = locate(weights=weights)
    if config.speculation and config.speculation.method != "ngram":
        with suppress(NibbleError, OSError):  # Loading the draft meets it again, and reports it.
            find_draft(config, architecture, weights)
    return folder


def _fingerprint(folder: Path, weights: bool) -> str:
    """Hash config.json and the end of each weight file, which tells two fine-tunes apart."""
    digest = hashlib.sha256()
    for path in folder.glob("config.json"):
        digest.update(b"".join(path.read_bytes().split()))
    if not weights:
        return digest.hexdigest()
    # One host may also have shards that nothing reads.
    found, needed = sorted(folder.glob("*.safetensors")), set(read_index(folder).values())
    for path in [path for path in found if path.name in needed] or found:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _SAMPLE_BYTES))
            digest.update(file.read())
    return digest.hexdigest()
