"""The real engine, where rank 1 has another version of torch and samples other tokens."""

from nibble.engine.worker import main


def start(config, control, launch):
    import torch

    if control.rank == 0:
        return main.start_engine(config, control, launch)
    torch.__version__ = type(torch.__version__)("9.9.9")
    engine = main.start_engine(config, control, launch)
    embedding = engine.runner.model.embedding
    assert embedding.samples_shards
    sample = embedding.sample_shard
    embedding.sample_shard = lambda *inputs: sample(*inputs) ^ 1
    return engine


if __name__ == "__main__":
    main.main(start)
