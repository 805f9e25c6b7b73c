import argparse
import dataclasses
import os
import re
import shlex
import subprocess
import sys

import pytest

from nibble.configs.presets import presets
from nibble.engine.config import EngineConfig
from nibble.engine.errors import ConfigError
from nibble.engine.frontend import vllm_compat
from nibble.server.cli import flags, sglang_compat
from nibble.server.cli.main import main
from nibble.server.config import ServerConfig
from tests.support import ROOT

OPEN = "The server accepts requests without a key."


def parse(line):
    return flags.parse(argparse.ArgumentParser(), shlex.split(line))


@pytest.fixture(autouse=True)
def no_defaults_from_outside(monkeypatch):
    monkeypatch.delenv("NIBBLE_HOST", raising=False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.delenv("VLLM_LOG_STATS_INTERVAL", raising=False)


def test_a_model_alone_gets_the_defaults_and_loopback():
    args = parse("org/model")
    assert args.engine == EngineConfig("org/model")
    assert args.server == ServerConfig("127.0.0.1", 8000, ["org/model"])
    assert args.warnings == []


def test_every_option_of_the_engine_and_the_server_has_a_flag():
    parser = argparse.ArgumentParser()
    flags.parse(parser, ["m"])
    options = [*dataclasses.fields(EngineConfig), *dataclasses.fields(ServerConfig)]
    text = parser.format_help()
    assert [o.name for o in options if f"--{o.name.replace('_', '-')}" not in text] == []


@pytest.mark.parametrize(
    ("line", "options"),
    [
        (
            "--model m -tp 2 --max_model_len=32K",
            {"tensor_parallel_size": 2, "max_model_len": 32768},
        ),
        ("m --tensor-parallel 4 --max-model-len -1", {"tensor_parallel_size": 4}),
        ("--trust-remote-code m --dtype half", {"trust_remote_code": True, "dtype": "float16"}),
        (
            "m --moe dequant --kv-cache-memory=1k",
            {"moe_backend": "dequant", "kv_cache_memory_bytes": 1000},
        ),
        (
            "m --tp 2 --ep 2 --enable-cache-report",
            {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        ),
        ("m --ep 1 --dist-init-addr [::1]:5000", {"master_addr": "::1", "master_port": 5000}),
        ("m --tool-call-parser auto --reasoning-parser auto", {}),
        ("m --tool-call-parser minimax-m2 --reasoning-parser minimax-m2", {}),
        ("m --sampling-defaults openai", {"generation_config": "vllm"}),
        ("""m --json-model-override-args '{"a": 1}'""", {"hf_overrides": {"a": 1}}),
        ("m --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --disable-prefix-caching --disable-lora", {"enable_prefix_caching": False}),
        ("m --device-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("m --kv-cache-memory-bytes 1.5G", {"kv_cache_memory_bytes": 3 * 2**29}),
        ("m --kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        ("m --kv-cache-dtype bf16", {"kv_cache_dtype": "bfloat16"}),
        ("m --kv-cache-dtype auto --data-parallel-size 1 -pp 1 --enable-auto-tool-choice", {}),
        (
            "m --hf-overrides.a.b=1 --hf_overrides.c_d x",
            {"hf_overrides": {"a": {"b": 1}, "c_d": "x"}},
        ),
        (
            "m -q modelopt_fp4 --moe-backend dequant",
            {"quantization": "modelopt_fp4", "moe_backend": "dequant"},
        ),
        (
            "--model-path m --tp 2 --context-length 8k --mem-fraction-static 0.8 "
            "--max-running-requests 9 --chunked-prefill-size 512 --disable-radix-cache",
            {
                "tensor_parallel_size": 2,
                "max_model_len": 8000,
                "gpu_memory_utilization": 0.8,
                "max_num_seqs": 9,
                "max_num_batched_tokens": 512,
                "enable_prefix_caching": False,
            },
        ),
    ],
)
def test_vllms_and_sglangs_flags_keep_their_meaning(line, options):
    args = parse(line)
    assert (args.engine, args.warnings) == (EngineConfig("m", **options), [])


@pytest.mark.parametrize(
    "flag",
    [
        "--async-scheduling",
        "--no-enable-chunked-prefill",
        "--swap-space 16",
        "--enable-symm-mem",
        "--moe-runner-backend flashinfer_trtllm",
        "--speculative-attention-mode decode",
        "--ep-size 4",
        "--numa-bind",
        "--enable-mamba-cache-stochastic-rounding",
        "--mamba-cache-philox-rounds 5",
        "--max-num-scheduled-tokens 4k",
        "--attention-backend FLASHINFER",
        "--moe-backend marlin",
        "--load-format fastsafetensors",
        """--compilation-config '{"mode": 3}'""",
        """--speculative-config '{"method": "medusa"}'""",
    ],
)
def test_a_flag_that_only_tunes_another_server_gets_one_warning(flag):
    args = parse(f"{flag} m {flag}")
    (warning,) = args.warnings
    assert warning.startswith(flag.split()[0]) and args.engine == EngineConfig("m")


@pytest.mark.parametrize(
    ("short", "whole"),
    [
        ("--no-trust", "--no-trust-remote-code"),
        ("--no-log", "--no-log-error-stack"),
        ("--max-b 9", "--max-body-bytes 9"),
        ("--data-parallel-s 1", "--data-parallel-size 1"),
        ("--trust-c", "--trust-control-tokens"),
    ],
)
def test_a_newer_flag_takes_no_abbreviation_from_an_older_one(short, whole):
    assert parse(f"m {short}") == parse(f"m {whole}")


def test_a_dotted_key_is_added_to_the_json_of_its_flag_or_of_the_config_file(tmp_path):
    whole = """--hf-overrides '{"layers": 4, "rope": {"type": "yarn", "factor": 2}}'"""
    dotted = "--hf-overrides.rope.factor=4 --hf_overrides.rope_theta 1e6"
    (tmp_path / "own.yaml").write_text("hf-overrides: {layers: 4, rope: {type: yarn}}")
    expected = {"layers": 4, "rope": {"type": "yarn", "factor": 4}, "rope_theta": 1e6}
    for line in (
        f"{whole} {dotted}",
        f"{dotted} {whole}",
        f"{dotted} --config {tmp_path}/own.yaml",
    ):
        assert parse(f"m {line}").engine.hf_overrides == expected


@pytest.mark.parametrize("command", ["explain", "tune"])
def test_the_tools_apply_the_hub_token_and_give_the_warnings(command, monkeypatch, capsys, caplog):
    def report_token(config, *_):
        raise ConfigError(f"the token is {os.environ['HF_TOKEN']}")

    monkeypatch.setenv("HF_TOKEN", "outer")
    monkeypatch.setattr(f"nibble.engine.tools.{command}.{command}", report_token)
    assert main([command, "m", "--hf-token", "given", "--swap-space", "4"]) == 1
    output = capsys.readouterr().err + caplog.text
    assert "the token is given" in output and "--swap-space is ignored" in output


@pytest.mark.parametrize(
    ("plugin", "parser"),
    [
        ("--reasoning-parser-plugin", "--reasoning-parser nano_v3"),
        ("--tool-parser-plugin", "--tool-call-parser nemotron_json"),
        ("--tool-call-parser-plugin", "--tool-call-parser nemotron_json"),
    ],
)
def test_a_plugin_whose_parser_is_built_in_gets_a_warning_and_is_not_run(tmp_path, plugin, parser):
    (tmp_path / "plugin.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    args = parse(f"{plugin} {tmp_path}/plugin.py m {parser}")
    (warning,) = args.warnings
    assert "parser-plugin is ignored: the file is not run" in warning
    assert args.server == parse(f"m {parser}").server and not (tmp_path / "ran").exists()


def names_in(*tables):
    return {f"--{entry.partition('/')[0]}" for table in tables for entry in table.split()}


@pytest.mark.parametrize(
    ("heading", "module"), [("vLLM's", vllm_compat), ("SGLang's", sglang_compat)]
)
def test_the_manual_lists_exactly_the_flags_that_are_ignored(heading, module):
    ignored = names_in(module.IGNORED_SWITCHES, module.IGNORED_VALUES, module.IGNORED_LISTS)
    assert documented(f"### {heading}") == ignored
    line = [*names_in(module.IGNORED_SWITCHES)]
    line += [f"{name}=1" for name in names_in(module.IGNORED_VALUES, module.IGNORED_LISTS)]
    args, plain = parse(f"m {' '.join(line)}"), parse("m")
    assert {warning.split()[0] for warning in args.warnings} == ignored
    assert (args.engine, args.server) == (plain.engine, plain.server)


@pytest.mark.parametrize(
    ("line", "replicas", "shards", "local_ranks"),
    [
        ("-dp 3 -tp 2 -ep", 3, 2, range(6)),
        ("--tp 2 --dp 4", 4, 2, range(8)),
        ("--tp 8 --dp 8 --enable-dp-attention", 8, 1, range(8)),
        ("--tp 8 --enable-dp-attention", 1, 8, range(8)),
        ("--tp 16 --attn-dp-size 4 --nnodes 2 --node-rank 1", 4, 4, range(8, 16)),
        ("-dp 16 -dpl 8 -dpa 127.0.0.1 -dpp 13345", 16, 1, range(8)),
        ("-dp 3 -tp 2 --headless -dpl 1 -dpr 2", 3, 2, range(4, 6)),
        ("-dp 4 -tp 4 -dpl 2 --nnodes 2 --node-rank 1 --headless", 4, 4, range(8, 16)),
    ],
)
def test_data_parallel_lines_take_the_gpus_that_they_would_there(
    line, replicas, shards, local_ranks
):
    engine = parse(f"m {line}").engine
    assert (engine.data_parallel_size, engine.tensor_parallel_size) == (replicas, shards)
    assert engine.local_ranks == local_ranks and bool(engine.node_rank) == bool(local_ranks.start)
    assert engine.master_port == (13345 if "-dpp" in line else 29501)


def test_sglangs_limits_are_divided_among_the_replicas():
    limits = "--max-running-requests 512 --chunked-prefill-size 16384"
    args = parse(f"m --tp 8 --dp 4 --enable-dp-attention --ep 8 {limits}")
    assert (args.engine.max_num_seqs, args.engine.max_num_batched_tokens) == (128, 4096)
    assert args.engine.enable_expert_parallel and not args.warnings


def test_the_manual_lists_every_flag_that_is_refused():
    assert documented("## Refused flags") >= names_in(*vllm_compat.REFUSED)


def documented(heading):
    section = (ROOT / "docs/launch-lines.md").read_text().split(f"\n{heading}\n")[1]
    return set(re.findall(r"`(--[\w-]+)", section.split("\n#")[0]))


def test_vllms_short_and_dotted_tuning_flags_are_taken_too():
    assert len(parse("m -O3 -cc.mode=3 --compilation_config.backend eager").warnings) == 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m -dp 2 --pipeline-parallel-size 2", "Use --tensor-parallel-size"),
        ("m --kv-cache-dtype fp8_e5m2", "--kv-cache-dtype must be fp8 "),
        ("m --kv-cache-dtype nvfp4", "--kv-cache-dtype must be one of auto, fp8"),
        ("m --tp 8 --dp 3 --enable-dp-attention", "--tp must be a multiple"),
        ("m -dp 2 --data-parallel-rank 1", "Give each further host --headless"),
        ("m -dp 4 -dpl 2 -dpr 2", "needs --headless"),
        ("m -dp 4 -dpl 2 --headless", "the first host serves HTTP"),
        ("m -dp 4 -dpr 2 --headless", "needs --data-parallel-size-local"),
        ("m -dp 4 -dpl 3 -dpr 2 --headless", "goes beyond --data-parallel-size 4"),
        ("m -dp 4 -dpl 0", "start the server on a host with GPUs"),
        ("m --reasoning-parser-plugin own.py --reasoning-parser own", "no parser plug-ins, so"),
        ("m --enable-lora", "LoRA"),
        ("m --device-ids 2,3", "CUDA_VISIBLE_DEVICES"),
        ("m --lora-modules a=b c=d", "LoRA"),
        ("m --load-format gguf", "--load-format"),
        ("m --tool-call-parser nonsense", "hermes"),
        ("--config nowhere.yaml", "gpt-oss-20b"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_an_error_that_names_the_fix(line, words):
    with pytest.raises(ConfigError, match=words):
        parse(line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "name a model"),
        ("m --max-modle-len 3", "did you mean --max-model-len"),
        ("m -tp 0", "positive"),
        ("m --port 70000", "65535"),
        ("m --hf-overrides {", "not JSON"),
    ],
)
def test_a_mistyped_command_says_what_is_wrong(line, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_read_however_it_was_saved_and_flags_outrank_it(tmp_path, encoding):
    lines = [
        "model: from-file",
        "port: 1234",
        "max_model_len: 4096",
        "enforce-eager: true",
        "enable-prefix-caching: false",
        "enable-lora: false",
        "served-model-name: [café, 3.10]",
        "hf-overrides: {rope_theta: 5}",
        "swap-space: 4",
        "revision:",
    ]
    path = tmp_path / "serve.yaml"
    path.write_bytes("\r\n".join(lines).encode(encoding))
    args = parse(f"--port 9 --config {path}")
    assert args.engine == EngineConfig(
        "from-file",
        max_model_len=4096,
        enforce_eager=True,
        enable_prefix_caching=False,
        hf_overrides={"rope_theta": 5},
    )
    assert (args.server.port, args.server.served_model_name) == (9, ["café", "3.10"])
    assert len(args.warnings) == 1
    assert parse(f"typed --config {path} --no-enforce-eager").engine == dataclasses.replace(
        args.engine, model="typed", enforce_eager=False
    )


@pytest.mark.parametrize("text", ["- a list", "port: [", "!!python/object:os.getcwd {}"])
def test_a_config_file_that_holds_no_options_is_named(tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"bad\.yaml"):
        parse(f"m --config {tmp_path / 'bad.yaml'}")


def test_every_preset_names_a_model_and_needs_no_warning():
    launches = [parse(f"--config {name}") for name in presets()]
    assert launches and all("/" in one.engine.model and not one.warnings for one in launches)


def test_the_api_key_may_come_from_vllms_variable(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "outer")
    assert [parse(line).server.api_key for line in ("m", "m --api-key a b")] == [
        ["outer"],
        ["a", "b"],
    ]
    assert "outer" not in repr(parse("m"))


def test_a_config_files_api_keys_come_before_the_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", "outer")
    (tmp_path / "own.yaml").write_text("api-key: [0123, b]")
    in_file = ["0123", "b"]
    for flag, keys in [("", in_file), ("--api-key ''", in_file), ("--api-key c", ["c"])]:
        assert parse(f"m --config {tmp_path}/own.yaml {flag}").server.api_key == keys


@pytest.mark.parametrize("value", ["", '""', "' '", "[]", "null", "['']"])
def test_an_empty_api_key_in_a_config_file_gets_a_warning_that_names_the_file(tmp_path, value):
    (tmp_path / "own.yaml").write_text(f"api_key: {value}")
    args = parse(f"m --config {tmp_path}/own.yaml")
    assert args.server.api_key == []
    assert args.warnings == [f"api-key in {tmp_path}/own.yaml is empty. {OPEN}"]


@pytest.mark.parametrize(
    ("flag", "variable", "keys", "warning"),
    [
        ("", "", [], f"VLLM_API_KEY is empty. {OPEN}"),
        ("--api-key ''", None, [], f"--api-key is empty. {OPEN}"),
        ("--api-key=", "outer", ["outer"], "--api-key is empty. The server uses VLLM_API_KEY."),
        ("--api-key '' a", "", ["a"], "--api-key has an empty key, which is ignored."),
    ],
)
def test_an_empty_api_key_is_no_key_and_gets_a_warning(monkeypatch, flag, variable, keys, warning):
    if variable is not None:
        monkeypatch.setenv("VLLM_API_KEY", variable)
    args = parse(f"m {flag}")
    assert (args.server.api_key, args.warnings) == (keys, [warning])


def test_the_logging_flags_have_vllms_forms(monkeypatch):
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "2.5")
    args = parse(
        "m --disable-access-log-for-endpoints '/health, /metrics' --no-disable-log-requests "
        "--max-log-len 0 --log-level debug --sse-keep-alive-interval 15 --disable-log-deltas"
    )
    assert args.warnings == []
    assert args.server == ServerConfig(
        served_model_name=["m"],
        disable_access_log_for_endpoints=["/health", "/metrics"],
        enable_log_requests=True,
        enable_log_deltas=False,
        max_log_len=0,
        log_level="DEBUG",
        log_stats_interval=2.5,
        sse_keep_alive_interval=15,
    )


@pytest.mark.parametrize(
    "flag", ["--max-log-len None", "--log-level loud", "--sse-keep-alive-interval -1"]
)
def test_a_bad_value_of_a_logging_flag_does_not_stop_the_launch(flag):
    args = parse(f"m {flag}")
    (warning,) = args.warnings
    assert warning.startswith(f"{flag} is ignored: ") and args.server == parse("m").server


def test_the_default_host_may_come_from_a_variable(monkeypatch):
    monkeypatch.setenv("NIBBLE_HOST", "::1")
    assert [parse(line).server.host for line in ("m", "m --host localhost")] == ["::1", "localhost"]


def test_help_imports_nothing_heavy():
    script = """
import sys
from nibble.server.cli.main import COMMANDS, main
for command in [[], *([name] for name in COMMANDS)]:
    try:
        main([*command, "--help"])
    except SystemExit as exit:
        assert exit.code == 0
sys.exit(sorted({"torch", "transformers", "fastapi"} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: nibble") >= 4
