"""Python's bytecode, kept in the user's cache."""

import contextlib
import glob
import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

from nibble.configs.cache import cache_folder

_pythons_get_code = SourceFileLoader.get_code


def keep_bytecode() -> None:
    """Where the libraries came without bytecode and Python cannot add it, as in many images, it
    would compile torch at every start. For Nibble's own processes only, never a user's script."""
    if sys.pycache_prefix is None and any(map(_is_compiled_every_time, ("torch", "triton"))):
        folder = cache_folder("bytecode")
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        # A prefix hides the bytecode that Python's own library has, so it must hold or take some.
        if os.access(folder, os.W_OK) or glob.glob("*", root_dir=folder):
            sys.pycache_prefix, sys.dont_write_bytecode = str(folder), False
            SourceFileLoader.get_code = _get_code  # type: ignore[assignment, method-assign]


def _get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    """A full disk can cut bytecode short, and Python would then fail at every start."""
    try:
        return _pythons_get_code(loader, name)
    except (EOFError, TypeError, ValueError):
        with contextlib.suppress(OSError):
            os.unlink(importlib.util.cache_from_source(loader.path))
        return loader.source_to_code(loader.get_data(loader.path), loader.path)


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
