"""Where one start keeps things for the next. All of it can be deleted at any time."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    home = os.path.expanduser("~")
    if home == "~":  # a user with no home, whom Docker too gives the root
        home = "/"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "nibble", name)
