"""Runs a batch of prepared prompts for `LLM`, and builds vLLM's output objects."""

import functools
import queue
import time
from collections.abc import Callable, Sequence

from tqdm.auto import tqdm

from nibble.engine.errors import NibbleError, RequestError
from nibble.engine.frontend.client import Client
from nibble.engine.frontend.input_processor import Prepared
from nibble.engine.frontend.output_processor import RequestHandle
from nibble.engine.outputs import (
    CompletionOutput,
    Delta,
    DeltaBuffer,
    RequestMetrics,
    RequestOutput,
)

TokenName = Callable[[int], str | None]


def run_batch(
    client: Client, batch: Sequence[Prepared], request_ids: Sequence[str], bar: tqdm
) -> list[RequestOutput]:
    """Return the outputs in the batch's order, or raise the first error and abort the rest."""
    ended: queue.SimpleQueue[int] = queue.SimpleQueue()
    collectors = {
        index: _Collector(prepared, functools.partial(ended.put, index))
        for index, prepared in enumerate(batch)
    }
    # All the logprobs of one token share its text.
    name: TokenName = functools.cache(client.tokenizer.token_text) if client.tokenizer else _no_name
    outputs: dict[int, RequestOutput] = {}
    handles: list[RequestHandle] = []
    num_tokens = 0
    try:
        handles = client.submit_all(list(zip(batch, collectors.values(), strict=True)))
        while collectors:
            try:
                index = ended.get(timeout=0.2)  # an endless wait can sleep through Ctrl-C
            except queue.Empty:
                continue
            collector = collectors.pop(index)
            if isinstance(error := collector.error, RequestError) and len(batch) > 1:
                raise RequestError(f"prompt {index}: {error}", error.param)
            if error:
                raise error
            outputs[index] = collector.output(request_ids[index], handles[index], name)
            num_tokens += sum(len(choice.token_ids) for choice in outputs[index].outputs)
            if elapsed := bar.format_dict["elapsed"]:
                bar.set_postfix_str(f"output: {num_tokens / elapsed:,.0f} tokens/s", refresh=False)
            bar.update()
    finally:  # after an error or Ctrl-C, the next call finds the engine idle
        client.abort(*handles)
    return [outputs[index] for index in range(len(batch))]


class _Collector:
    """Collects one prompt's deltas in the reader thread, and calls `on_end` after the last one."""

    def __init__(self, prepared: Prepared, on_end: Callable[[], None]) -> None:
        self.error: NibbleError | None = None
        self._buffers: dict[int, DeltaBuffer] = {}  # by choice
        self._num_unfinished = len(prepared.choices)
        self._on_end = on_end
        self._arrival_time = time.time()
        self._first_at = self._last_at = 0.0

    def __call__(self, delta: Delta) -> None:
        if buffer := self._buffers.get(delta.index):
            buffer.add(delta)
        else:
            self._buffers[delta.index] = DeltaBuffer(delta)
            self._first_at = self._first_at or time.monotonic()
        if delta.finish_reason:
            self._last_at = time.monotonic()
            self._num_unfinished -= 1
            self.error = delta.error
            if self.error or not self._num_unfinished:
                self._on_end()

    def output(self, request_id: str, handle: RequestHandle, name: TokenName) -> RequestOutput:
        prepared = handle.prepared
        name = name if prepared.params.detokenize else _no_name
        deltas = [self._buffers.pop(index).merged() for index in range(len(prepared.choices))]
        prompt, packed = list(prepared.prompt_token_ids), handle.prompt_logprobs
        return RequestOutput(
            request_id=request_id,
            prompt=prepared.prompt,
            prompt_token_ids=prompt,
            prompt_logprobs=[None, *packed.unpack(prompt[1:], name)] if packed else None,
            outputs=[_completion_output(delta, name) for delta in deltas],
            finished=True,
            num_cached_tokens=handle.num_cached_tokens,
            metrics=RequestMetrics(
                num_generation_tokens=sum(delta.num_tokens for delta in deltas),
                arrival_time=self._arrival_time,
                queued_ts=handle.submitted_at,
                scheduled_ts=handle.started_at or self._first_at,
                first_token_ts=self._first_at,
                last_token_ts=self._last_at,
                first_token_latency=self._first_at - handle.submitted_at,
            ),
        )


def _completion_output(delta: Delta, name: TokenName) -> CompletionOutput:
    ids, logprobs, total = list(delta.token_ids), None, None
    if delta.logprobs:
        logprobs, total = delta.logprobs.unpack(ids, name), sum(delta.logprobs.own())
    return CompletionOutput(
        delta.index, delta.text, ids, total, logprobs, delta.finish_reason, delta.stop_reason
    )


def _no_name(token: int) -> None:
    return None
