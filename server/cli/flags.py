"""The flags of `nibble serve`, under vLLM's names and SGLang's. Defaults are in the two configs."""

import argparse
import dataclasses
import difflib
import os
from argparse import BooleanOptionalAction
from collections.abc import Sequence
from typing import Any

from nibble.engine.config import EngineConfig
from nibble.engine.errors import ConfigError
from nibble.engine.frontend import vllm_compat
from nibble.server.cli.flag_values import (
    as_arguments,
    between,
    json_object,
    read_options,
    respell,
    size,
    size_or_auto,
    strings,
)
from nibble.server.config import ServerConfig


@dataclasses.dataclass(frozen=True)
class Launch:
    engine: EngineConfig
    server: ServerConfig
    warnings: list[str]
    hf_token: str | None = dataclasses.field(default=None, repr=False)


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> Launch:
    parser.argument_default = argparse.SUPPRESS
    parser.usage = "%(prog)s MODEL [options]"
    parser.epilog = "vLLM's tuning flags are accepted too, and ignored with a warning."
    for add_arguments in (_model, _capacity, _ranks, _chat, _http, _foreign):
        add_arguments(parser)

    given = _read(parser, respell(arguments))
    if "config" in given:
        given = _read(parser, as_arguments(parser, read_options(given["config"]))) | given
    if not given.get("model"):
        parser.error(f"name a model: {parser.prog} MODEL")

    warnings = vllm_compat.settle(given)
    _lay_over_model_config(given)
    given.setdefault("served_model_name", [given["model"]])
    if "host" not in given and os.environ.get("NIBBLE_HOST"):  # a container's default
        given["host"] = os.environ["NIBBLE_HOST"]
    if "api_key" not in given and os.environ.get("VLLM_API_KEY"):
        given["api_key"] = [os.environ["VLLM_API_KEY"]]
    if "" in given.get("api_key", ()):  # most often a variable that was never set
        raise ConfigError("--api-key is empty. Give a key, or leave the flag out.")
    if given.get("ssl_keyfile") and not given.get("ssl_certfile"):
        raise ConfigError("--ssl-keyfile needs --ssl-certfile.")
    if "tool_call_parser" in given or "reasoning_parser" in given:
        _check_parser_names(given)
    engine, server = _build(EngineConfig, given), _build(ServerConfig, given)
    return Launch(engine, server, warnings, given.get("hf_token"))


def _read(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> dict[str, Any]:
    namespace, unknown = parser.parse_known_args([_with_no(parser, one) for one in arguments])
    if unknown:
        flag = unknown[0].partition("=")[0]
        close = difflib.get_close_matches(flag, parser._option_string_actions, n=1, cutoff=0.8)
        parser.error(f"unknown argument {flag}" + (f"; did you mean {close[0]}?" if close else ""))
    given = vars(namespace)
    if model := given.pop("model_tag", None):
        given["model"] = model
    return given


def _with_no(parser: argparse.ArgumentParser, argument: str) -> str:
    """vLLM takes --disable-X for --no-enable-X, and --enable-X for --no-disable-X."""
    known = parser._option_string_actions
    for verb, opposite in (("--disable-", "--no-enable-"), ("--enable-", "--no-disable-")):
        negation = opposite + argument.removeprefix(verb)
        if argument.startswith(verb) and argument not in known and negation in known:
            return negation
    return argument


def _check_parser_names(given: dict[str, Any]) -> None:
    """Now, rather than after the minutes that a model takes to load."""
    from nibble.server.parsers import ChatFormat

    ChatFormat.detect(None, None, "", given.get("tool_call_parser"), given.get("reasoning_parser"))


def _lay_over_model_config(given: dict[str, Any]) -> None:
    rope = {key: given[key] for key in ("rope_scaling", "rope_theta") if key in given}
    given["hf_overrides"] = rope | given.get("hf_overrides", {})


def _build(config: Any, given: dict[str, Any]) -> Any:
    names = {field.name for field in dataclasses.fields(config)}
    return config(**{name: value for name, value in given.items() if name in names})


def _model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("model_tag", nargs="?", default=None, metavar="MODEL", help="a hub name or a folder")
    add("--model", "--model-path", help="the same, as a flag")
    add("--config", metavar="FILE", help="a YAML file of these options, or a preset's name")
    add("--revision", help="a branch, tag or commit of the model")
    add("--download-dir", metavar="DIR", help="where downloads are kept")
    add("--hf-token", nargs="?", metavar="TOKEN", help="for gated models; HF_TOKEN works too")
    add("--trust-remote-code", action=BooleanOptionalAction, help="run the model's tokenizer code")
    add("--load-format", metavar="FORMAT", help="auto, safetensors, or dummy for random weights")
    add("--hf-overrides", type=json_object, metavar="JSON", help="laid over config.json")
    add("--rope-scaling", type=json_object, help=argparse.SUPPRESS)
    add("--rope-theta", type=float, help=argparse.SUPPRESS)
    add("--tokenizer", "--tokenizer-path", metavar="NAME", help="another model's tokenizer")
    add("--tokenizer-revision", metavar="REVISION")
    add("--skip-tokenizer-init", action=BooleanOptionalAction, help="token ids in and out")
    add("--generation-config", metavar="SOURCE", help="sampling defaults: auto, vllm or a folder")
    add("--override-generation-config", type=json_object, metavar="JSON")
    add("--quantization", "-q", metavar="FORMAT", help="nvfp4, mxfp4, int4 or int8, on load")
    add("--moe-backend", metavar="KERNEL", help="auto, aiter, native, dequant or reference")
    add("--disable-kernels", metavar="NAMES", help="kernels not to use, separated by commas")
    add("--emulate-activations", action=BooleanOptionalAction, help="round as W4A4 cards do; slow")
    add("--dtype", help="auto, bfloat16, float16 or float32")
    add("--kv-cache-dtype", metavar="DTYPE", help="auto (the model's), or fp8 for half the size")
    add("--device", choices=["auto", "cuda", "cpu"])
    add("--enforce-eager", action=BooleanOptionalAction, help="do not use CUDA graphs")
    add("--disable-cuda-graph", dest="enforce_eager", action="store_true", help=argparse.SUPPRESS)
    add("--seed", "--random-seed", type=int)


def _capacity(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("capacity").add_argument
    add("--max-model-len", "--context-length", type=size_or_auto, metavar="N", help="the context")
    add("--max-num-seqs", "--max-running-requests", type=size, metavar="N", help="run at once")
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
        metavar="SHARE",
        help=f"of each GPU's memory (default {EngineConfig.gpu_memory_utilization})",
    )
    add("--kv-cache-memory-bytes", type=size, metavar="N", help="the cache's size on each GPU")
    add("--num-gpu-blocks-override", type=size, metavar="N", help="the cache's size in pages")
    add("--block-size", "--page-size", type=size, metavar="N", help="tokens in a page")
    add("--enable-prefix-caching", action=BooleanOptionalAction, help="on by default")
    add(
        "--disable-radix-cache",
        dest="enable_prefix_caching",
        action="store_false",
        help=argparse.SUPPRESS,
    )
    add("--max-logprobs", type=between(-1), metavar="N", help="alternatives a request may ask for")


def _ranks(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several GPUs").add_argument
    add("--tensor-parallel-size", "-tp", "--tp", "--tp-size", type=size, metavar="N")
    add("--enable-expert-parallel", "-ep", action=BooleanOptionalAction, help="split by expert")
    add("--nnodes", "-n", type=size, metavar="N", help="the number of hosts")
    add("--node-rank", "-r", type=between(0), metavar="N", help="only host 0 serves HTTP")
    add("--master-addr", metavar="HOST", help="host 0")
    add("--master-port", type=between(1, 65535), metavar="PORT")
    add("--distributed-backend", choices=["auto", "nccl", "gloo"], help="gloo can share a GPU")
    add("--distributed-timeout-seconds", type=between(1, kind=float), metavar="SECONDS")


def _chat(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat").add_argument
    add("--chat-template", metavar="TEMPLATE", help="a template, or the path of one")
    add("--default-chat-template-kwargs", type=json_object, metavar="JSON")
    add("--tool-call-parser", metavar="NAME", help="by default it is picked from the model")
    add("--reasoning-parser", metavar="NAME", help="by default it is picked from the model")
    add("--exclude-tools-when-tool-choice-none", action=BooleanOptionalAction)


def _http(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("HTTP").add_argument
    seconds = between(0, kind=float)
    add("--host", help=f"default $NIBBLE_HOST or {ServerConfig.host}; 0.0.0.0 serves other hosts")
    add("--port", type=between(0, 65535), help=f"default {ServerConfig.port}; 0 picks a free one")
    add("--served-model-name", nargs="+", metavar="NAME", help="default MODEL")
    add("--api-key", nargs="+", metavar="KEY", help="default $VLLM_API_KEY")
    add("--max-body-bytes", type=size, metavar="N", help="larger requests get 413")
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
    for flag in ("--allowed-origins", "--allowed-methods", "--allowed-headers"):
        add(flag, type=strings, metavar="JSON", help='CORS; default ["*"]')
    add("--allow-credentials", action=BooleanOptionalAction)
    for flag in ("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs"):
        add(flag, metavar="FILE")
    add("--ssl-cert-reqs", type=int, choices=[0, 1, 2])
    add("--uvicorn-log-level", choices=["critical", "error", "warning", "info", "debug", "trace"])
    add("--disable-uvicorn-access-log", action=BooleanOptionalAction)


def _foreign(parser: argparse.ArgumentParser) -> None:
    def add(entry: str, **how: Any) -> None:
        name, *others = entry.split("/")
        parser.add_argument(f"--{name}", *others, dest=name, help=argparse.SUPPRESS, **how)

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
    for entry in vllm_compat.PARALLEL:
        add(entry, type=int)
