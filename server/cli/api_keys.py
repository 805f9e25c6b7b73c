"""Finds the API keys, and warns of a source that is empty."""

import os
from collections.abc import Sequence
from typing import Any


def resolve_api_keys(
    from_flag: Sequence[str] | None, file_name: str | None, file_options: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """Return the keys of the first source that has any, and the warnings.

    An empty key most often comes from a variable or a secret that was never set. It is not a key:
    the next source is tried.
    """
    sources: dict[str, Any] = {}
    if from_flag is not None:
        sources["--api-key"] = from_flag
    if "--api-key" in file_options:
        sources[f"api-key in {file_name}"] = file_options["--api-key"]
    if "VLLM_API_KEY" in os.environ:
        sources["VLLM_API_KEY"] = os.environ["VLLM_API_KEY"]

    warnings = []
    for source, value in sources.items():
        values = value if isinstance(value, list) else [value]
        keys = [str(key) for key in values if key is not None and str(key).strip()]
        if keys:
            warnings = [f"{warning} The server uses {source}." for warning in warnings]
            if len(keys) < len(values):
                warnings.append(f"{source} has an empty key, which is ignored.")
            return keys, warnings
        warnings.append(f"{source} is empty.")
    return [], [f"{warning} The server accepts requests without a key." for warning in warnings]
