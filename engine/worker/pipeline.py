"""The engine of one rank of a pipeline. Rank 0 schedules, and the last stage samples."""

import gc
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

import torch

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.control import Control
from nibble.engine.distributed.group import Ranks
from nibble.engine.distributed.mesh import Mesh
from nibble.engine.ipc.channel import Channel
from nibble.engine.ipc.protocol import EngineOutputs
from nibble.engine.scheduler.pipeline import PipelineScheduler
from nibble.engine.scheduler.scheduler import Plan
from nibble.engine.worker.divergence import DivergenceCheck
from nibble.engine.worker.loop import Engine
from nibble.engine.worker.runner.model_runner import PendingResult


class PipelineEngine(Engine):
    """Every rank gets every step from rank 0, and runs the steps in that order.

    Hidden states go from device to device within the forward pass. The last stage's first rank, the
    *reporter*, sends each step's result to rank 0 over a channel of their own.
    """

    scheduler_class = PipelineScheduler
    scheduler: PipelineScheduler

    def __init__(
        self,
        config: EngineConfig,
        ranks: Ranks,
        control: Control,
        device: torch.device,
        failed_kernels: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(config, ranks, control, device, failed_kernels=failed_kernels)
        self._num_stages = config.pipeline_parallel_size
        self.scheduler.set_stages(self._num_stages)
        self._reporter = reporter = Mesh.of(config).attention_groups[-1][0]
        self._results = control.link({0: [reporter], reporter: [0]}.get(control.rank, []))
        self.runner.returns_logprobs = control.rank == reporter
        screened = control.all_gather(self.ready.lm_head_screened)[reporter]
        self.ready = replace(self.ready, lm_head_screened=screened)
        self._plans: deque[Plan] = deque()  # the steps in flight
        self._launched: deque[PendingResult] = deque()  # this rank's part of the latest steps
        self._divergence = DivergenceCheck(reporter)
        self._clients: list[Channel] = []

    @property
    def has_work(self) -> bool:
        return bool(self._plans) or super().has_work

    def serve(self, channel: Channel) -> None:
        self._clients = [channel]
        super().serve(channel)

    def step(self) -> EngineOutputs | None:
        """Read a result if there is one, and launch a step if the pipeline has room for it."""
        (results,) = self._results
        self._masks.poll()
        if self._plans and (len(self._plans) == self._num_stages or results.poll()):
            self._read_result()
        self.offloading.poll()
        plan = self._schedule()
        self.offloading.start_transfer(self._control)
        if plan:
            while len(self._launched) > 1:  # `InputBuffers` holds two steps.
                self._launched.popleft().wait()
            self._launched.append(self._launch(plan)[1])
            self._plans.append(plan)
        self.offloading.publish_events()
        outputs = self.scheduler.take_outputs()
        if not (plan or outputs):
            if self._plans:
                Channel.poll_any([results, *self._clients], None)
            else:
                self._masks.wait()
                self.offloading.wait()
        return outputs

    def follow(self) -> None:
        gc.freeze()
        while True:
            try:
                with self._control.watched():
                    self._finish_steps()
                if not (received := self._receive_and_forward()):
                    continue
            except EOFError:
                return
            step, masks = received
            with self._control.watched():
                self._launched.append(self.runner.sample(step, masks))
            if self.runner.model.stage.is_last:
                self._divergence.rank_0 += step.token_checksums
                self._divergence.compare()

    def _finish_steps(self) -> None:
        """Report each step as soon as it ends. Return early if the next can be launched."""
        while self._launched:
            if len(self._launched) == 1 and not self._launched[0].is_done:
                if self._control.has_message():
                    return
                continue
            launched = self._launched.popleft()
            checksum = launched.checksum()
            for channel in self._results:
                channel.send([launched.read(), checksum])
            if self.runner.model.stage.is_last:
                self._divergence.own.append(checksum)

    def _read_result(self) -> None:
        try:
            result, checksum = self._results[0].receive()
        except EOFError:
            raise ConnectionError(f"rank {self._reporter} has closed its connection") from None
        plan = self._plans.popleft()
        self._unsent_checksums.append(checksum)
        self.scheduler.update(plan, result)
        self._masks.advance(plan, result)
