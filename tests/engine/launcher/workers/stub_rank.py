"""A rank without a model, which does as it is told. It imports torch only if asked to."""

import ctypes
import os
import signal
import time

from nibble.engine.errors import CheckpointError, KernelFault
from nibble.engine.ipc.protocol import Ready
from nibble.engine.worker import main


class StubEngine:
    ready = Ready(64, 256, 4, 16, 16, "cpu", 0)

    def __init__(self, config, control, launch):
        self.control = control
        self.group = None
        script = config.hf_overrides
        if script.get("torch"):
            from nibble.engine.distributed.init import set_up_rank

            _, ranks, self.device = set_up_rank(
                config, control, launch.address, launch.master_address
            )
            self.group = ranks.attention
        self.failed_kernels = lambda: launch.failed_kernels
        if "checking" in script and not launch.failed_kernels:
            control.suspect("native", "(try less)")
            self.act(*script["checking"])
            control.suspect(None)
        if "profiling" in script:
            with control.watched_at_startup("profiling memory"):
                self.act(*script["profiling"])
                control.barrier()
        if "loading" in script:
            self.act(*script["loading"])

    def serve(self, channel):
        while True:
            try:
                order = channel.receive()
            except EOFError:
                return
            self.control.broadcast(order)
            channel.send(self.step(order))

    def follow(self):
        while True:
            self.step(self.control.receive())

    def step(self, order):
        with self.control.watched():
            result = self.act(*order)
            if self.group:
                self.collectives()
            return self.control.all_gather(result)

    def act(self, action, rank=None, argument=None):
        if rank in (None, self.control.rank):
            return getattr(self, action)(*([] if argument is None else [argument]))

    def echo(self, value):
        return value

    def sleep(self, seconds):
        time.sleep(seconds)

    def hold_gil(self, seconds):
        ctypes.PyDLL(None).sleep(seconds)

    def signal(self, name):
        os.kill(os.getpid(), signal.Signals[name])

    def exit(self, code):
        os._exit(code)

    def refuse(self):
        raise CheckpointError("model.safetensors is cut short")

    def disagree(self):
        raise KernelFault("native", "garbage")

    def crash(self):
        raise ZeroDivisionError("a bug")

    def exhaust(self):
        if self.group:
            import torch

            torch.empty(2**60, dtype=torch.uint8, device=self.device)
        bytearray(2**60)

    def threads(self):
        import torch

        return torch.get_num_threads()

    def collectives(self):
        import torch

        rank, size = self.group.rank, self.group.size
        widths = list(range(size))  # the first rank's shard is empty
        results = []
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            x = torch.full((3, 2), 1.0 if rank else 256.0, dtype=dtype, device=self.device)
            total = self.group.all_reduce(x.T)
            joined = self.group.all_gather(x.new_full((2, rank), rank), widths)
            assert total.dtype == joined.dtype == dtype
            assert total.device == joined.device == self.device
            results.append([total.tolist(), joined.tolist()])
        return results


if __name__ == "__main__":
    main.main(StubEngine)
