"""Checks that Codex CLI completes a turn against Nibble, with an MCP tool and a patch.

    npm install --prefix /tmp/codex @openai/codex
    python -m benchmarks.serving.codex --codex /tmp/codex/node_modules/.bin/codex TEMPLATE...

The server is Nibble's own, with a script in place of the engine. Each TEMPLATE is a chat template's
file, whose model writes calls as Qwen3.6 or gpt-oss does. The check runs in a network namespace
that has only loopback, so it needs Linux with `unshare` and `ip`.
"""

import argparse
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.lib.live_server import until
from benchmarks.lib.tiny import EOS, write_tokenizer
from nibble.engine.config import EngineConfig
from nibble.engine.frontend.client import Client
from nibble.engine.ipc.protocol import EngineOutputs, PackedSubmit, Ready, SchedulerStats
from nibble.server.config import ServerConfig
from nibble.server.http import address, uvicorn_server

HERE = Path(__file__).resolve().parent
MODEL, CONTEXT = "scripted", 2**18  # a token is a byte
TASK, ANSWER = "Copy note 3.10 into note.xml.", "The note is in note.xml."
NOTE = '<parameter name="version">3.10</parameter>'  # it holds Qwen's own closing tag
PATCH = f"*** Begin Patch\n*** Add File: note.xml\n+{NOTE}\n*** End Patch"
# Each step: what its prompt must hold beyond the step before, and the call that the model makes.
SCRIPT: list[tuple[list[str], tuple[str, dict[str, str]] | None]] = [
    (
        [TASK, "You are a coding agent", "Reads one of the user's notes", "start: begin_patch"],
        ("mcp__notes__read_note", {"title": "3.10"}),
    ),
    (["Step 0.", "Note 3.10 says"], ("apply_patch", {"input": PATCH})),
    (["Step 1.", "*** Add File: note.xml", "A note.xml"], None),
]

CATALOG = {
    "slug": MODEL,
    "display_name": MODEL,
    "base_instructions": "You are a coding agent in the user's terminal.",
    "context_window": CONTEXT,
    "apply_patch_tool_type": "freeform",
    "shell_type": "unified_exec",
    "input_modalities": ["text"],
    "supported_reasoning_levels": [],
    "support_verbosity": False,
    "truncation_policy": {"mode": "tokens", "limit": 10000},
    "experimental_supported_tools": [],
    "visibility": "list",
    "supported_in_api": True,
    "priority": 1,
}
CONFIG = """
model = "{model}"
model_provider = "nibble"
model_catalog_json = "{home}/models.json"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none", trace_exporter = "none" }}
features = {{ apps = false, plugins = false, daemon_auto_start = false, daemon_updates = false }}

[model_providers.nibble]
name = "Nibble"
base_url = "http://127.0.0.1:{port}/v1"
request_max_retries = 0
stream_max_retries = 0

[mcp_servers.notes]
command = "{python}"
args = ["{notes_server}"]
required = true
"""


class ScriptedEngine:
    """Stands in for the engine's process, and answers the requests in order from SCRIPT."""

    def __init__(self, tokenizer: Tokenizer, harmony: bool) -> None:
        self.prompts: list[str] = []
        self._tokenizer, self._harmony = tokenizer, harmony
        self._outputs: queue.SimpleQueue[EngineOutputs | None] = queue.SimpleQueue()

    def wait_ready(self) -> Ready:
        return Ready(CONTEXT, self._tokenizer.get_vocab_size(), 8, CONTEXT, 16, "cpu", 0)

    def send(self, message: Any) -> None:
        for request in message.unpack().requests if isinstance(message, PackedSubmit) else ():
            reply = self._reply(min(len(self.prompts), len(SCRIPT) - 1))
            self.prompts.append(self._tokenizer.decode(list(request.prompt_token_ids), False))
            self._put(scheduled={request.id: 0})
            for token in self._tokenizer.encode(reply).ids:
                self._put(tokens={request.id: [token]})
            self._put(tokens={request.id: [EOS]}, finished={request.id: "stop"})

    def receive(self) -> EngineOutputs:
        if (outputs := self._outputs.get()) is None:
            raise EOFError
        return outputs

    def close(self) -> None:
        self._outputs.put(None)

    def _put(self, **fields: Any) -> None:
        self._outputs.put(EngineOutputs(SchedulerStats(), **fields))

    def _reply(self, step: int) -> str:
        name, arguments = SCRIPT[step][1] or ("", {})
        if self._harmony:
            thought = f"<|channel|>analysis<|message|>Step {step}.<|end|><|start|>assistant"
            header = f"commentary to=functions.{name} <|constrain|>json" if name else "final"
            body = json.dumps(arguments) if name else ANSWER
            return f"{thought}<|channel|>{header}<|message|>{body}"
        tags = "".join(f"<parameter={key}>\n{v}\n</parameter>\n" for key, v in arguments.items())
        call = f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"
        return f"Step {step}.\n</think>\n\n{call if name else ANSWER}"


def write_model(folder: Path, template: str) -> Tokenizer:
    """Write a tokenizer in which the template's markers are special tokens, as in a real one."""
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    markers = re.findall(r"<\|\w+\|>|</?(?:think|tool_call)>", template)
    tokenizer.add_special_tokens(sorted({*markers, "<|constrain|>"}))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": EOS}))
    return tokenizer


def run_codex(codex: str, home: Path, work: Path, port: int) -> subprocess.CompletedProcess[str]:
    paths = {"home": home, "python": sys.executable, "notes_server": HERE / "notes_mcp.py"}
    (home / "config.toml").write_text(CONFIG.format(model=MODEL, port=port, **paths))
    (home / "models.json").write_text(json.dumps({"models": [CATALOG]}))
    flags = ["--strict-config", "--skip-git-repo-check", "--ephemeral", "-s", "workspace-write"]
    return subprocess.run(
        [codex, "exec", *flags, TASK],
        cwd=work,
        env={"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


def check(codex: str, template: str, folder: Path) -> list[str]:
    """Run one turn, and return what went wrong."""
    model, home, work = (folder / name for name in ("model", "home", "work"))
    for path in (model, home, work):
        path.mkdir()
    engine: Any = ScriptedEngine(write_model(model, template), "<|channel|>" in template)
    client = Client(EngineConfig(str(model), chat_template=template), engine)
    config = ServerConfig(port=0, served_model_name=[MODEL], shutdown_timeout=0)
    with address.bind(config) as sock:
        server = uvicorn_server.Server(client, config)
        thread = threading.Thread(target=server.run, args=([sock],))
        thread.start()
        try:
            until(lambda: server.started)
            result = run_codex(codex, home, work, sock.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()

    problems, expected = [], []
    if len(engine.prompts) != len(SCRIPT):
        problems.append(f"the model was asked {len(engine.prompts)} times, not {len(SCRIPT)}")
    for step, (prompt, (words, _)) in enumerate(zip(engine.prompts, SCRIPT, strict=False)):
        expected += words
        problems += [f"prompt {step} lacks {one!r}" for one in expected if one not in prompt]
    if not (work / "note.xml").exists() or (work / "note.xml").read_text() != f"{NOTE}\n":
        problems.append("the patch did not write note.xml")
    if result.returncode or result.stdout.strip() != ANSWER:
        problems.append(f"Codex exited with {result.returncode} and said {result.stdout!r}")
    return [*problems, result.stderr] if problems else []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--codex", default="codex", help="Codex CLI's program")
    parser.add_argument("templates", nargs="+", type=Path, metavar="TEMPLATE")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"']
        return subprocess.call([*isolate, "sh", sys.executable, *sys.orig_argv[1:], "--isolated"])

    failed = False
    for path in args.templates:
        with tempfile.TemporaryDirectory() as folder:
            problems = check(args.codex, path.read_text(), Path(folder))
        print(f"{'FAIL' if problems else 'PASS'} {path.name}", *problems, sep="\n  ")
        failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
