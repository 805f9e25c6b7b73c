"""Finds the API keys, and warns of a source that is empty."""

import os


def resolve_api_keys(
    from_flag: list[str] | None, from_file: list[str] | None, file_name: str | None
) -> tuple[list[str], list[str]]:
    """Return the keys of the first source that has any, and the warnings.

    An empty key most often comes from a variable or a secret that was never set. It is not a key:
    the next source is tried.
    """
    variable = os.environ.get("VLLM_API_KEY")
    sources = {
        "--api-key": from_flag,
        f"api-key in {file_name}": from_file,
        "VLLM_API_KEY": None if variable is None else [variable],
    }
    warnings: list[str] = []
    for source, values in sources.items():
        if values is None:
            continue
        keys = [key for key in values if key.strip()]
        if keys:
            warnings = [f"{warning} The server uses {source}." for warning in warnings]
            if len(keys) < len(values):
                warnings.append(f"{source} has an empty key, which is ignored.")
            return keys, warnings
        warnings.append(f"{source} is empty.")
    return [], [f"{warning} The server accepts requests without a key." for warning in warnings]
