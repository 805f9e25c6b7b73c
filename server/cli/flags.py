"""The flags of `nibble serve`, under vLLM's and SGLang's names.

The defaults are those of EngineConfig and ServerConfig.
"""

import argparse
import dataclasses
import os
from argparse import BooleanOptionalAction
from collections.abc import Sequence
from typing import Any

from nibble.engine.config import EngineConfig, flag
from nibble.engine.errors import ConfigError
from nibble.engine.frontend import vllm_compat
from nibble.engine.frontend.speculative_args import SHORTHANDS
from nibble.server.cli import sglang_compat
from nibble.server.cli.api_keys import resolve_api_keys
from nibble.server.cli.flag_table import FlagTable
from nibble.server.cli.flag_values import (
    between,
    comma_separated,
    json_object,
    json_or_text,
    log_level,
    read_config_file,
    size,
    size_or_auto,
    strings,
)
from nibble.server.config import ServerConfig

# These would take away abbreviations that an earlier release accepted, such as --no-trust.
_NEWER_FLAGS = """
    --trust-control-tokens --max-buffered-bytes --max-stored-response-bytes --fully-sharded-loras
    --mm-encoder-attn-dtype --data-parallel-size-local --data-parallel-start-rank
"""


@dataclasses.dataclass(frozen=True)
class ServeArgs:
    """A parsed command line, with the warnings about it that the command should log."""

    engine: EngineConfig
    server: ServerConfig
    warnings: list[str]


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> ServeArgs:
    """Read the command line, its --config file and the environment, in that order of priority."""
    parser.argument_default = argparse.SUPPRESS
    parser.usage = "%(prog)s MODEL [options]"
    parser.epilog = "vLLM's and SGLang's tuning flags are accepted too, and ignored with a warning."
    table = FlagTable(parser, _NEWER_FLAGS.split())
    engine = _model, _capacity, _offloading, _speculation, _parallel
    for add_arguments in (*engine, _chat, _http, _logging, _vllm_only):
        add_arguments(table)
    sglang_compat.add_arguments(table)

    given = table.read(arguments, {})
    flag_keys, file_keys = given.get("api_key"), None
    if "config" in given:
        options = read_config_file(given["config"])
        from_file = table.read(table.as_arguments(options), {})
        file_keys = from_file.get("api_key", [] if "--api-key" in options else None)
        given = table.read(arguments, from_file)
    if not given.get("model"):
        parser.error(f"name a model: {parser.prog} MODEL")

    warnings = sglang_compat.check_sglang_args(given) + vllm_compat.check_vllm_args(given)
    given.setdefault("served_model_name", [given["model"]])
    if "host" not in given and os.environ.get("NIBBLE_HOST"):  # The images set it.
        given["host"] = os.environ["NIBBLE_HOST"]
    given["api_key"], key_warnings = resolve_api_keys(flag_keys, file_keys, given.get("config"))
    warnings += key_warnings + _resolve_logging(given)
    if given.get("ssl_keyfile") and not given.get("ssl_certfile"):
        raise ConfigError("--ssl-keyfile needs --ssl-certfile.")
    if "tool_call_parser" in given or "reasoning_parser" in given:
        _check_parser_names(given)
    names = [field.name for field in dataclasses.fields(ServerConfig)]
    server = ServerConfig(**{name: given[name] for name in names if name in given})
    return ServeArgs(vllm_compat.build_engine_config(given), server, warnings)


def _resolve_logging(given: dict[str, Any]) -> list[str]:
    """Convert the options that only log or tune. A bad value costs a warning, not the launch."""
    warnings = []
    if "disable_log_requests" in given:  # vLLM's former flag
        given.setdefault("enable_log_requests", not given["disable_log_requests"])
    if given.get("enable_log_outputs") and not given.get("enable_log_requests"):
        warnings.append("--enable-log-outputs is ignored: it needs --enable-log-requests.")
    if interval := os.environ.get("VLLM_LOG_STATS_INTERVAL"):
        given.setdefault("log_stats_interval", interval)
    for name, convert in [
        ("log_level", log_level),
        ("max_log_len", between(0)),
        ("api_server_count", between(0, 64)),
        ("log_stats_interval", between(0.01, 1e6, float)),
        ("sse_keep_alive_interval", between(0, 1e6, float)),
    ]:
        try:
            if name in given:
                given[name] = convert(given[name])
        except (argparse.ArgumentTypeError, ValueError) as error:
            warnings.append(f"{flag(name)} {given.pop(name)} is ignored: {error}.")
    return warnings


def _check_parser_names(given: dict[str, Any]) -> None:
    """Refuse an unknown parser now, and not after the minutes that a model takes to load."""
    from nibble.server.parsers import ChatFormat

    names = given.get("tool_call_parser"), given.get("reasoning_parser")
    try:
        ChatFormat.detect(None, None, "", *names)
    except ConfigError as error:
        if any(given.get(plugin) for plugin in vllm_compat.PARSER_PLUGINS):
            raise ConfigError(f"Nibble runs no parser plug-ins, so {error}") from None
        raise


def _model(table: FlagTable) -> None:
    add = table.group("model")
    add("model_tag", nargs="?", default=None, metavar="MODEL", help="a hub name or a folder")
    add("--model", "--model-path", help="the same, as a flag")
    add("--config", metavar="FILE", help="a YAML file of these options, or a preset's name")
    add("--revision", help="a branch, tag or commit of the model")
    add("--download-dir", metavar="DIR", help="where downloads are kept")
    add("--hf-token", nargs="?", metavar="TOKEN", help="for gated models; HF_TOKEN works too")
    add("--trust-remote-code", action=BooleanOptionalAction, help="run the model's tokenizer code")
    add("--load-format", metavar="FORMAT", help="auto, safetensors, or dummy for random weights")
    add("--hf-overrides", type=json_object, metavar="JSON", help="overrides config.json")
    add("--rope-scaling", type=json_object, help=argparse.SUPPRESS)
    add("--rope-theta", type=float, help=argparse.SUPPRESS)
    add("--tokenizer", "--tokenizer-path", metavar="NAME", help="another model's tokenizer")
    add("--tokenizer-revision", metavar="REVISION")
    add("--skip-tokenizer-init", action=BooleanOptionalAction, help="token ids in and out")
    add("--generation-config", metavar="SOURCE", help="sampling defaults: auto, vllm or a folder")
    add("--override-generation-config", type=json_object, metavar="JSON")
    add("--quantization", "-q", metavar="FORMAT", help="nvfp4, mxfp4, int4 or int8, on load")
    add("--moe-backend", metavar="KERNEL", help="auto, aiter, native, fp8, dequant or reference")
    add("--disable-kernels", metavar="NAMES", help="kernels not to use, separated by commas")
    add("--kernel-target", metavar="CARD", help="run that card's kernels on a Hopper GPU")
    add("--autotune", action=BooleanOptionalAction, help="time kernels at a card's first start")
    add("--emulate-activations", action=BooleanOptionalAction, help="round as W4A4 cards do; slow")
    add("--dtype", help="auto, bfloat16, float16 or float32")
    add("--kv-cache-dtype", metavar="DTYPE", help="auto (the model's), or fp8 for half the size")
    add("--device", choices=["auto", "cuda", "cpu"])
    add("--enforce-eager", action=BooleanOptionalAction, help="do not use CUDA graphs")
    add("--disable-cuda-graph", dest="enforce_eager", action="store_true", help=argparse.SUPPRESS)
    add("--seed", "--random-seed", type=int)


def _capacity(table: FlagTable) -> None:
    add = table.group("capacity")
    add("--max-model-len", "--context-length", type=size_or_auto, metavar="N", help="in tokens")
    add("--max-num-seqs", "--max-running-requests", type=size, metavar="N", help="in a batch")
    add(
        "--max-num-batched-tokens",
        "--chunked-prefill-size",
        type=size_or_auto,
        metavar="N",
        help="tokens in one step",
    )
    add(
        "--gpu-memory-utilization",
        "--device-memory-utilization",
        "--mem-fraction-static",
        type=between(0.0, 1.0, float),
        metavar="FRACTION",
        help=f"of each GPU's memory (default {EngineConfig.gpu_memory_utilization})",
    )
    add("--kv-cache-memory-bytes", type=size, metavar="N", help="the KV cache on each GPU")
    add("--num-gpu-blocks-override", type=size, metavar="N", help="the KV cache in pages")
    add("--block-size", "--page-size", type=size, metavar="N", help="tokens in a page")
    add("--enable-prefix-caching", action=BooleanOptionalAction, help="on by default")
    add(
        "--disable-radix-cache",
        dest="enable_prefix_caching",
        action="store_false",
        help=argparse.SUPPRESS,
    )
    add("--max-logprobs", type=between(-1), metavar="N", help="top logprobs a request may ask for")


def _offloading(table: FlagTable) -> None:
    add = table.group("the host's memory")
    add("--cpu-offload-gb", metavar="GIB", help="to free on each GPU, by offloading experts")
    add("--kv-offloading-size", metavar="GIB", help="a second tier of each replica's cache")
    add("--kv-offloading-ratio", metavar="RATIO", help="or as a multiple of the GPUs' cache")
    add("--kv-transfer-config", type=json_or_text, metavar="JSON", help="an offloading connector")
    add("--kv-events-config", type=json_or_text, metavar="JSON", help="publish KV events by ZeroMQ")


def _speculation(table: FlagTable) -> None:
    add = table.group("speculative decoding")
    add("--speculative-config", "-sc", type=json_or_text, metavar="JSON", help="vLLM's keys")
    for name, key in SHORTHANDS.items():
        add(flag(name), metavar=key.upper(), help=f"sets its {key}")


def _parallel(table: FlagTable) -> None:
    add = table.group("several GPUs")
    add("--tensor-parallel-size", "-tp", "--tp", "--tp-size", type=size, metavar="N")
    add("--data-parallel-size", "-dp", "--dp", "--dp-size", type=size, metavar="N", help="replicas")
    add("--pipeline-parallel-size", "-pp", "--pp-size", type=size, metavar="N")
    add("--enable-expert-parallel", "-ep", action=BooleanOptionalAction, help="split by expert")
    add("--disable-custom-all-reduce", action=BooleanOptionalAction, help="use only NCCL's")
    add("--nnodes", "-n", type=size, metavar="N", help="the number of hosts")
    add("--node-rank", "-r", type=between(0), metavar="N", help="only host 0 serves HTTP")
    add("--master-addr", metavar="HOST", help="host 0")
    add("--master-port", type=between(1, 65535), metavar="PORT")
    add("--data-parallel-size-local", "-dpl", type=between(0), metavar="N", help="on this host")
    add("--data-parallel-start-rank", "-dpr", type=between(0), metavar="N", help="its first one")
    add("--headless", action=BooleanOptionalAction, help="on every host but the first")
    add("--data-parallel-address", "-dpa", metavar="HOST", help="the same as --master-addr")
    add("--data-parallel-rpc-port", "-dpp", type=between(1, 65535), metavar="PORT")
    add("--distributed-backend", choices=["auto", "nccl", "gloo"], help="gloo can share a GPU")
    add("--distributed-timeout-seconds", type=between(1, kind=float), metavar="SECONDS")


def _chat(table: FlagTable) -> None:
    add = table.group("chat")
    add("--chat-template", metavar="TEMPLATE", help="a template, or the path of one")
    add(
        "--trust-control-tokens",
        action=BooleanOptionalAction,
        help="encode `<|im_end|>` and the like in users' and tools' text as tokens, not as text",
    )
    add("--default-chat-template-kwargs", type=json_object, metavar="JSON")
    add("--tool-call-parser", metavar="NAME", help="by default it is picked from the model")
    add("--reasoning-parser", metavar="NAME", help="by default it is picked from the model")
    add("--exclude-tools-when-tool-choice-none", action=BooleanOptionalAction)


def _http(table: FlagTable) -> None:
    add = table.group("HTTP")
    seconds = between(0, kind=float)
    add("--host", help=f"default $NIBBLE_HOST or {ServerConfig.host}; 0.0.0.0 serves other hosts")
    add("--port", type=between(0, 65535), help=f"default {ServerConfig.port}; 0 picks a free one")
    add("--api-server-count", "-asc", metavar="N", help="processes that serve HTTP on that port")
    add("--served-model-name", nargs="+", metavar="NAME", help="default MODEL")
    add("--api-key", nargs="+", metavar="KEY", help="default $VLLM_API_KEY")
    add("--max-body-bytes", type=size, metavar="N", help="larger requests get 413")
    add("--max-buffered-bytes", type=size, metavar="N", help="for prompts and unsent output")
    add("--max-stored-response-bytes", type=size, metavar="N", help="for previous_response_id")
    add("--max-queued-sequences", type=between(0), metavar="N", help="more get 429")
    add(
        "--stall-timeout",
        type=between(0.1, 1e6, float),
        metavar="SECONDS",
        help="drop a client that stalls",
    )
    add("--shutdown-timeout", type=seconds, metavar="SECONDS", help="for open requests to finish")
    add("--return-tokens-as-token-ids", action=BooleanOptionalAction, help="in logprobs")
    add("--enable-force-include-usage", action=BooleanOptionalAction, help="in every stream")
    add("--enable-tokenizer-info-endpoint", action=BooleanOptionalAction, help="/tokenizer_info")
    add("--root-path", metavar="PATH", help="the prefix that a proxy strips")
    for name in ("--allowed-origins", "--allowed-methods", "--allowed-headers"):
        add(name, type=strings, metavar="JSON", help='CORS; default ["*"]')
    add("--allow-credentials", action=BooleanOptionalAction)
    for name in ("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs"):
        add(name, metavar="FILE")
    add("--ssl-cert-reqs", type=int, choices=[0, 1, 2])
    add("--disable-fastapi-docs", action=BooleanOptionalAction, help="/docs and /openapi.json")
    add("--sse-keep-alive-interval", metavar="SECONDS", help="send comments on an idle stream")


def _logging(table: FlagTable) -> None:
    add = table.group("logs and traces")
    add("--log-level", metavar="LEVEL", help="DEBUG, INFO (the default), WARNING or ERROR")
    add("--uvicorn-log-level", choices=["critical", "error", "warning", "info", "debug", "trace"])
    add("--disable-uvicorn-access-log", action=BooleanOptionalAction, help="no line per request")
    add(
        "--disable-access-log-for-endpoints",
        type=comma_separated,
        metavar="PATHS",
        help="such as /health,/metrics",
    )
    add("--enable-log-requests", action=BooleanOptionalAction, help="parameters; prompts at DEBUG")
    add("--disable-log-requests", action=BooleanOptionalAction, help=argparse.SUPPRESS)
    add("--enable-log-outputs", action=BooleanOptionalAction, help="log the generated text too")
    add("--enable-log-deltas", action=BooleanOptionalAction, help="and each piece of a stream")
    add("--max-log-len", metavar="N", help="characters of a prompt or an output to log")
    add("--disable-log-stats", action=BooleanOptionalAction, help="no periodic line")
    add("--log-stats-interval", metavar="SECONDS", help="default $VLLM_LOG_STATS_INTERVAL or 10")
    add("--otlp-traces-endpoint", metavar="URL", help="send OpenTelemetry spans there")


def _vllm_only(table: FlagTable) -> None:
    add_argument = table.group("ignored or refused")  # The help omits a section with no entries.

    def add(entry: str, **how: Any) -> None:
        name, *others = entry.split("/")
        add_argument(f"--{name}", *others, dest=name, help=argparse.SUPPRESS, **how)

    for entry in vllm_compat.ALWAYS_ON.split():
        add(entry, action="store_true")
    for entry in vllm_compat.IGNORED_SWITCHES.split():
        add(entry, action=BooleanOptionalAction)
    for entry in vllm_compat.IGNORED_VALUES.split():
        add(entry)
    for entry in vllm_compat.IGNORED_LISTS.split():
        add(entry, nargs="+")
    for entry, (allowed, _) in vllm_compat.REFUSED.items():
        add(entry, **({} if allowed else {"nargs": "*"}))
