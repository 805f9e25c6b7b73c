"""A rank's part in the cache's host tier and in KV events: what the loop calls around a step."""

import logging
import time
from collections.abc import Callable

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.errors import ConfigError
from nibble.engine.ipc.kv_events_config import read_kv_events_config
from nibble.engine.scheduler.scheduler import Scheduler
from nibble.engine.worker.runner.cache_copier import CacheCopier

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.0005


class Offloading:
    """Moves a scheduler's transfers to its ranks, and its KV events to their subscribers."""

    def __init__(self, scheduler: Scheduler, copier: CacheCopier | None) -> None:
        self.copier, self._scheduler = copier, scheduler
        self._publish: Callable[[], None] | None = None

    @property
    def is_busy(self) -> bool:
        """Whether the loop must go on, even without requests."""
        return self._scheduler.host_tier is not None and self._scheduler.host_tier.is_busy

    def start_events(self, config: EngineConfig, replica: int) -> None:
        """Publish KV events, if the config asks for them and they can be."""
        try:
            options = read_kv_events_config(config.kv_events_config)
            if not options.enabled:
                return
            if not config.enable_prefix_caching:
                raise ConfigError("prefix caching is off")
            # Imported late, as few launches need ZeroMQ.
            from nibble.engine.ipc.kv_event_publisher import KVEventPublisher

            publisher = KVEventPublisher(options, replica)
        except ConfigError as error:
            logger.warning("No KV events are published: %s", error)
            return
        events = self._scheduler.start_event_log()
        self._publish = lambda: publisher.publish(events.take())
        logger.info("KV events, with prompts' tokens, are published at %s", publisher.endpoint)

    def poll(self) -> None:
        """Tell the scheduler of the transfers that have ended."""
        if self.copier:
            self._scheduler.complete_transfers(self.copier.num_complete())

    def start_transfer(self, control: Control) -> None:
        """Start, on each rank of the replica, the transfer that precedes the step just planned."""
        tier = self._scheduler.host_tier
        if self.copier and tier and (transfer := tier.take_transfer()):
            control.broadcast(transfer)
            self.copier.run(transfer)

    def wait(self) -> None:
        """Wait a moment for a transfer. The loop calls this when it has nothing to run."""
        if self.is_busy:
            time.sleep(_POLL_SECONDS)

    def publish_events(self) -> None:
        if self._publish:
            self._publish()
