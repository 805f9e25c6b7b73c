"""A rank that creates the process groups of the meshes in `hf_overrides`, and lists members."""

from nibble.engine.ipc.protocol import Ready
from nibble.engine.worker import main


class MeshEngine:
    ready = Ready(64, 256, 4, 16, 16, "cpu", 0)

    def __init__(self, config, control, launch):
        import torch

        from nibble.engine.distributed.init import connect, split_world
        from nibble.engine.distributed.mesh import Mesh

        cpu, own = torch.device("cpu"), torch.tensor([[control.rank]])
        world = connect(control, "gloo", cpu, launch.address, launch.master_address)
        members = []
        for sizes in config.hf_overrides["meshes"]:
            ranks = split_world(world, Mesh(*sizes), cpu)
            groups = ranks.attention, ranks.experts
            members.append(
                [group.all_gather(own, [1] * group.size)[0].tolist() for group in groups]
            )
        self.members = control.all_gather(members)

    def serve(self, channel):
        channel.send(self.members)

    def follow(self):
        pass


if __name__ == "__main__":
    main.main(MeshEngine)
