"""A replica's or a stage's rank that serves one model after another, with one start-up."""

import contextlib
import dataclasses
import os

from nibble.engine.errors import EngineError
from nibble.engine.ipc.endpoints import Listener
from nibble.engine.ipc.protocol import Ready
from nibble.engine.worker import main


class SuccessiveEngines:
    ready = Ready(64, 256, 4, 16, 16, "cpu", 0)

    def __init__(self, config, control, launch):
        # Ranks that share a GPU must look to NCCL like different hosts.
        os.environ.update(NCCL_HOSTID=f"host{control.rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
        from nibble.engine.distributed.init import set_up_rank

        self.control = control
        self.config, self.ranks, self.device = set_up_rank(
            config, control, launch.address, launch.master_address
        )

    def serve(self, channel):
        while True:
            self.control.broadcast(order := channel.receive())
            with self.engine(*order) as engine, contextlib.closing(Listener("127.0.0.1")) as port:
                channel.send([engine.ready, port.endpoint, len(engine.runner.graphs)])
                engine.serve(port.accept(1)[0])

    def follow(self):
        while True:
            with self.engine(*self.control.receive()) as engine:
                engine.follow()

    @contextlib.contextmanager
    def engine(self, options, overlap):
        from nibble.engine.worker.pipeline import PipelineEngine
        from nibble.engine.worker.replica import CLIENT_LOST, ReplicaEngine

        warms_up = options.pop("warms_up", False)
        config = dataclasses.replace(self.config, **options)
        is_pipeline = config.pipeline_parallel_size > 1
        engine = (PipelineEngine if is_pipeline else ReplicaEngine)(
            config, self.ranks, self.control, self.device
        )
        if is_pipeline:  # Its channels are closed after each model, so they cannot be the orders'.
            engine._control = self.control.split([range(self.control.size)])
        engine.overlap |= overlap
        engine.runner.buckets.padded |= overlap
        if warms_up:
            self.warm_up(engine.runner)
        try:
            yield engine
        except EOFError:
            pass  # Another replica has lost its client first.
        except EngineError as error:
            if str(error) != CLIENT_LOST:
                raise
        others = engine._results if is_pipeline else engine._lockstep and engine._lockstep.peers
        for peer in [*engine._control._peers, *(others or ())]:
            peer.close()

    def warm_up(self, runner):
        """Run the dummy steps of a start-up on a GPU."""
        from nibble.engine.worker.startup import warmup

        runner.buckets.padded, warmer = True, warmup.Warmer(self.ranks, self.control)
        short, small = runner.with_distinct_blocks(), runner.buckets.small()
        steps = warmup.bucket_steps(short, small, []) + warmup.verify_steps(short)
        steps += warmup.bucket_steps(runner, small, runner.sample_variants())
        steps += [lambda: warmup.run_heaviest(runner, 20), *warmup.verify_steps(runner)]
        warmer.rehearse(steps)
        warmer.run("warming up", steps)
        assert set(runner._graph_calls()) >= {*small, *runner.verify_buckets()}


if __name__ == "__main__":
    main.main(SuccessiveEngines)
