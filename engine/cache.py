"""What one start keeps for the next, in the user's cache. All of it can be deleted at any time."""

import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nibble", name)


def keep_bytecode() -> None:
    """Where the libraries came without bytecode and Python cannot add it, as in many images, it
    would compile torch at every start. For Nibble's own processes only, never a user's script."""
    if sys.pycache_prefix is None and any(map(_is_compiled_every_time, ("torch", "triton"))):
        sys.pycache_prefix, sys.dont_write_bytecode = str(cache_folder("bytecode")), False


class _BytecodeOnly(SourceFileLoader):
    def source_to_code(self, *args: Any, **kwargs: Any) -> NoReturn:  # type: ignore[override]
        raise ImportError("the bytecode is missing or out of date")


def _is_compiled_every_time(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return False
    try:
        _BytecodeOnly(package, spec.origin).get_code(package)
    except (ImportError, OSError):
        return sys.dont_write_bytecode or not os.access(Path(spec.origin).parent, os.W_OK)
    return False
