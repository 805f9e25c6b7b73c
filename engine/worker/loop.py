"""The engine's loop: receive, schedule, launch a step, and then read the step before it."""

import gc
import logging
import time
from collections.abc import Mapping
from typing import Any

import torch

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.distributed.mesh import Mesh
from nibble.engine.errors import KernelFault
from nibble.engine.grammar.pool import GrammarPool
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import (
    Abort,
    EngineOutputs,
    GrammarVocabulary,
    PackedSubmit,
    Ready,
    ResetPrefixCache,
    Submit,
)
from nibble.engine.scheduler.grammar_masks import MaskManager, MatcherFactory
from nibble.engine.scheduler.scheduler import Plan, Scheduler
from nibble.engine.scheduler.step import Masks, Step, Transfer
from nibble.engine.worker.divergence import DivergenceCheck
from nibble.engine.worker.offloading import Offloading
from nibble.engine.worker.runner.model_runner import PendingResult
from nibble.engine.worker.speculation.runner import SpeculativeRunner
from nibble.engine.worker.startup.all_reduce import start_custom_all_reduce
from nibble.engine.worker.startup.autotune import KernelTimer
from nibble.engine.worker.startup.host_tier import open_host_tier
from nibble.engine.worker.startup.load_model import load_model
from nibble.engine.worker.startup.load_speculation import start_with_speculation
from nibble.engine.worker.startup.offload_experts import request_offload
from nibble.engine.worker.startup.stages import agree_on_stage
from nibble.kernels.dispatch.self_check import KernelFailure

logger = logging.getLogger(__name__)

_GRAMMAR_POLL_SECONDS = 0.002


class Engine:
    """One rank's engine. Rank 0 schedules and serves the client; the others follow its steps."""

    scheduler_class = Scheduler

    def __init__(
        self,
        config: EngineConfig,
        ranks: Ranks,
        control: Control,
        device: torch.device,
        make_matcher: MatcherFactory | None = None,
        failed_kernels: Mapping[str, str] | None = None,
    ) -> None:
        started = time.perf_counter()
        offload = request_offload(config, device, control)
        stage = agree_on_stage(config, ranks, control)
        try:
            start_custom_all_reduce(config, ranks.attention, device, control, failed_kernels)
            timer = KernelTimer(config, control)
            options: dict[str, Any] = {
                "failed": failed_kernels,
                "checking": True,
                "before_experts": timer,
            }
            model = load_model(config, ranks, device, offload=offload, stage=stage, **options)
            timer.finish(model.backend)
            self.runner = start_with_speculation(config, model, ranks, control)
        except KernelFailure as failure:
            raise KernelFault(
                ", ".join(failure.failures), str(failure), failure.failures
            ) from failure
        limits, num_pages = self.runner.limits, self.runner.num_pages
        policy = self.runner.draft_policy() if isinstance(self.runner, SpeculativeRunner) else None
        copier, host_pools = open_host_tier(config, self.runner, ranks, control) or (None, None)
        caching = config.enable_prefix_caching
        self.scheduler = self.scheduler_class(limits, num_pages, caching, policy, host_pools)
        self.offloading = Offloading(self.scheduler, copier)
        if control.rank == Mesh.of(config).replicas[ranks.data.rank][0]:
            self.offloading.start_events(config, ranks.data.rank)
        self.ready = Ready(
            max_model_len=limits.max_model_len,
            vocab_size=model.vocab_size,
            max_num_seqs=limits.max_running,
            num_pages=max(num_pages.values()),
            page_size=limits.page_size,
            device=device.type,
            weight_bytes=model.weight_bytes,
            lm_head_screened=any(variant.screened for variant in self.runner.sample_variants()),
            num_host_pages=max(p.size for p in host_pools[: len(num_pages)]) if host_pools else 0,
        )
        # On a CPU a step has finished when its launch returns, so overlap would only waste work.
        self.overlap = device.type == "cuda"
        self._control, self._first_rank = control, 0
        self._grammars = GrammarPool(limits.max_running)
        self._masks = MaskManager(self.scheduler, self._grammars, model.vocab_size, make_matcher)
        self._in_flight: tuple[Plan, PendingResult] | None = None
        self._unsent_checksums: list[int] = []
        logger.info("The engine started in %.1f s", time.perf_counter() - started)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.sequences or self._in_flight or self.offloading.is_busy)

    def serve(self, channel: Channel) -> None:
        """Run rank 0's loop until the client's channel closes."""
        gc.freeze()  # otherwise each full collection walks torch's objects, and stalls a step
        while True:
            idle_seconds = _GRAMMAR_POLL_SECONDS if self._masks.compiling else None
            timeout = 0 if self.has_work else idle_seconds
            while self._poll(channel, timeout):
                try:
                    self.handle(channel.receive())
                except EOFError:
                    return
                timeout = 0
            with self._control.watched():
                outputs = self.step()
            if outputs:
                channel.send(outputs)

    def follow(self) -> None:
        """Run rank 0's steps until it exits. All ranks sample alike, so no tokens are sent."""
        gc.freeze()
        self.runner.returns_logprobs = False
        previous, divergence = None, DivergenceCheck(self._first_rank)
        while True:
            try:
                if not (received := self._receive_and_forward()):
                    continue
            except EOFError:
                return
            step, masks = received
            with self._control.watched():
                launched = self.runner.sample(step, masks)
                if previous:
                    divergence.own.append(previous.checksum())  # waits for that step
            divergence.rank_0 += step.token_checksums
            divergence.compare()
            previous = launched

    def handle(self, message: Any) -> None:
        match message:
            case PackedSubmit():
                self.handle(message.unpack())
            case Submit(requests):
                for request in requests:
                    self._masks.add(request)
            case Abort(ids):
                for request_id in ids:
                    self._masks.abort(request_id)
                    self.scheduler.abort(request_id)
            case GrammarVocabulary():
                self._grammars.set_vocabulary(message)
            case ResetPrefixCache():
                self.scheduler.reset_prefix_cache()
            case _:
                raise TypeError(f"the engine does not take {type(message).__name__} messages")

    def step(self) -> EngineOutputs | None:
        self._masks.poll()
        self.offloading.poll()
        plan = self._schedule()
        self.offloading.start_transfer(self._control)
        if not plan and not self._in_flight:
            self._masks.wait()
            self.offloading.wait()
        launched = self._launch(plan) if plan else None
        self.offloading.publish_events()
        self._collect()
        self._in_flight = launched
        if not self.overlap:
            self._collect()
        if not self.has_work:  # Otherwise these would wait for the next request.
            self.offloading.publish_events()
        return self.scheduler.take_outputs()

    def _receive_and_forward(self) -> tuple[Step, Masks | None] | None:
        """Launch rank 0's next message. Return what is left to sample, or None for a transfer."""
        step = self._control.receive()
        with self._control.watched():
            if isinstance(step, Transfer) and self.offloading.copier:
                self.offloading.copier.run(step)
                return None
            self.runner.forward(step)
        return step, self._control.receive() if step.has_masks else None

    def _poll(self, channel: Channel, timeout: float | None) -> bool:
        return channel.poll(timeout)

    def _schedule(self) -> Plan | None:
        return self.scheduler.schedule()

    def _launch(self, plan: Plan) -> tuple[Plan, PendingResult]:
        plan.step.token_checksums, self._unsent_checksums = self._unsent_checksums, []
        self._control.broadcast(plan.step)
        self.runner.forward(plan.step)
        masks = None
        if plan.step.has_masks:
            # The masks depend on the previous step's tokens. The forward pass runs meanwhile.
            self._collect()
            masks = self._masks.masks(plan)
            self._control.broadcast(masks)
        return plan, self.runner.sample(plan.step, masks)

    def _collect(self) -> None:
        if self._in_flight:
            (plan, launched), self._in_flight = self._in_flight, None
            result = launched.read()
            if self._control.size > 1:
                self._unsent_checksums.append(launched.checksum())
            self.scheduler.update(plan, result)
            self._masks.advance(plan, result)
