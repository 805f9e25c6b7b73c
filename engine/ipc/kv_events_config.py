"""Where KV events are published: the keys of vLLM's --kv-events-config."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from nibble.engine.errors import ConfigError


@dataclass(frozen=True)
class KVEventsConfig:
    enable_kv_cache_events: bool = False
    publisher: str = "zmq"  # or null
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str = ""
    buffer_steps: int = 10_000  # the batches that are kept for replay
    hwm: int = 100_000  # the batches that a slow subscriber may fall behind before it misses some
    topic: str = ""

    @property
    def enabled(self) -> bool:
        return self.enable_kv_cache_events and self.publisher == "zmq"


KEYS = {option.name: option.type for option in fields(KVEventsConfig)}
_KINDS: dict[Any, str] = {bool: "true or false", int: "a whole number", str: "text"}


def read_kv_events_config(given: Mapping[str, Any]) -> KVEventsConfig:
    """Check the values of `KEYS`, and raise ConfigError for the first that cannot work."""
    values = {key: given[key] for key in KEYS if given.get(key) is not None}
    for key, value in values.items():
        if type(value) is not KEYS[key]:
            raise ConfigError(f"{key} must be {_KINDS[KEYS[key]]}, not {value!r:.200}")
        if type(value) is int and not 0 <= value < 2**30:
            raise ConfigError(f"{key} must be between 0 and {2**30 - 1}, not {value}")
    values.setdefault("enable_kv_cache_events", "publisher" in values)  # SGLang has no such key.
    config = KVEventsConfig(**values)
    if config.publisher not in ("zmq", "null"):
        raise ConfigError(f"publisher must be zmq or null, not {config.publisher!r:.200}")
    return config
