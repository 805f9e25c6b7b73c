"""A tensor-parallel rank that shares a GPU with its peer, and uses the custom all-reduce anyway."""

import os

from nibble.engine.worker import main


def start(config, control, launch):
    # Ranks that share a GPU must look to NCCL like different hosts.
    os.environ.update(NCCL_HOSTID=f"host{control.rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    from nibble.engine.worker.startup import all_reduce

    # The processes take turns on the card, so the times mean nothing.
    all_reduce._CALLS, all_reduce._REPLAYS = 2, 2
    all_reduce.objection = lambda *_: None
    all_reduce.judge = lambda times: (16, f"the test says so; the times are {times}")
    engine = main.start_engine(config, control, launch)
    assert engine.runner.model.ranks.attention.custom, f"not in use: {launch.failed_kernels}"
    return engine


if __name__ == "__main__":
    main.main(start)
