"""`nibble tune`: times tiles for a model's layers on this GPU, and caches the fastest."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from nibble.configs import tiles as tuned
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Ranks
from nibble.engine.distributed.mesh import Mesh
from nibble.engine.errors import ConfigError
from nibble.engine.launcher.signals import signals_deferred
from nibble.engine.layers.decoder import Model
from nibble.engine.worker.startup.load_model import load_model
from nibble.kernels.dispatch.probes.gemm import GemmProbe
from nibble.kernels.gemm.dequant import layers
from nibble.kernels.gemm.dequant.tuning import BUCKETS, Job, tuner
from nibble.kernels.runtime.target import device_name


def tune(config: EngineConfig) -> None:
    """Tune a model on random weights, from its config alone. One GPU stands in for all ranks."""
    if not torch.cuda.is_available():
        raise ConfigError("There is no GPU to tune for. Run this where the model will be served.")
    device = torch.device("cuda", 0)
    config = replace(config, load_format="dummy", moe_backend="dequant")
    jobs: dict[str, Job] = {}
    for rank in Mesh.of(config).expert_groups[0]:  # Each loads the layers of all stages.
        model = load_model(config, Ranks.unconnected(Mesh.of(config), rank), device, checking=True)
        jobs |= {job.key: job for job in model_jobs(model)}
        del model
    gpu = device_name(device)
    with tuner() as tuning:
        for job in jobs.values():
            tuning.prepare(job)
        for job in jobs.values():
            print(job.key)
            for timing in tuning.tune(job):
                gain = timing.untuned / timing.tuned
                print(f"{timing.tokens:7} tokens {timing.tuned:9.1f} us, {gain:.2f}x untuned")
            with signals_deferred():
                tuned.add(tuned.cache_path(gpu), gpu, tuning.results)
    print(f"Saved in {tuned.cache_path(gpu)}")


def model_jobs(model: Model) -> Iterator[Job]:
    """Make a job for each distinct GEMM. The self-check holds one layer of each shape."""
    dtype = model.backend.dtype
    for probe in model.backend.self_check.probes.values():
        if not isinstance(probe, GemmProbe):
            continue
        if isinstance(probe.layer, layers.Experts):
            yield Job(probe.layer, dtype, top_k=probe.top_k)
        elif isinstance(probe.layer, layers.Linear | layers.MLP):
            for gemm in probe.layer.gemms:
                plain = gemm.weight.layout.format == "plain" and gemm.activation is None
                max_tokens = layers.PLAIN_TRITON_TOKENS if plain else BUCKETS[-1]
                if gemm.weight.layout.n == model.vocab_size:  # one row for each sequence
                    max_tokens = min(max_tokens, 512)
                yield Job(gemm, dtype, buckets=[n for n in BUCKETS if n <= max_tokens])
