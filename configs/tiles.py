"""Measured tile sizes: those shipped for an architecture, under those that `nibble tune` cached.

A file is {"version": 1, "gpu": name, "tiles": {problem: {token count: tile}}}.
"""

import json
import logging
import os
import re
from pathlib import Path

from nibble.configs.cache import cache_folder

logger = logging.getLogger(__name__)

VERSION = 1
SHIPPED = Path(__file__).parent / "tuned"

Table = dict[str, dict[str, str]]


def cache_path(gpu: str) -> Path:
    return cache_folder("tiles") / f"{re.sub(r'[^a-z0-9]+', '-', gpu.lower())}.json"


def load(architecture: str, gpu: str) -> Table:
    return _merge(read(SHIPPED / f"{architecture}.json"), read(cache_path(gpu)))


def read(path: Path) -> Table:
    """Tiles only change speed, so a file that cannot be used costs a warning."""
    try:
        document = json.loads(path.read_bytes())
        if document["version"] != VERSION:
            raise ValueError(
                f"its version is {document['version']}, and this Nibble reads {VERSION}"
            )
        return {problem: dict(tiles) for problem, tiles in document["tiles"].items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        logger.warning("Ignoring %s (%r). Run `nibble tune` to write it anew", path, error)
        return {}


def add(path: Path, gpu: str, tiles: Table) -> None:
    """Keep what the file holds for other problems, and never leave it half written."""
    document = {"version": VERSION, "gpu": gpu, "tiles": _merge(read(path), tiles)}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(document, indent=1) + "\n")
    partial.replace(path)


def _merge(under: Table, over: Table) -> Table:
    return {problem: under.get(problem, {}) | over.get(problem, {}) for problem in under | over}
