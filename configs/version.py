"""Nibble's own version."""

from importlib import metadata


def nibble_version() -> str:
    """Return the installed version, or "unknown" in a checkout that was never installed."""
    try:
        return metadata.version("nibble-serve")
    except metadata.PackageNotFoundError:
        return "unknown"
