"""The real engine, where rank 1 has another version of torch and samples the least likely token."""

from nibble.engine.worker import main


def start(config, control, launch):
    import torch

    if control.rank == 0:
        return main.start_engine(config, control, launch)
    torch.__version__ = type(torch.__version__)("9.9.9")
    engine = main.start_engine(config, control, launch)
    logits = engine.runner.model.logits
    engine.runner.model.logits = lambda *inputs: -logits(*inputs)
    return engine


if __name__ == "__main__":
    main.main(start)
