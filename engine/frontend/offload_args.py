"""Gathers vLLM's arguments about offloading and KV events into Nibble's options.

Neither changes an answer, so a value that cannot work costs a warning, not the launch.
"""

import json
import math
import os
import re
from typing import Any

from nibble.engine.config import flag
from nibble.engine.errors import ConfigError
from nibble.engine.ipc.kv_events_config import KEYS, read_kv_events_config

GIB = 1 << 30
_NUMBERS = ("cpu_offload_gb", "kv_offloading_size", "kv_offloading_ratio")
_SUFFIXES = {s: 1000**n for n, s in enumerate("kmgt", 1)} | {
    s: 1024**n for n, s in enumerate("KMGT", 1)
}
_SIMPLE_CONNECTOR_GIB, _LMCACHE_GIB_PER_RANK = 8, 5  # their defaults
_LMCACHE_SIZE = "lmcache.max_local_cpu_size"
_SIZE_KEYS = ("cpu_bytes_to_use", "cpu_bytes_to_use_per_rank", _LMCACHE_SIZE, "lmcache.local_cpu")


def resolve_offload_args(given: dict[str, Any]) -> list[str]:
    """Leave only values that work in `given`. Return the warnings."""
    warnings = []
    for name in _NUMBERS:
        try:
            if name in given:
                given[name] = amount(given[name])
        except ConfigError as error:
            del given[name]
            warnings.append(f"{flag(name)} is ignored: {error}.")
    if connector := given.pop("kv_transfer_config", None):
        try:
            warnings += _translate_connector(_json_object(connector), given)
        except ConfigError as error:
            raise ConfigError(f"--kv-transfer-config is not supported: {error}.") from None
    if (events := given.pop("kv_events_config", None)) is not None:
        try:
            read_kv_events_config(options := _json_object(events))
            given["kv_events_config"] = {key: options[key] for key in KEYS if key in options}
            warnings += _ignored("--kv-events-config", [key for key in options if key not in KEYS])
        except ConfigError as error:
            warnings.append(f"--kv-events-config is ignored: {error}.")
    return warnings


def amount(value: Any) -> float:
    """Convert a number, or its text, that must be finite and at least 0."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < 2**63:
        raise ConfigError(f"{value!r:.200} is not a number of at least 0")
    return number


def ranks_per_replica(given: dict[str, Any]) -> int:
    """Return the factor between a size for each rank and --kv-offloading-size."""
    sizes = [given.get(f"{axis}_parallel_size") for axis in ("tensor", "pipeline")]
    return math.prod(size for size in sizes if isinstance(size, int))


def _translate_connector(options: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Turn a connector that only offloads to the host's memory into --kv-offloading-size."""
    name, ranks = options.get("kv_connector"), ranks_per_replica(given)
    extra = _json_object(options.get("kv_connector_extra_config") or {})
    if options.get("kv_role", "kv_both") != "kv_both":
        raise ConfigError("Nibble does not send its cache to other servers, so kv_role is kv_both")
    if name == "LMCacheConnectorV1":
        default = os.environ.get("LMCACHE_MAX_LOCAL_CPU_SIZE", _LMCACHE_GIB_PER_RANK)
        size = ranks * amount(extra.get(_LMCACHE_SIZE, default))
    elif name not in ("OffloadingConnector", "SimpleCPUOffloadConnector"):
        raise ConfigError(
            f"Nibble has no {name!r:.200}, and does not send its cache to other servers. "
            "To keep more of it in this host's memory, use --kv-offloading-size"
        )
    elif "cpu_bytes_to_use_per_rank" in extra:
        size = ranks * _bytes(extra["cpu_bytes_to_use_per_rank"]) / GIB
    elif "cpu_bytes_to_use" in extra:
        size = _bytes(extra["cpu_bytes_to_use"]) / GIB
    elif name == "SimpleCPUOffloadConnector" or "kv_offloading_size" in given:
        size = _SIMPLE_CONNECTOR_GIB
    else:
        raise ConfigError("give the size as cpu_bytes_to_use, or use --kv-offloading-size")
    given.setdefault("kv_offloading_size", size)
    used = ("kv_connector", "kv_role", "kv_connector_extra_config", *_SIZE_KEYS)
    warnings = _ignored("--kv-transfer-config", [k for k in [*options, *extra] if k not in used])
    if name == "LMCacheConnectorV1":
        warnings.append(
            "--kv-transfer-config: LMCache is not run, and its config file is not read. "
            f"Nibble keeps {given['kv_offloading_size']:g} GiB of cache in this host's memory."
        )
    return warnings


def _bytes(value: Any) -> float:
    if isinstance(value, str) and value[-1:] in _SUFFIXES:
        return amount(value[:-1]) * _SUFFIXES[value[-1]]
    return amount(value)


def _json_object(value: Any) -> dict[str, Any]:
    """Convert a dict or JSON text. As in vLLM, a number may have a suffix, as 80G has."""
    if isinstance(value, str):
        try:
            value = json.loads(re.sub(r'(":\s*)([0-9.]+[kmgtKMGT])\b', r'\1"\2"', value))
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{value!r:.200} is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{value!r:.200} is not a JSON object")
    return {str(key).replace("-", "_"): item for key, item in value.items() if item is not None}


def _ignored(name: str, keys: list[str]) -> list[str]:
    return [f"{name}: {key!r:.200} is ignored: Nibble has no such setting." for key in keys]
