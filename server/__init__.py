"""The command line and the HTTP API."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("nibble-serve")
    except metadata.PackageNotFoundError:  # run from a checkout that was never installed
        return "unknown"
