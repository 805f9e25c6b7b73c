"""The engine's client, which `LLM` and the server share: it takes prompts and delivers deltas.

    client = Client(config)
    prompt = client.render_chat(messages)
    prepared = client.prepare(prompt, client.params(max_tokens=64), add_special_tokens=False)
    handle = client.submit(prepared, on_delta)

Every method may be called from any thread. `encode`, `render_chat` and `prepare` take time in
proportion to their input, so an event loop calls them in a thread.
"""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from nibble.engine.config import EngineConfig
from nibble.engine.errors import EngineError, NibbleError, RequestError
from nibble.engine.frontend.input_processor import InputProcessor, Prepared
from nibble.engine.frontend.output_processor import ChoiceState, OnDelta, RequestHandle
from nibble.engine.frontend.replicas import EngineHandle, launch_engine
from nibble.engine.frontend.text.control_tokens import ChatPrompt
from nibble.engine.frontend.text.model_files import load_model_files
from nibble.engine.frontend.text.tokenizer import vocabulary_of
from nibble.engine.ipc.protocol import (
    Abort,
    EngineOutputs,
    Grammar,
    PackedSubmit,
    Request,
    RequestFailure,
    ResetPrefixCache,
    SchedulerStats,
    ThinkingBudget,
)
from nibble.engine.outputs import Delta
from nibble.engine.params import SamplingParams, refuse

logger = logging.getLogger(__name__)


class Client:
    """Starts the engine and returns once it is ready. On a NibbleError no process is left running.

    ready       protocol.Ready
    tokenizer   None with skip_tokenizer_init
    template    the ChatTemplate; None with skip_tokenizer_init
    model_type  as in config.json
    defaults    the SamplingParams fields that generation_config.json sets
    replica_stats  each data-parallel replica's latest protocol.SchedulerStats
    failure     the EngineError that stopped the engine, or None
    on_step     set it to be called, in the reader thread, after each step's deltas and after a
                failure: the place to wake an event loop once for all streams
    """

    def __init__(self, config: EngineConfig, engine: EngineHandle | None = None) -> None:
        self.config = config
        self._engine = engine or launch_engine(config)
        try:
            text = load_model_files(config)  # while the engine loads its weights
            self.ready = self._engine.wait_ready()
        except BaseException:
            self._engine.close()
            raise
        self.tokenizer, self.template = text.tokenizer, text.template
        self.model_type, self.defaults = text.model_type, text.defaults
        self.replica_stats = [SchedulerStats()] * config.data_parallel_size
        self.failure: EngineError | None = None
        self.on_step: Callable[[], object] | None = None
        self._processor = InputProcessor(config, self.ready, text.tokenizer, text.eos_token_ids)
        self._ids = itertools.count()
        self._choices: dict[int, ChoiceState] = {}  # the unfinished ones, by request id
        self._lock = threading.Lock()  # no choice is added after the engine has stopped
        self._stopped: EngineError | None = None
        self._vocabulary_lock, self._vocabulary_sent = threading.Lock(), False
        self._reader = threading.Thread(target=self._read, name="nibble-reader", daemon=True)
        self._reader.start()

    @property
    def stats(self) -> SchedulerStats:
        """The latest statistics of all replicas together."""
        return SchedulerStats.total(self.replica_stats)

    @property
    def num_unfinished(self) -> int:
        """The number of choices that have been submitted and have not finished."""
        return len(self._choices)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._processor.need_tokenizer().encode(text, add_special_tokens)

    def decode(self, token_ids: Sequence[int], max_bytes: float = math.inf) -> str:
        """Detokenize, unless the text would be over `max_bytes`: one token can be very long."""
        checked = self._processor.check_ids("tokens", token_ids)
        tokenizer = self._processor.need_tokenizer()
        if sum(len(tokenizer.token_bytes(token)) for token in checked) > max_bytes:
            message = f"the text would be over the limit of {max_bytes} bytes: split tokens"
            raise RequestError(message, "tokens")
        return tokenizer.decode(checked)

    def render_chat(
        self,
        messages: Sequence[dict[str, Any]],
        *,
        tools: Sequence[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> ChatPrompt:
        """Apply the chat template to messages and tools in OpenAI's format. The result holds its
        own special tokens, so it is prepared with add_special_tokens=False."""
        if self.template is None:
            raise RequestError("chat needs a tokenizer: drop skip_tokenizer_init", "messages")
        return self.template.render(
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            source=chat_template,
            variables=chat_template_kwargs,
        )

    def params(self, **fields: Any) -> SamplingParams:
        """Build SamplingParams from an API request's fields and the model's defaults. None stands
        for "not given", and without max_tokens the output may fill the context."""
        given = {name: value for name, value in fields.items() if value is not None}
        params = SamplingParams(**{"max_tokens": None, **self.defaults, **given})
        context = self.ready.max_model_len
        for name in ("max_tokens", "min_tokens"):
            if given.get(name, 0) > context:
                raise refuse(name, f"at most the maximum context length ({context})", given[name])
        return params

    def prepare(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        grammar: Grammar | None = None,  # in place of params.structured_outputs
        keep_token_ids: Collection[int] = (),  # special tokens that stay in the text, for a parser
        cache_salt: str | None = None,
        priority: int = 0,
    ) -> Prepared:
        """Tokenize and check a request; nothing runs yet. Raises RequestError."""
        prepared = self._processor.prepare(
            prompt, params, add_special_tokens, grammar, keep_token_ids, cache_salt, priority
        )
        if prepared.choices[0].grammar:
            self._send_vocabulary()
        return prepared

    def with_thinking_budget(self, prepared: Prepared, budget: ThinkingBudget) -> Prepared:
        """Limit a prepared request's reasoning. Raises RequestError."""
        if budget.num_tokens >= prepared.choices[0].max_tokens:
            return prepared
        allowed = prepared.choices[0].allowed_token_ids
        if allowed and not set(allowed).issuperset(budget.closing_ids):
            message = "with a thinking budget, allowed_token_ids must hold the reasoning's end"
            raise RequestError(message, "allowed_token_ids")
        self._send_vocabulary()
        choices = [replace(choice, thinking_budget=budget) for choice in prepared.choices]
        return replace(prepared, choices=choices)

    def with_prompt(
        self, like: Prepared, prompt: str | Sequence[int], add_special_tokens: bool
    ) -> Prepared:
        """Prepare another prompt with the options of `like`, which are shared and not checked
        again. Raises RequestError."""
        return self._processor.with_prompt(like, prompt, add_special_tokens)

    def submit(self, prepared: Prepared, on_delta: OnDelta) -> RequestHandle:
        """Start a request. `on_delta` runs in the reader thread and must not block. Raises
        EngineError if the engine has stopped."""
        return self.submit_all([(prepared, on_delta)])[0]

    def submit_all(self, batch: Sequence[tuple[Prepared, OnDelta]]) -> list[RequestHandle]:
        """Start several requests in one message, so that they share their first step."""
        handles, requests, choices = [], [], {}
        for prepared, on_delta in batch:
            handle = RequestHandle(prepared, on_delta, [next(self._ids) for _ in prepared.choices])
            handles.append(handle)
            for index, request_id in enumerate(handle.request_ids):
                choices[request_id] = ChoiceState(handle, index, self.tokenizer)
                requests.append(
                    Request(
                        request_id,
                        prepared.prompt_token_ids,
                        prepared.choices[index],
                        prepared.cache_salt,
                        prepared.priority,
                    )
                )
        with self._lock:
            if self._stopped:
                raise EngineError(str(self._stopped))
            self._choices.update(choices)
        try:
            self._send(PackedSubmit.pack(requests))
        except BaseException:
            self.abort(*handles)
            raise
        return handles

    def abort(self, *handles: RequestHandle) -> None:
        """End requests and free their cache. Safe at any time, and more than once. A delta that
        is being delivered may still arrive; no last one is sent."""
        ids = [request_id for handle in handles for request_id in handle.request_ids]
        if ids := [request_id for request_id in ids if self._choices.pop(request_id, None)]:
            self._send(Abort(ids))

    def reset_prefix_cache(self) -> None:
        self._send(ResetPrefixCache())

    def close(self) -> None:
        """Stop the engine. Unfinished requests get an error."""
        self._engine.close()
        if threading.current_thread() is not self._reader:
            self._reader.join()

    def _send_vocabulary(self) -> None:
        """Send each token's bytes, once. Grammars need them, and the engine has no tokenizer."""
        with self._vocabulary_lock:
            if not self._vocabulary_sent:
                tokenizer = self._processor.need_tokenizer("structured_outputs")
                self._send(vocabulary_of(tokenizer, self.ready.vocab_size))
                self._vocabulary_sent = True

    def _send(self, message: object) -> None:
        # The reader learns why the engine has gone, and tells every unfinished request.
        with contextlib.suppress(EngineError, EOFError, OSError):
            self._engine.send(message)

    def _read(self) -> None:
        try:
            while True:
                self._process_outputs(self._engine.receive())
                self._end_step()
        except EOFError:
            error = EngineError("the engine has been shut down")
        except EngineError as failure:
            error = self.failure = failure
        except Exception as bug:
            logger.exception("Reading the engine's outputs failed")
            error = self.failure = EngineError(f"reading the engine's outputs failed: {bug!r}")
        with self._lock:
            self._stopped = error
        for choice in self._choices.copy().values():
            self._fail(choice, error)
        self._end_step()

    def _process_outputs(self, outputs: EngineOutputs) -> None:
        self.replica_stats[outputs.replica] = outputs.stats
        choices, finished, logprobs = self._choices, outputs.finished, outputs.logprobs
        for request_id, num_cached in outputs.scheduled.items():
            if choice := choices.get(request_id):
                choice.handle.start(num_cached, time.monotonic())
                choice.handle.replicas[choice.index] = outputs.replica
        for request_id, packed in outputs.prompt_logprobs.items():
            if choice := choices.get(request_id):
                choice.handle.set_prompt_logprobs(packed)

        stopped = []  # by a stop string, of which the engine knows nothing
        for request_id, tokens in (dict.fromkeys(finished, ()) | outputs.tokens).items():
            if (choice := choices.get(request_id)) is None:
                continue
            try:
                delta = choice.advance(tokens, logprobs.get(request_id), finished.get(request_id))
                if delta.finish_reason:
                    choices.pop(request_id, None)
                    if request_id not in finished:
                        stopped.append(request_id)
                choice.handle.on_delta(delta)
            except Exception as bug:  # an exception fails only the request that raised it
                logger.exception("A request's output could not be delivered")
                self._fail(choice, NibbleError(f"the output could not be delivered: {bug!r}"))
        if stopped:
            self._send(Abort(stopped))

        for request_id, failure in outputs.errors.items():
            if choice := choices.get(request_id):
                self._fail(choice, _as_error(failure, choice.handle.prepared))

    def _fail(self, choice: ChoiceState, error: NibbleError) -> None:
        handle = choice.handle
        if handle.error:
            return
        handle.error = error
        self.abort(handle)
        delta = Delta(choice.index, "", [], choice.num_tokens, finish_reason="error", error=error)
        try:
            handle.on_delta(delta)
        except Exception:
            logger.exception("A request's error could not be delivered")

    def _end_step(self) -> None:
        try:
            if self.on_step:
                self.on_step()
        except Exception:
            logger.exception("The end of a step could not be announced")


def _as_error(failure: RequestFailure, prepared: Prepared) -> NibbleError:
    if failure.kind == "invalid_grammar":
        grammar = prepared.choices[0].grammar
        return RequestError(failure.message, grammar.param if grammar else None)
    return NibbleError(failure.message)
