"""A rank that loads one checkpoint after another, since starting processes is dear."""

from nibble.engine.ipc.protocol import Ready
from nibble.engine.worker import main


class LogitsEngine:
    ready = Ready(64, 256, 4, 16, 16, "cpu", 0)

    def __init__(self, config, control, launch):
        from nibble.engine.distributed.init import set_up_rank

        self.control = control
        _, self.ranks, self.device = set_up_rank(
            config, control, launch.address, launch.master_address
        )

    def serve(self, channel):
        while True:
            order = channel.receive()
            self.control.broadcast(order)
            channel.send(self.logits(*order))

    def follow(self):
        while True:
            self.logits(*self.control.receive())

    def logits(self, folder, ids, chunks, options):
        """Every rank's, as bytes."""
        import torch

        from tests.engine.forward import load, run

        model = load(folder, device=self.device, ranks=self.ranks, **options)
        return self.control.all_gather(run(model, torch.tensor(ids), chunks).numpy().tobytes())


if __name__ == "__main__":
    import sys
    from pathlib import Path

    sys.path.append(str(Path(__file__).parents[4]))
    main.main(LogitsEngine)
