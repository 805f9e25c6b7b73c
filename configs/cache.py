"""Locates Nibble's on-disk caches. They can be deleted at any time."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    home = os.path.expanduser("~")
    if home == "~":  # The user has no home folder. Docker uses / in that case too.
        home = "/"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "nibble", name)
