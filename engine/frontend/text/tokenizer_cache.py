"""A disk cache of fast tokenizers as transformers built them.

It saves later starts from importing `AutoTokenizer`, and torch with it, which can take longer than
starting the engine. tokenizer.json alone would not do: transformers' classes rebuild parts of it.
An entry is one line of JSON, {"version": 2, "info": {...}}, and then the serialized tokenizer.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import tempfile
from importlib import metadata
from pathlib import Path

import tokenizers

from nibble.configs.cache import cache_folder
from nibble.engine.frontend.text.tokenizer import TokenizerInfo

logger = logging.getLogger(__name__)

VERSION = 2  # raise it when an entry's format changes, or what tokenizer_loader.py builds
MAX_ENTRIES = 32

_LIBRARIES = ("transformers", "tokenizers", "mistral-common", "sentencepiece", "tiktoken")
_INPUTS = ("config.json", "*token*", "vocab*", "merges*", "tekken*", "*.model", "chat_template*")
_MAX_INPUT_BYTES = 256 << 20  # published vocabularies take a few tens of megabytes


def path_for(folder: Path, trust_remote_code: bool) -> Path:
    """Return the entry's path: a hash of all that transformers reads, the folder's name too."""
    versions = [_version(library) for library in _LIBRARIES]
    digest = hashlib.sha256(ascii([VERSION, versions, str(folder), trust_remote_code]).encode())
    paths = {path for pattern in (*_INPUTS, "*chat_templates/*") for path in folder.glob(pattern)}
    for path in sorted(paths):
        # The patterns also match a user's other files, which may be private or huge.
        with contextlib.suppress(OSError):
            if path.is_file() and path.stat().st_size <= _MAX_INPUT_BYTES:
                digest.update(os.fsencode(path) + hashlib.sha256(path.read_bytes()).digest())
    return cache_folder("tokenizers") / f"{digest.hexdigest()}.jsonl"


def read(path: Path) -> tuple[TokenizerInfo, tokenizers.Tokenizer] | None:
    try:
        first, _, rest = path.read_bytes().partition(b"\n")
        header = json.loads(first)
        if header["version"] != VERSION:
            return None
        found = TokenizerInfo(**header["info"]), tokenizers.Tokenizer.from_buffer(rest)
    except Exception as error:  # the Rust library raises a plain Exception
        logger.debug("Building the tokenizer, as %s cannot be used: %r", path, error)
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return found


def write(path: Path, info: TokenizerInfo, serialized: str) -> None:
    """Write an entry atomically, and evict the least recently used ones."""
    header = json.dumps({"version": VERSION, "info": dataclasses.asdict(info)})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch, path.name)
            partial.write_bytes(f"{header}\n{serialized}".encode())
            partial.replace(path)
    except OSError as error:
        logger.warning("The tokenizer cannot be cached (%s): set XDG_CACHE_HOME", error)
    with contextlib.suppress(OSError):  # another start may be doing the same
        for old in sorted(path.parent.glob("*.jsonl"), key=os.path.getmtime)[:-MAX_ENTRIES]:
            old.unlink()


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
