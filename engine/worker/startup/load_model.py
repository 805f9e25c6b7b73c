"""Finds or downloads a model, and loads one rank's shard of it."""

import ctypes
import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from tqdm import tqdm

from nibble.engine.checkpoint import hub
from nibble.engine.checkpoint.quant_methods import declares_fp8_cache
from nibble.engine.checkpoint.safetensors import holds_mtp
from nibble.engine.checkpoint.weights import open_weights
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Ranks
from nibble.engine.errors import ConfigError
from nibble.engine.layers.architecture import Architecture, LayerConfig, has_experts
from nibble.engine.layers.builder import Builder
from nibble.engine.layers.decoder import Block, Model, load_block
from nibble.engine.layers.stage import Stage
from nibble.engine.models.drafts import mtp
from nibble.engine.models.hf_config import HFConfig
from nibble.engine.models.registry import describe
from nibble.engine.worker.startup.memory import warn_of_taken_memory
from nibble.engine.worker.startup.offload_experts import OffloadRequest, offloading_experts
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.objections import compiler_caution
from nibble.kernels.dispatch.selection import KernelError, use_kernel_target

logger = logging.getLogger(__name__)

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_PROGRESS_SECONDS = 5.0  # the least time between two progress lines
_MAX_PROGRESS_LINES = 10
_MTP_HINT = (
    "This checkpoint has MTP layers. To decode faster with the same output, "
    """add --speculative-config '{"method": "mtp"}'"""
)


def load_model(
    config: EngineConfig,
    ranks: Ranks,
    device: torch.device,
    triton: bool | None = None,
    offload: OffloadRequest | None = None,
    stage: Stage | None = None,
    **backend_options: Any,
) -> Model:
    """Load a rank's shard. The model's config is checked before any weights are downloaded."""
    folder, hf_config = hub.locate_config(config)
    architecture = describe(hf_config, config.max_model_len)
    dtype = choose_dtype(config.dtype, hf_config, device)
    with refusals():
        use_kernel_target(config.kernel_target, device)
        backend_options["emulate_activations"] = config.emulate_activations
        backend_options["disable_kernels"] = config.disable_kernels
        backend_options["fp8_cache"] = config.kv_cache_dtype == "fp8"
        backend = Backend(device, dtype, config.moe_backend, triton, **backend_options)
        if not any(folder.glob("*.safetensors")):  # otherwise the experts give the fuller answer
            backend.check_wanted()
    if ranks.experts.rank == 0:
        warn_of_taken_memory(backend.machine.gpu)
        if caution := compiler_caution(backend.machine):
            logger.warning("%s", caution)
    if config.load_format != "dummy":
        folder = hub.locate(
            config.model, revision=config.revision, download_dir=config.download_dir, weights=True
        )

    started, first = time.perf_counter(), ranks.experts.rank == 0
    weights = open_weights(config, folder, hf_config, dtype, device)
    build = Builder(architecture, weights, backend, ranks, config.enable_expert_parallel)
    with refusals():
        with offloading_experts(backend, offload, logs=first) as offloader:
            model = build_model(build, architecture, first and ranks.stage == 0, stage)
        model.weight_bytes -= offloader.saved_bytes if offloader else 0
        backend.check_wanted()
    if first:
        logger.info(
            "Loaded %s in %.1f s: %.2f GiB of weights%s, computing in %s on %s",
            hf_config["model_type"],
            time.perf_counter() - started,
            model.weight_bytes / 2**30,
            " on rank 0" if config.world_size > 1 else "",
            str(dtype).removeprefix("torch."),
            device,
        )
        if config.kernel_target:
            logger.info("The kernels are those of --kernel-target: %s", backend.machine.gpu)
        for line in backend.choices():
            logger.info("%s", line)
        _log_cache_type(config, build, declares_fp8_cache(folder, hf_config))
        weights.finish()
        may_have_mtp = hf_config["model_type"] in mtp.FAMILIES and config.load_format != "dummy"
        if may_have_mtp and not config.speculation and holds_mtp(folder):
            logger.info(_MTP_HINT)
    return model


def _log_cache_type(config: EngineConfig, build: Builder, declares_fp8: bool) -> None:
    scales, backend = build.cache_scales, build.backend
    kept = str(backend.cache_dtype or backend.dtype).removeprefix("torch.")
    if backend.cache_dtype:
        origin = "the checkpoint's scales" if scales.num_found else "scales of 1, as none is stored"
        logger.info("The KV cache is %s, with %s", kept, origin)
    elif config.kv_cache_dtype not in ("auto", kept):
        asked = config.kv_cache_dtype
        logger.warning("--kv-cache-dtype %s is ignored: the cache follows --dtype, %s", asked, kept)
    elif declares_fp8 and config.kv_cache_dtype == "auto":
        gain = "halve it" if backend.dtype.itemsize == 2 else "halve it twice over"
        logger.info(
            "The KV cache is %s. The checkpoint declares FP8: --kv-cache-dtype fp8 would %s",
            kept,
            gain,
        )
    if scales.unusable:
        logger.warning(
            "%d of the KV cache's scales, such as %s, are zero, negative or not finite; 1 is used",
            len(scales.unusable),
            scales.unusable[0],
        )


def choose_dtype(asked: str, hf_config: Mapping[str, Any], device: torch.device) -> torch.dtype:
    """Resolve --dtype. `auto` is the checkpoint's, but a GPU runs float32 ones in 16 bits."""
    if asked != "auto":
        return DTYPES[asked]
    saved = DTYPES[HFConfig(hf_config).get_choice("dtype", list(DTYPES), "bfloat16")]
    if device.type != "cuda" or saved == torch.float16:
        return saved
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def build_model(
    build: Builder, architecture: Architecture, show_progress: bool, stage: Stage | None = None
) -> Model:
    """Build a rank's shard of a pipeline `stage`, or by default of the whole model."""
    count = len(architecture.layers)
    for draft in range(count, count + architecture.num_draft_layers):
        build.weights.skip(f"model.layers.{draft}.")
    stage = stage or Stage.whole(architecture)
    for index in set(range(count)).difference(stage.layers):
        build.weights.skip(architecture.names.layer.format(index))
    own = architecture.layers[stage.layers.start : stage.layers.stop]
    if build.backend.offloader:
        build.backend.offloader.start(sum(map(has_experts, own)))
    configs = enumerate(_with_progress(own) if show_progress else own, stage.layers.start)
    layers = (_load_layer(build, index, layer) for index, layer in configs)
    return Model(build, architecture, stage, chain.from_iterable(layers))


def _with_progress(layers: Sequence[LayerConfig]) -> Iterator[LayerConfig]:
    """Show a progress bar on a terminal. In a redirected log, a slow load gets a few lines."""
    if sys.stderr.isatty():
        yield from tqdm(layers, "Loading", unit="layer")
        return
    logged_at, logged_count = time.monotonic(), 0
    for count, layer in enumerate(layers):
        is_due = time.monotonic() - logged_at >= _PROGRESS_SECONDS
        if is_due and count - logged_count >= len(layers) / _MAX_PROGRESS_LINES:
            logger.info("Loading: %d of %d layers", count, len(layers))
            logged_at, logged_count = time.monotonic(), count
        yield layer


def _load_layer(build: Builder, index: int, layer: LayerConfig) -> list[Block]:
    blocks = [load_block(build, index, block) for block in layer]
    if build.backend.offloader and has_experts(layer):
        build.backend.offloader.end_layer()
    # Freed temporaries lie between the weights. Untrimmed, glibc would hold a third more memory.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    return blocks


@contextmanager
def refusals() -> Iterator[None]:
    """Report a kernel that cannot serve the model as an error in the user's options."""
    try:
        yield
    except KernelError as error:
        raise ConfigError(str(error)) from None
