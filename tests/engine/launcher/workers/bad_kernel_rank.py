"""The real engine on a CPU, with a stand-in for `dequant` whose experts are wrong on rank 1."""

from dataclasses import replace

from nibble.engine.worker import main


def start(config, control, launch):
    from nibble.configs.gpus import Gpu, architecture
    from nibble.kernels.dispatch import backend
    from nibble.kernels.gemm.dequant import layers
    from nibble.kernels.reference import matmul

    def experts(spec, held, num_experts, dtype, workspace):
        swapped = replace(spec, gate=spec.up, up=spec.gate)
        return matmul.Experts(swapped if control.rank == 1 else spec, held, dtype)

    layers.Linear, layers.MLP, layers.Experts = matmul.Linear, matmul.MLP, experts
    backend.detect = lambda *_: backend.Machine(Gpu("Card", architecture("sm_90")), "3.7.1")
    return main.start_engine(config, control, launch)


if __name__ == "__main__":
    main.main(start)
