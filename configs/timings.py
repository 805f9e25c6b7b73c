"""The cache of what a first start has timed: {"version": 1, "results": {name: result}}.

There is a file for each GPU, dtype and version of Triton and of Nibble, since any may change which
candidate is right or fastest.
"""

import fcntl
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nibble.configs.cache import cache_folder
from nibble.configs.version import nibble_version

logger = logging.getLogger(__name__)

VERSION = 1


def cache_path(gpu: str, dtype: str, triton: str) -> Path:
    name = f"{gpu} {dtype} triton {triton} nibble {nibble_version()}"
    return cache_folder("autotune") / f"{re.sub(r'[^a-z0-9.]+', '-', name.lower())}.json"


def read(path: Path) -> dict[str, Any]:
    """The stored results. A file that is missing or unreadable has none, and is timed anew."""
    try:
        document = json.loads(path.read_bytes())
        return dict(document["results"]) if document["version"] == VERSION else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def add(path: Path, results: Mapping[str, Any]) -> None:
    """Add results to the file, atomically. Ranks and servers may do so at the same time."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (path.parent / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            document = {"version": VERSION, "results": read(path) | dict(results)}
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(document, indent=1) + "\n")
            partial.replace(path)
    except OSError as error:
        logger.warning(
            "The timings cannot be cached (%s), so the next start repeats them. Point "
            "XDG_CACHE_HOME at a folder that can be written, or pass --no-autotune",
            error,
        )
