"""What the routes share: the engine's client, the options, and admission to the queue."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

from nibble.engine.frontend.client import Client
from nibble.server.config import ServerConfig
from nibble.server.parsers import ChatFormat
from nibble.server.serving.budget import MemoryBudget
from nibble.server.serving.collector import LoopWaker, OutputCollector
from nibble.server.serving.errors import ApiError
from nibble.server.serving.metrics import Metrics
from nibble.server.serving.request_pool import RequestPool
from nibble.server.serving.response_store import ResponseStore
from nibble.server.serving.shared import Shared


class Service:
    waker: LoopWaker  # while running

    def __init__(self, client: Client, config: ServerConfig, shared: Shared | None = None) -> None:
        self.client, self.config = client, config
        self.names = config.served_model_name or [client.config.model]
        self.started_at = int(time.time())
        self.metrics = Metrics(client, self.names[0])
        self.exposition = shared.exposition if shared else self.metrics.exposition
        entries = shared.response_entries if shared else None
        self.responses = ResponseStore(config.max_stored_response_bytes, entries)
        self.chat_format: ChatFormat | None = None
        if client.tokenizer and client.template:
            self.chat_format = ChatFormat.detect(
                client.tokenizer,
                client.template.source,
                client.model_type,
                tool_call_parser=config.tool_call_parser,
                reasoning_parser=config.reasoning_parser,
            )
        self.request_pool = RequestPool()
        # A large response is encoded here after its first slice, so all of them together compete
        # for the GIL as one thread.
        self.large_response_pool = ThreadPoolExecutor(1, "nibble-large-response")
        self.body_bytes = 0  # of the bodies that are being read or prepared
        self._num_sequences = 0
        running = client.ready.max_num_seqs * client.config.data_parallel_size
        self._capacity = running + config.max_queued_sequences
        self.budget = MemoryBudget(config.max_buffered_bytes, self._capacity)

    @contextlib.asynccontextmanager
    async def running(self, app: object) -> AsyncIterator[None]:
        self.waker = LoopWaker(asyncio.get_running_loop())
        self.client.on_step = self.waker.end_step
        try:
            yield
        finally:
            self.client.on_step = None
            self.request_pool.shutdown()
            self.large_response_pool.shutdown(wait=False, cancel_futures=True)

    def check_health(self) -> None:
        if self.client.failure:
            raise self.client.failure.with_traceback(None)

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            served = ", ".join(self.names)
            message = f"The model `{name[:200]}` does not exist. This server has {served}."
            raise ApiError(404, message, "model")

    def check_queue(self, num_sequences: int) -> None:
        # An idle server takes any request, or one larger than the queue could never be served.
        if self._num_sequences and self._num_sequences + num_sequences > self._capacity:
            message = f"The queue is full, with {self._num_sequences} sequences. Try again shortly."
            raise ApiError(429, message)

    @contextlib.contextmanager
    def serving(self, collector: OutputCollector, arrived_at: float) -> Iterator[None]:
        """Submit a request to the engine, and abort what is left of it when the block ends."""
        self.check_queue(collector.size)
        self._num_sequences += collector.size
        try:
            collector.submit(self.client, arrived_at)
            yield
        finally:
            self._num_sequences -= collector.size
            collector.close(self.client)
