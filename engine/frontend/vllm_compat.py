"""Builds an EngineConfig from vLLM's arguments: the flags of `nibble serve` or `LLM`'s keywords.

The tables list the arguments that Nibble has no setting for. One that only tunes vLLM's internals
is ignored with a warning. One that would change results is an error, unless its value asks for
what Nibble does anyway.
"""

import dataclasses
import os
from typing import Any

from nibble.engine.config import EngineConfig
from nibble.engine.errors import ConfigError
from nibble.engine.frontend.offload_args import resolve_offload_args
from nibble.engine.frontend.parallel_args import HOST_ARGS, resolve_parallel_args
from nibble.engine.frontend.speculative_args import SHORTHANDS, resolve_speculative_args

# In these tables, a flag's aliases follow its name, after a slash.
ALWAYS_ON = """
    enable-auto-tool-choice enable-prompt-tokens-details enable-request-id-headers
    no-enable-lora
"""
IGNORED_SWITCHES = """
    async-scheduling enable-chunked-prefill disable-cascade-attn
    disable-frontend-multiprocessing disable-async-output-proc disable-hybrid-kv-cache-manager
    enable-flashinfer-autotune enable-eplb enable-dbo enable-sleep-mode enable-server-load-tracking
    enable-mfu-metrics use-tqdm-on-load use-v2-block-manager language-model-only skip-mm-profiling
    disable-mm-preprocessor-cache calculate-kv-scales enable-reasoning log-error-stack
    ray-workers-use-nsight aggregate-engine-logging enable-metrics enable-torch-compile
    enable-offline-docs enable-per-request-metrics kv-cache-metrics cudagraph-metrics
    enable-layerwise-nvtx-tracing enable-logging-iteration-details jit-monitor-verbose numa-bind
    enable-cumem-allocator enable-ep-weight-filter enable-batch-sharded-sampling
    enable-shm-tensor-arena monokernel disable-nccl-for-dp-synchronization
    enable-extensible-kv-cache kv-sharing-fast-prefill scheduler-reserve-full-isl
    long-prefill-token-threshold-adaptive disable-chunked-mm-input shuffle-safetensors-files
    allow-deprecated-quantization fail-on-environ-validation enable-mamba-cache-stochastic-rounding
    enable-mamba-shared-prefix-checkpoint use-replayssm
    interleave-mm-strings fully-sharded-loras
"""
IGNORED_VALUES = """
    attention-backend attention-config/-ac compilation-config/-cc optimization-level/-O
    kernel-config linear-backend all2all-backend performance-mode swap-space
    kv-offloading-backend distributed-executor-backend
    max-parallel-loading-workers num-scheduler-steps scheduler-delay-factor scheduling-policy
    preemption-mode max-num-partial-prefills max-long-partial-prefills long-prefill-token-threshold
    max-seq-len-to-capture max-cudagraph-capture-size cuda-graph-max-bs prefix-caching-hash-algo
    guided-decoding-backend structured-outputs-config tokenizer-pool-size
    stream-interval chat-template-content-format limit-mm-per-prompt mm-processor-kwargs
    mm-processor-cache-gb mm-processor-cache-type mm-encoder-tp-mode allowed-local-media-path
    media-io-kwargs model-loader-extra-config safetensors-load-strategy eplb-config
    expert-placement-strategy profiler-config max-loras max-lora-rank max-cpu-loras
    code-revision decode-context-parallel-size/-dcp mamba-ssm-cache-dtype mamba-cache-mode
    h11-max-incomplete-event-size h11-max-header-count additional-config logging-config
    show-hidden-metrics-for-version
    kv-cache-metrics-sample custom-histogram-buckets jit-monitor-mode watchdog-config
    renderer-num-workers pt-load-map-location safetensors-prefetch-num-threads
    safetensors-prefetch-block-size cpu-distributed-timeout-seconds data-parallel-backend/-dpb
    dcp-comm-backend dcp-kv-cache-interleave-size cp-kv-cache-interleave-size ubatch-size
    dbo-schedule dbo-decode-token-threshold dbo-prefill-token-threshold offload-backend
    offload-group-size offload-num-in-group offload-prefetch-step max-num-scheduled-tokens
    max-num-active-seqs watermark prefill-schedule-interval async-scheduling-depth ir-op-priority
    cache-aware-admission-window cache-aware-admission-threshold prefix-cache-retention-interval
    prefix-match-unit encoder-cache-size mm-encoder-attn-backend mm-shm-cache-max-object-size-mb
    mamba-backend mamba-cache-dtype mamba-block-size gdn-prefill-backend lora-dtype
    mamba-ssu-algorithm mamba-prefill-backend mamba-cache-philox-rounds replayssm-buffer-len
    mm-encoder-attn-dtype mm-hasher-algorithm mm-processor-device mm-tensor-ipc video-pruning-rate
    kda-decode-backend kda-prefill-backend sparse-indexer-topk-backend sleep-mode-backend
    max-num-queued-reqs max-num-queued-tokens tool-parser-plugin reasoning-parser-plugin
"""
IGNORED_LISTS = """
    cudagraph-capture-sizes cuda-graph-sizes ignore-patterns numa-bind-nodes numa-bind-cpus
    cpu-offload-params offload-params collect-detailed-traces allowed-media-domains
"""
# The server has these. `LLM` ignores them as keywords.
SERVER_ONLY = """
    disable-log-stats enable-log-requests enable-log-outputs disable-fastapi-docs
    disable-log-requests enable-log-deltas max-log-len disable-access-log-for-endpoints
    otlp-traces-endpoint log-level sse-keep-alive-interval api-server-count
"""
_IGNORED = f"{IGNORED_SWITCHES} {IGNORED_VALUES} {IGNORED_LISTS} {SERVER_ONLY}".split()
PARSER_PLUGINS = ("tool-parser-plugin", "reasoning-parser-plugin")
_WHY_IGNORED = dict.fromkeys(
    PARSER_PLUGINS, "the file is not run, and Nibble uses its built-in parser."
) | {
    "kv-offloading-backend": "Nibble offloads to the host's memory by itself.",
    "swap-space": "to keep preempted sequences in the host's memory, use --kv-offloading-size.",
}

_ONE_PORT = (
    "Nibble balances the load itself, behind the first host's port. Give each further host "
    "--headless, --data-parallel-size-local and --data-parallel-start-rank."
)
_NO_LORA = "Nibble has no LoRA adapters. Merge the adapter into the model."
_GENERATES = "Nibble only generates text."
# For each flag, the values that ask for what Nibble does, and why any other is refused.
REFUSED: dict[str, tuple[tuple[str, ...], str]] = {
    "kv-cache-dtype-skip-layers": ((), "Nibble gives all layers' caches the same type."),
    "quantization-param-path": ((), "Nibble reads the cache's scales from the checkpoint only."),
    "enable-lora": ((), _NO_LORA),
    "lora-modules": ((), _NO_LORA),
    "task": (("auto", "generate"), _GENERATES),
    "runner": (("auto", "generate"), _GENERATES),
    "convert": (("auto", "none"), _GENERATES),
    "tokenizer-mode": (
        ("auto", "hf", "slow", "deepseek_v32", "deepseek_v4"),
        "Nibble reads Hugging Face tokenizers only.",
    ),
    "config-format": (("auto", "hf"), "Nibble reads config.json only."),
    "model-impl": (("auto", "vllm", "sglang"), "Nibble runs its own model code only."),
    "logprobs-mode": (("raw_logprobs",), "Nibble reports the model's own logprobs only."),
    "response-role": (("assistant",), "Responses always have the role assistant."),
    "disable-sliding-window": ((), "Nibble follows the window in config.json."),
    "logits-processors": ((), "Nibble runs no plug-ins."),
    "middleware": ((), "Nibble runs no plug-ins. Put a proxy in front of it."),
    "tool-server": ((), "Nibble does not run tools; the client does."),
    "trust-request-chat-template": ((), "Give the template with --chat-template."),
    "enable-prompt-embeds": ((), "Prompts are text or token ids."),
    "device-ids": ((), "Choose the GPUs with CUDA_VISIBLE_DEVICES."),
    **{
        f"data-parallel-{name}": ((), _ONE_PORT)
        for name in ("rank", "hybrid-lb", "external-lb", "multi-port-external-lb")
    },
    "uds": ((), "Nibble listens on TCP only. Use --host and --port."),
}

_ROPE = ("rope_scaling", "rope_theta")
_ENGINE_FIELDS = [field.name for field in dataclasses.fields(EngineConfig)]
# All the arguments that `build_engine_config` applies.
ENGINE_ARGS = (*_ENGINE_FIELDS, *_ROPE, *SHORTHANDS, *HOST_ARGS, "hf_token", "kv_transfer_config")

_SAFETENSORS_LOADERS = ("runai_streamer", "fastsafetensors", "instanttensor", "hf")
_MOE_BACKENDS = ("auto", "aiter", "native", "fp8", "dequant", "reference")
# The name of each of vLLM's MoE backends holds one of these words. Any other name is refused.
_VLLM_MOE_WORDS = ("triton", "gemm", "cutlass", "flashinfer", "marlin", "humming", "flydsl", "hpc")


def is_vllm_only(name: str) -> bool:
    """Tell whether the tables list a flag, whose `name` lacks the two leading dashes."""
    entries = [*ALWAYS_ON.split(), *_IGNORED, *REFUSED]
    return any(name == entry.partition("/")[0] for entry in entries)


def build_engine_config(given: dict[str, Any]) -> EngineConfig:
    """Build the config from arguments that have passed `check_vllm_args`.

    A Hugging Face token goes into the environment, where the ranks find it when they download.
    """
    config = EngineConfig(**{name: given[name] for name in _ENGINE_FIELDS if name in given})
    if isinstance(token := given.get("hf_token"), str) and token:
        os.environ["HF_TOKEN"] = token
    rope = {name: given[name] for name in _ROPE if name in given}
    return dataclasses.replace(config, hf_overrides=rope | config.hf_overrides)


def check_vllm_args(given: dict[str, Any]) -> list[str]:
    """Raise for what cannot be honoured, and return a warning for each argument that is ignored.

    Values that only vLLM knows are removed from `given`, or replaced with Nibble's equivalent.
    """
    for name, (allowed, reason) in REFUSED.items():
        if name in given and given[name] not in allowed:
            value = f" {given[name]}" if allowed else ""
            raise ConfigError(f"--{name}{value} is not supported. {reason}")
    resolve_parallel_args(given)
    if given.get("kv-offloading-backend") == "native":
        del given["kv-offloading-backend"]

    ignored = [name for entry in _IGNORED if (name := entry.partition("/")[0]) in given]
    warnings = [
        f"--{'no-' * (given[name] is False)}{name} is ignored: "
        + _WHY_IGNORED.get(name, "Nibble has no such setting.")
        for name in ignored
    ]
    if given.get("load_format") in _SAFETENSORS_LOADERS:
        warnings.append(
            f"--load-format {given.pop('load_format')} is ignored: it is vLLM's loader."
        )
    if given.get("moe_backend") == "emulation":
        given["moe_backend"] = "reference"
    if (kernel := given.get("moe_backend", "auto")) not in _MOE_BACKENDS:
        if not any(word in str(kernel) for word in _VLLM_MOE_WORDS):
            raise ConfigError(f"--moe-backend {kernel} is not one of {', '.join(_MOE_BACKENDS)}.")
        warnings.append(
            f"--moe-backend {given.pop('moe_backend')} is ignored: "
            f"Nibble's are {', '.join(_MOE_BACKENDS)}."
        )
    return warnings + resolve_speculative_args(given) + resolve_offload_args(given)
