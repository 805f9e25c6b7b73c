"""Translates vLLM's arguments for data-parallel hosts, of which some have another name here."""

from typing import Any

from nibble.engine.errors import ConfigError

_RENAMED = {"data_parallel_address": "master_addr", "data_parallel_rpc_port": "master_port"}
HOST_ARGS = (*_RENAMED, "headless")


def resolve_parallel_args(given: dict[str, Any]) -> None:
    """Set the options of EngineConfig that `given` implies, or raise for a layout that we lack."""
    for theirs, ours in _RENAMED.items():
        if theirs in given:
            given.setdefault(ours, given[theirs])
    if given.get("nnodes", 1) != 1:  # vLLM, too, then takes a host's replicas from --node-rank.
        given.pop("data_parallel_size_local", None)
        given.pop("data_parallel_start_rank", None)
    if given.get("data_parallel_size_local") == 0:
        raise ConfigError(
            "--data-parallel-size-local 0 is not supported. The host that serves HTTP runs the "
            "first replica, so start the server on a host with GPUs."
        )
    start_rank = given.get("data_parallel_start_rank")
    if given.get("headless") and not (given.get("node_rank") or start_rank):
        raise ConfigError(
            "--headless needs a --node-rank or a --data-parallel-start-rank above 0: "
            "the first host serves HTTP."
        )
    if start_rank and not given.get("headless"):
        raise ConfigError(
            "--data-parallel-start-rank needs --headless. Only the first host serves HTTP, "
            "and it balances the load over all replicas."
        )
