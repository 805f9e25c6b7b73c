"""Translates or ignores SGLang's flags. Its commonest ones are aliases in flags.py instead."""

import argparse
import re
from typing import Any

from nibble.engine.errors import ConfigError
from nibble.engine.frontend import offload_args
from nibble.server.cli.flag_table import FlagTable
from nibble.server.cli.flag_values import between, json_object, size

ALWAYS_ON = "enable-cache-report enable-trace"
IGNORED_SWITCHES = """
    enable-symm-mem enable-torch-symm-mem enable-nccl-nvls enable-mscclpp enable-p2p-check
    enable-flashinfer-allreduce-fusion enable-aiter-allreduce-fusion disable-flashinfer-autotune
    disable-shared-experts-fusion disable-overlap-schedule enable-mixed-chunk enable-dp-lm-head
    enable-two-batch-overlap enable-single-batch-overlap disable-cuda-graph-padding
    disable-piecewise-cuda-graph enable-piecewise-cuda-graph disable-prefill-cuda-graph
    disable-chunked-prefix-cache disable-hybrid-swa-memory
    skip-server-warmup sleep-on-idle weight-loader-disable-mmap enable-multimodal
    enable-multi-layer-eagle speculative-adaptive speculative-use-rejection-sampling
"""
IGNORED_VALUES = """
    prefill-attention-backend decode-attention-backend mm-attention-backend sampling-backend
    grammar-backend moe-runner-backend moe-a2a-backend deepep-mode moe-dense-tp-size
    ep-num-redundant-experts ep-dispatch-algorithm fp4-gemm-backend fp8-gemm-backend
    flashinfer-allreduce-fusion-backend triton-attention-num-kv-splits linear-attn-backend
    linear-attn-decode-backend linear-attn-prefill-backend mamba-ssm-dtype mamba-scheduler-strategy
    mamba-radix-cache-strategy mamba-full-memory-ratio mamba-track-interval max-mamba-cache-size
    cuda-graph-max-bs-decode cuda-graph-max-bs-prefill torch-compile-max-bs max-prefill-tokens
    max-total-tokens max-queued-requests schedule-policy schedule-conservativeness
    num-continuous-decode-steps scheduler-recv-interval swa-full-tokens-ratio radix-eviction-policy
    hicache-write-policy hicache-io-backend hicache-mem-layout hicache-storage-backend
    hicache-storage-prefetch-policy hicache-storage-backend-extra-config
    tokenizer-worker-num watchdog-timeout nccl-port decode-log-interval log-level-http
    log-requests-level speculative-attention-mode speculative-draft-attention-backend
    speculative-moe-runner-backend speculative-moe-a2a-backend speculative-draft-load-format
    speculative-draft-window-size speculative-token-map speculative-adaptive-config
    speculative-accept-threshold-single speculative-accept-threshold-acc
    speculative-ngram-min-bfs-breadth speculative-ngram-max-bfs-breadth speculative-ngram-match-type
    speculative-ngram-max-trie-depth speculative-ngram-capacity speculative-ngram-branch-length
    speculative-ngram-min-match-window-size speculative-ngram-max-match-window-size
    load-balance-method
"""
IGNORED_LISTS = "cuda-graph-bs cuda-graph-bs-decode cuda-graph-bs-prefill numa-node"
_HICACHE_SIZES = ("hicache-size", "hicache-ratio")
_DEFAULT_HICACHE_RATIO = 2.0
# These follow `--speculative-`. Each sets a key of --speculative-config, but for the last three.
_SPECULATIVE_KEYS = {
    "algorithm": "method",
    "draft-model-path": "model",
    "draft-model-revision": "revision",
    "draft-model-quantization": "quantization",
    "num-steps": "num_speculative_tokens",
    "dspark-block-size": "num_speculative_tokens",
    "dflash-block-size": "num_draft_tokens",
    "num-draft-tokens": "num_draft_tokens",
    "eagle-topk": "eagle_topk",
}


def add_arguments(table: FlagTable) -> None:
    add_argument = table.group("SGLang", last_choice=True)

    def add(name: str, *aliases: str, **how: Any) -> None:
        add_argument(f"--{name}", *aliases, help=argparse.SUPPRESS, **{"dest": name} | how)

    for name in f"{ALWAYS_ON} {IGNORED_SWITCHES} enable-dp-attention".split():
        add(name, action="store_true")
    add("enable-hierarchical-cache", action="store_true")
    lmcache = {"kv_connector": "LMCacheConnectorV1"}
    add("enable-lmcache", dest="kv_transfer_config", action="store_const", const=lmcache)
    for name in [*IGNORED_VALUES.split(), *_HICACHE_SIZES]:
        add(name)
    for name in IGNORED_LISTS.split():
        add(name, nargs="+")
    add("speculative-draft-model", dest="speculative-draft-model-path")
    for name in _SPECULATIVE_KEYS:
        add(f"speculative-{name}")
    add("ep-size", "--ep", "--expert-parallel-size", type=size)
    add("attn-dp-size", "--attention-data-parallel-size", type=size)
    add("dist-init-addr", "--nccl-init-addr", type=_host_and_port)
    add("json-model-override-args", dest="hf_overrides", type=json_object)
    add("dist-timeout", dest="distributed_timeout_seconds", type=between(1, kind=float))
    add("fastapi-root-path", dest="root_path")
    add("log-requests", dest="enable_log_requests", action="store_true")
    usage = "stream-response-default-include-usage"
    add(usage, dest="enable_force_include_usage", action="store_true")
    add("tool-call-parser-plugin", dest="tool-parser-plugin")  # as vLLM's recipes misspell it
    add("sampling-defaults", choices=["model", "openai"])


def check_sglang_args(given: dict[str, Any]) -> list[str]:
    """Add Nibble's equivalents to `given`, and return a warning for each flag that is ignored."""
    tp_size = given.get("tensor_parallel_size", 1)
    _translate_dp_attention(given)
    names = f"{IGNORED_SWITCHES} {IGNORED_VALUES} {IGNORED_LISTS}".split()
    ignored = [name for name in names if name in given]
    warnings = [f"--{name} is ignored: Nibble has no such setting." for name in ignored]
    if (ep_size := given.get("ep-size", 1)) == tp_size > 1:
        given.setdefault("enable_expert_parallel", True)
    elif ep_size > 1:
        warnings.append(f"--ep-size {ep_size} is ignored: it can only be 1 or the value of --tp.")
    if "dist-init-addr" in given:
        given["master_addr"], given["master_port"] = given["dist-init-addr"]
    for name in ("tool_call_parser", "reasoning_parser"):
        if given.get(name) == "auto":
            del given[name]
    if given.get("sampling-defaults") == "openai":
        given.setdefault("generation_config", "vllm")
    return warnings + _translate_speculation(given) + _translate_hicache(given)


def _translate_hicache(given: dict[str, Any]) -> list[str]:
    """Turn the flags of the hierarchical cache into --kv-offloading-size or its ratio."""
    names = [name for name in _HICACHE_SIZES if name in given]
    if "enable-hierarchical-cache" not in given:
        return [f"--{name} is ignored: it needs --enable-hierarchical-cache." for name in names]
    sizes, warnings = {}, []
    for name in names:
        try:
            sizes[name] = offload_args.amount(given[name])
        except ConfigError as error:
            warnings.append(f"--{name} is ignored: {error}.")
    if gigabytes := sizes.get("hicache-size"):  # for each rank
        ranks = offload_args.ranks_per_replica(given)
        given.setdefault("kv_offloading_size", ranks * gigabytes * 1e9 / offload_args.GIB)
    elif "kv_offloading_size" not in given:
        given.setdefault("kv_offloading_ratio", sizes.get("hicache-ratio", _DEFAULT_HICACHE_RATIO))
    return warnings


def _translate_dp_attention(given: dict[str, Any]) -> None:
    """SGLang's sizes cover all replicas of attention together, and vLLM's each of them."""
    if "enable-dp-attention" in given:
        given.setdefault("attn-dp-size", given.pop("data_parallel_size", 1))
    if (replicas := given.get("attn-dp-size", 1)) == 1:
        return
    if (tp_size := given.get("tensor_parallel_size", 1)) % replicas:
        raise ConfigError(
            f"SGLang's data-parallel attention divides the GPUs of --tp {tp_size} among {replicas} "
            "replicas, so --tp must be a multiple of that."
        )
    given["data_parallel_size"] = given.get("data_parallel_size", 1) * replicas
    for name in ("tensor_parallel_size", "max_num_seqs", "max_num_batched_tokens"):
        if given.get(name):
            given[name] = max(1, given[name] // replicas)


def _translate_speculation(given: dict[str, Any]) -> list[str]:
    """Turn the flags of speculative decoding into vLLM's `speculative_config`."""
    flags = {f"speculative-{name}": key for name, key in _SPECULATIVE_KEYS.items()}
    if given.get("speculative-algorithm", "").upper() in ("DFLASH", "DSPARK"):
        del flags["speculative-num-steps"]  # It is always 1, since a block takes one pass.
    options = {key: given[flag] for flag, key in flags.items() if flag in given}
    if "method" not in options or "speculative_config" in given:
        why = "--speculative-config is given" if "method" in options else "no algorithm is named"
        return [f"--{flag} is ignored: {why}." for flag in flags if flag in given]
    if options.get("model") == given["model"]:
        del options["model"]
    # SGLang runs MTP layers as EAGLE. With another draft, its config.json says what it is.
    if options["method"].upper() in ("EAGLE", "NEXTN"):
        options["method"] = None if "model" in options else "mtp"
    if options.get("quantization") == "unquant":
        del options["quantization"]
    verified = options.pop("num_draft_tokens", "")  # the drafts, and the token before them
    if re.fullmatch(r"[0-9]{1,9}", verified):
        options.setdefault("num_speculative_tokens", int(verified) - 1)
    given["speculative_config"] = options
    if (width := options.pop("eagle_topk", "1")) != "1":
        return [f"--speculative-eagle-topk {width} is ignored: Nibble drafts a chain, not a tree."]
    return []


def _host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.removeprefix("tcp://").rpartition(":")
    if not host:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return host.strip("[]"), between(1, 65535)(port)
