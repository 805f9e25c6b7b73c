"""The `nibble` logger. Modules log through `logging.getLogger(__name__)`."""

import logging
import os
import re
import sys

from nibble.engine.errors import ConfigError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    """Escapes control characters and indents further lines, so that no text forges a record."""

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], super().format(record))
        return text.replace("\n", "\n    ")


class _Handler(logging.Handler):
    """Writes to the current `sys.stderr`, which notebooks and test runners replace."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers:
            return  # the application has set up logging, and gets the record there
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def configure(rank: int = 0, level: int | None = None) -> None:
    """Log to standard error. Ranks do the same work, so all but rank 0 log only warnings.

    A level or a handler that the application has put on the logger stays.
    """
    logger = logging.getLogger("nibble")
    level = level or logger.level or _level_from_environment()
    logger.setLevel(max(level, logging.WARNING) if rank and level > logging.DEBUG else level)
    if not logger.handlers:
        origin = f"[rank {rank}] " if rank else ""
        handler = _Handler()
        layout = f"%(asctime)s %(levelname)s {origin}%(message)s"
        handler.setFormatter(_Formatter(layout, "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)


def hide_progress_bars_if_redirected() -> None:
    """Turn off the hubs' download bars, here and in child processes, unless on a terminal.

    The libraries read these variables when they are imported. A user's own setting stays.
    """
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("TQDM_DISABLE", "1")


def _level_from_environment() -> int:
    for variable in ("NIBBLE_LOGGING_LEVEL", "VLLM_LOGGING_LEVEL"):
        if name := os.environ.get(variable):
            if level := logging.getLevelNamesMapping().get(name.upper()):
                return level
            raise ConfigError(f"{variable} is {name!r}; use DEBUG, INFO, WARNING or ERROR")
    return logging.INFO
