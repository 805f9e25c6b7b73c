"""An engine without a model, for testing what stands in front of one."""

import json
import queue
import threading
from dataclasses import replace
from pathlib import Path

from benchmarks.lib.tiny import EOS, VOCAB_SIZE, write_tokenizer
from nibble.engine.config import EngineConfig
from nibble.engine.errors import EngineError
from nibble.engine.frontend.client import Client
from nibble.engine.ipc import codec
from nibble.engine.ipc.protocol import (
    Abort,
    EngineOutputs,
    GrammarVocabulary,
    PackedSubmit,
    Ready,
    RequestFailure,
    SchedulerStats,
    Submit,
    TokenLogprobs,
)
from nibble.engine.outputs import PackedLogprobs


class StubEngine:
    """Stands in for EngineProcess, and steps whenever its reader asks for a report.

    `reply` is a text, a list of token ids, or a function from a Request to either; EOS follows it.
    requests, aborted: all that came in. Clear `running` to hold the steps back.
    """

    def __init__(self, reply="Hello!", *, tokens_per_step=1, max_model_len=1024):
        self.reply, self.tokens_per_step = reply, tokens_per_step
        self.ready = Ready(max_model_len, VOCAB_SIZE, 256, 4096, 16, "cpu", 0)
        self.requests, self.aborted, self.open = [], [], {}
        self.running = threading.Event()
        self.running.set()
        self.closed = False
        self._inbox = queue.SimpleQueue()

    def wait_ready(self):
        return self.ready

    def send(self, message):
        message = codec.decode(codec.encode(message))
        if isinstance(message, PackedSubmit):
            requests = message.unpack().requests
            message = Submit([replace(r, prompt_token_ids=[*r.prompt_token_ids]) for r in requests])
        if isinstance(message, GrammarVocabulary):
            self._vocabulary = message
        elif isinstance(message, Submit) and (errors := self._bad_grammars(message.requests)):
            message = EngineOutputs(SchedulerStats(len(self.open)), errors=errors)
        elif isinstance(message, Submit):
            self.requests += message.requests
        elif isinstance(message, Abort):
            self.aborted += message.ids
        self._inbox.put(message)

    def inject(self, report_or_error):
        self._inbox.put(report_or_error)

    def send_tokens(self, tokens):
        """Deliver these to every open request, whatever `reply` is."""
        self.inject(EngineOutputs(SchedulerStats(), tokens=dict.fromkeys(self.open, tokens)))

    def fail(self, reason):
        self.inject(EngineError(reason))

    def close(self):
        self.closed = True
        self.inject(EOFError())

    def receive(self):
        while True:
            stepping = self.open and self.running.is_set()
            try:
                message = self._inbox.get(block=not stepping, timeout=0.02 if self.open else None)
            except queue.Empty:
                if stepping:
                    return self._step()
                continue
            if isinstance(message, Exception):
                raise message
            if isinstance(message, EngineOutputs):
                return message
            if isinstance(message, Submit):
                self.open |= {r.id: (r, self._script(r), []) for r in message.requests}
            elif isinstance(message, Abort):
                self.open = {id_: run for id_, run in self.open.items() if id_ not in message.ids}
                return EngineOutputs(SchedulerStats(len(self.open)))

    def _bad_grammars(self, requests):
        """The real engine refuses these from the grammar's process."""
        if not (grammar := requests[0].sampling.grammar):
            return {}
        from nibble.engine.grammar import worker

        while grammar:
            try:
                worker.compile_grammar(grammar.source, worker.build_tokenizer(self._vocabulary))
                return {}
            except worker.ParserError as error:
                message, grammar = f"{grammar.param} cannot be enforced: {error}", grammar.fallback
        return {request.id: RequestFailure(message, "invalid_grammar") for request in requests}

    def _script(self, request):
        reply = self.reply(request) if callable(self.reply) else self.reply
        return iter(reply.encode() if isinstance(reply, str) else reply)

    def _step(self):
        report = EngineOutputs(SchedulerStats(len(self.open)))
        for id_, (request, script, output) in list(self.open.items()):
            sampling, before = request.sampling, len(output)
            if not output:
                report.scheduled[id_] = 0
                if sampling.prompt_logprobs is not None:
                    prompt = request.prompt_token_ids[1:]
                    report.prompt_logprobs[id_] = _packed(prompt, sampling.prompt_logprobs)
            while id_ in self.open and len(output) < before + self.tokens_per_step:
                output.append(next(script, EOS))
                stops = output[-1] in sampling.stop_token_ids
                if stops or len(output) == sampling.max_tokens:
                    report.finished[id_] = "stop" if stops else "length"
                    del self.open[id_]
            report.tokens[id_] = output[before:]
            if sampling.logprobs is not None:
                report.logprobs[id_] = _scores(output[before:], sampling.logprobs)
        return report


def _scores(tokens, top):
    """Each token was the likeliest, and the ids after it come next."""
    logprobs = [-0.5 - rank for rank in range(top)]
    tops = ([(token + rank) % VOCAB_SIZE for rank in range(top)] for token in tokens)
    return [TokenLogprobs(-0.5, 1, ids, logprobs) for ids in tops]


def _packed(tokens, top):
    packed = PackedLogprobs(top, bytearray())
    for one in _scores(tokens, top):
        packed.append(one.logprob, one.rank, one.top_ids, one.top_logprobs)
    return bytes(packed.data)


def stub_folder(folder, **generation_config):
    """All of a tiny checkpoint that a client reads."""
    folder = Path(folder)
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": EOS}))
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder


def stub_client(folder, reply="Hello!", **options):
    """(client, engine). `options` are EngineConfig's. The caller closes the client."""
    if not Path(folder, "config.json").exists():
        stub_folder(folder)
    engine = StubEngine(reply, max_model_len=options.get("max_model_len", 1024))
    return Client(EngineConfig(str(folder), **options), engine), engine
