"""The real engine on a CPU, with a stand-in for `dequant` whose experts are wrong on rank 1."""

from dataclasses import replace

from nibble.engine.worker import main


def start(config, control, launch):
    from nibble.configs.gpus import Gpu, architecture
    from nibble.kernels.dispatch import backend
    from nibble.kernels.gemm.dequant import layers
    from nibble.kernels.reference import matmul

    def stand_in(build):
        def layer(*arguments, disabled):
            built = build(*arguments[:-1])  # The last is the workspace.
            built.kernels_for = lambda *_: {"grouped_gemm"}
            return built

        return layer

    def experts(spec, local_experts, num_experts, dtype):
        swapped = replace(spec, gate=spec.up, up=spec.gate)
        return matmul.Experts(swapped if control.rank == 1 else spec, local_experts, dtype)

    layers.Linear, layers.MLP, layers.Experts = map(stand_in, (matmul.Linear, matmul.MLP, experts))
    backend.detect = lambda *_: backend.Machine(Gpu("Card", architecture("sm_90")), "3.7.1")
    return main.start_engine(config, control, launch)


if __name__ == "__main__":
    main.main(start)
