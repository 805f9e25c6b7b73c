"""NCCL with one rank, which is all that one card allows: its set-up, and a captured collective."""

import dataclasses

from nibble.engine.ipc.protocol import Ready
from nibble.engine.worker import main


class NcclEngine:
    ready = Ready(64, 256, 4, 16, 16, "cuda", 0)

    def __init__(self, config, control, launch):
        import torch

        from nibble.engine.distributed.init import connect

        device = torch.device("cuda", 0)
        torch.cuda.set_device(device)
        group = connect(control, "nccl", device, launch.address, launch.master_address)
        group = dataclasses.replace(group, size=2)  # or it would skip the collective
        self.x, self.graph = torch.zeros(1, 2, device=device), torch.cuda.CUDAGraph()
        group.all_reduce(self.x + 1)
        group.wait_for_pending()
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.y = group.all_reduce(self.x + 1)

    def serve(self, channel):
        channel.receive()
        self.x.fill_(2)
        self.graph.replay()
        channel.send(self.y.tolist())


if __name__ == "__main__":
    main.main(NcclEngine)
