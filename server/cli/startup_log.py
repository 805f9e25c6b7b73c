"""Logs the configuration at start-up, without its secrets."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nibble.configs.version import nibble_version
from nibble.server.cli.flags import ServeArgs

if TYPE_CHECKING:
    from nibble.engine.frontend.client import Client

logger = logging.getLogger(__name__)

_MAX_CHARACTERS = 500  # of a value; --chat-template can be a whole template
_URL_SECRETS = re.compile(r"[^/]*(?=@)|(?<=\?).*")  # a URL's user, password and query


def log_options(args: ServeArgs) -> None:
    """Log every option, from whichever of the flags, config file and environment it came."""
    engine = dataclasses.asdict(args.engine)
    logger.info("Nibble %s. Engine options: %s", nibble_version(), _format(engine))
    if args.engine.node_rank == 0:
        server = dataclasses.asdict(args.server)
        server["api_key"] = ["***"] * len(args.server.api_key)
        if endpoint := args.server.otlp_traces_endpoint:
            server["otlp_traces_endpoint"] = _URL_SECRETS.sub("***", endpoint)
        logger.info("Server options: %s", _format(server))


def log_resolved(client: "Client") -> None:
    """Log what the engine and the model's files decided."""
    resolved = {
        "device": client.ready.device,
        "max_model_len": client.ready.max_model_len,
        "max_num_seqs": client.ready.max_num_seqs,
        "block_size": client.ready.page_size,
        "num_gpu_blocks": client.ready.num_pages,
        "default_sampling_params": client.defaults,
    }
    logger.info("Resolved options: %s", _format(resolved))


def _format(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r:.{_MAX_CHARACTERS}}" for name, value in options.items())
