"""The real engine on a CPU, followed by a GPU's warm-up, in which rank 1 misbehaves.

WARMUP_FAULT says how. `slow`: loading, and the first launch of one size in the last layer, take
longer than the timeout. `stuck`: an all-reduce of that size never ends. Graphs are not captured,
but a capture calls the model as the real one does.
"""

import contextlib
import os
import time

from nibble.engine.worker import main

NUM_TOKENS = 4  # a bucket on which the whole model first runs during the capture


def start(config, control, launch):
    import torch.distributed as dist

    from nibble.engine.worker import loop
    from nibble.engine.worker.startup import start, warmup

    fault = os.environ["WARMUP_FAULT"] if control.rank == 1 else None
    too_long = config.distributed_timeout_seconds + 2

    def start_runner(config, model, ranks, control):
        if fault == "slow":
            time.sleep(too_long)
            model.blocks[-1].stacks[0] = slow_at_first(model.blocks[-1].stacks[0], too_long)
        if fault == "stuck":
            dist.all_reduce = stuck(dist.all_reduce)
        runner = start.start_runner(config, model, ranks, control)
        runner.graphs.capture = lambda key, call: call()
        start._warm_up(runner, runner.buckets.large(), 20, True, warmup.Warmer(ranks, control))
        return runner

    loop.start_with_speculation = start_runner
    start.side_stream = lambda device: contextlib.nullcontext()
    return main.start_engine(config, control, launch)


def slow_at_first(experts, seconds):
    delays = {NUM_TOKENS: seconds}

    def call(x, *routes):
        time.sleep(delays.pop(len(x), 0))
        return experts(x, *routes)

    return call


def stuck(all_reduce):
    def call(x, **options):
        time.sleep(600 * (len(x) == NUM_TOKENS))
        return all_reduce(x, **options)

    return call


if __name__ == "__main__":
    main.main(start)
