"""Tables of tuned GEMM tiles: those shipped for an architecture, and those of `nibble tune`.

A file is {"version": 2, "gpu": name, "tiles": table, "timed_against": table}, where a table is
{problem: {token count: tile}}. Only a user's file has `timed_against`. It holds the shipped tile
that each entry was timed against, so that an entry yields when a release ships another one.
"""

import json
import logging
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nibble.configs.cache import cache_folder

logger = logging.getLogger(__name__)

VERSION = 2
SHIPPED = Path(__file__).parent / "tuned"

Table = dict[str, dict[str, str]]

# What version 1 called the kernels and their parameters.
_VERSION_1_NAMES = {
    "by_turns": "sm90_persistent_gemm",
    "by_tile": "grouped_gemm",
    "by_token": "moe_gemv",
    "warps": "num_warps",
    "stages": "num_stages",
    "short_m": "tail_m",
    "repeat": "n_tiles",
    "band": "group_m",
    "late": "late_pdl",
    "registers": "max_registers",
}
_READ_ERRORS = OSError, ValueError, LookupError, TypeError, AttributeError


@dataclass(frozen=True)
class TileFile:
    """The contents of one file, in the current version's terms."""

    tiles: Table = field(default_factory=dict)
    timed_against: Table = field(default_factory=dict)


class TunedTiles:
    """The shipped tiles of an architecture, such as sm_90 or gfx942, and a user's for one GPU."""

    def __init__(self, architecture: str, user_path: Path | None = None) -> None:
        self._shipped = read(shipped_path(architecture)).tiles
        self._user_path, self._user = user_path, read(user_path) if user_path else TileFile()
        self._reported = False

    def shipped(self, problem: str, tokens: int) -> str | None:
        return self._shipped.get(problem, {}).get(str(tokens))

    def find(self, problem: str, tokens: int, usable: Callable[[str], bool]) -> str | None:
        """The best usable tile. The user's wins unless it was not timed against the shipped one."""
        entries = self._user.tiles.get(problem, {}).get(str(tokens)), self.shipped(problem, tokens)
        user, shipped = (tile if tile is not None and usable(tile) else None for tile in entries)
        if user and shipped and self._is_outdated(problem, str(tokens)):
            self._report_outdated()
            return shipped
        return user or shipped

    def _is_outdated(self, problem: str, tokens: str) -> bool:
        tables = self._shipped, self._user.tiles, self._user.timed_against
        shipped, user, timed_against = (table.get(problem, {}).get(tokens) for table in tables)
        return shipped not in (None, user, timed_against)

    def _report_outdated(self) -> None:
        if self._reported:
            return
        self._reported = True
        problems = [
            problem
            for problem, tiles in self._user.tiles.items()
            if any(self._is_outdated(problem, tokens) for tokens in tiles)
        ]
        logger.info(
            "Using the shipped tiles instead of those in %s that were not timed against them (%s). "
            "Run `nibble tune` to renew yours",
            self._user_path,
            "; ".join(problems),
        )


def shipped_path(architecture: str) -> Path:
    return SHIPPED / f"{architecture}.json"


def cache_path(gpu: str) -> Path:
    """Where `nibble tune` stores the tiles for the GPU of this name."""
    return cache_folder("tiles") / f"{re.sub(r'[^a-z0-9]+', '-', gpu.lower())}.json"


def read(path: Path) -> TileFile:
    """Read a file of any version so far. Tiles only change speed, so a bad file costs a warning."""
    try:
        return _parse(path)
    except _READ_ERRORS as error:
        logger.warning("Ignoring %s (%r). Run `nibble tune` to write it anew", path, error)
        return TileFile()


def add(path: Path, gpu: str, new: TileFile) -> None:
    """Add entries to a file, atomically. Its other entries stay, and an unreadable one is kept."""
    try:
        old = _parse(path)
    except _READ_ERRORS as error:
        backup = path.rename(path.with_suffix(f".{time.time_ns()}.bak"))
        logger.warning("Cannot read %s (%r), so it is kept as %s", path, error, backup.name)
        old = TileFile()
    still_valid = {
        problem: {n: tile for n, tile in tiles.items() if n not in new.tiles.get(problem, {})}
        for problem, tiles in old.timed_against.items()
    }
    document = {"version": VERSION, "gpu": gpu, "tiles": _merge(old.tiles, new.tiles)}
    if timed_against := _merge(still_valid, new.timed_against):
        document["timed_against"] = timed_against
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(document, indent=1) + "\n")
    partial.replace(path)


def migrate_tile(text: str) -> str:
    """Translate a tile of version 1 into version 2."""
    if text.startswith("by_turns"):  # Early files give it a `short_m`, which it no longer needs.
        text = re.sub(r" short_m=\d+", "", text)
    return re.sub(r"\w+", lambda word: _VERSION_1_NAMES.get(word[0], word[0]), text)


def _parse(path: Path) -> TileFile:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return TileFile()
    if document["version"] == 1:
        tiles = _table(document["tiles"], migrate_tile)
        return TileFile({key.replace(" scattered", " act-order"): tiles[key] for key in tiles})
    if document["version"] != VERSION:
        raise ValueError(
            f"its version is {document['version']}, and this Nibble reads up to {VERSION}"
        )
    return TileFile(_table(document["tiles"]), _table(document.get("timed_against", {})))


def _table(stored: Table, convert: Callable[[str], str] = str) -> Table:
    """Convert a stored table's entries. One that is not a tile is refused only when it is used."""
    return {
        problem: {tokens: convert(str(tile)) for tokens, tile in tiles.items()}
        for problem, tiles in stored.items()
    }


def _merge(under: Table, over: Table) -> Table:
    return {problem: under.get(problem, {}) | over.get(problem, {}) for problem in under | over}
