"""Runs other projects' clients, unmodified, against `nibble serve` on loopback.

    python -m benchmarks.serving.clients [--vllm PATH] [--guidellm PATH] [--aiperf PATH]
        [--lm-eval PATH]

A tool without a path is looked for on PATH. The exit status is 1 if a tool or a request fails, or
if `nibble bench` disagrees with `vllm bench serve`. docs/clients.md has the method.
"""

import argparse
import itertools
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.lib.live_server import real_server
from nibble.engine.checkpoint import hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS, PROMPT, OUTPUT = 8, 32, 16
# The tools are to reach the server and nothing else; it has put the tokenizer in the hub's cache.
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "no_proxy": "*"}
FIGURES = ("output_throughput", "mean_ttft_ms", "mean_tpot_ms", "mean_e2el_ms")
LEAST_NOISE = 0.05  # a few runs can fall close together by chance


class Failure(Exception):
    pass


@dataclass
class Target:
    url: str
    folder: Path  # for what the tools write

    def run(self, program: list[str], line: str, results: str, **variables: str) -> Any:
        """Runs a command line in a new folder, and reads the JSON file that matches `results`."""
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=self.folder))
        command = [*program, *shlex.split(line)]
        print("$", shlex.join(command), flush=True)
        env = os.environ | OFFLINE | {"HF_ENDPOINT": self.url} | variables
        with (folder / "log").open("w") as log:
            ended = subprocess.run(
                command, cwd=folder, env=env, stdout=log, stderr=log, timeout=1200
            )
        found = list(folder.glob(results))
        if ended.returncode or not found:
            tail = (folder / "log").read_text(errors="replace")[-2000:]
            raise Failure(f"exit status {ended.returncode}, {len(found)} result files\n{tail}")
        return json.loads(found[0].read_text())


def expect(what: str, found: float, wanted: float) -> None:
    if found != wanted:
        raise Failure(f"{what}: {found}, not {wanted}")


def _bench(target: Target, program: list[str], requests: int, options: str) -> dict[str, Any]:
    """Run `vllm bench serve` or `nibble bench`, which take the same command line."""
    line = (
        f"--base-url {target.url} --tokenizer {MODEL} "
        f"--dataset-name random --random-input-len {PROMPT} --random-output-len {OUTPUT} "
        f"--num-prompts {requests} --max-concurrency 4 --percentile-metrics ttft,tpot,e2el "
        f"--save-result --result-filename out.json {options}"
    )
    result = target.run(program, line, "out.json")
    expect("completed requests", result["completed"], requests)
    expect("output tokens", result["total_output_tokens"], requests * OUTPUT)
    return result


def vllm(target: Target, path: str) -> None:
    for options in ("", "--backend openai-chat --endpoint /v1/chat/completions"):
        _bench(target, [path, "bench", "serve"], REQUESTS, options)


def guidellm(target: Target, path: str) -> None:
    for route in ("/v1/completions", "/v1/chat/completions"):
        line = (
            f"run --backend kind=openai_http,target={target.url},request_format={route} "
            f"--profile kind=concurrent,streams=4 --constraint kind=max_requests,count={REQUESTS} "
            f"--data kind=synthetic_text,prompt_tokens={PROMPT},output_tokens={OUTPUT} "
            f"--tokenizer kind=hf_auto,model={MODEL} "
            "--output kind=json,path=out.json --disable-progress"
        )
        metrics = target.run([path], line, "out.json")["benchmarks"][0]["metrics"]
        expect("failed requests", metrics["request_totals"]["errored"], 0)
        expect("completed requests", metrics["request_totals"]["successful"], REQUESTS)
        expect("output tokens", metrics["output_token_count"]["successful"]["mean"], OUTPUT)


def aiperf(target: Target, path: str) -> None:
    # Offline, aiperf needs a complete hub snapshot. Given a folder, it does not call the hub.
    tokenizer = hub.locate(MODEL, revision=None, download_dir=None, weights=False)
    for kind in ("completions", "chat"):
        line = (  # without --no-gpu-telemetry it also polls local ports 9400 and 9401
            f"profile --url {target.url} --model {MODEL} --endpoint-type {kind} --streaming "
            f"--tokenizer {shlex.quote(str(tokenizer))} --isl {PROMPT} --osl {OUTPUT} "
            f"--extra-inputs ignore_eos:true --concurrency 4 --request-count {REQUESTS} "
            "--use-server-token-count --no-gpu-telemetry --ui-type none --artifact-dir out"
        )
        result = target.run([path], line, "out/profile_export_aiperf.json", HF_HUB_OFFLINE="")
        expect("completed requests", result["request_count"]["avg"], REQUESTS)
        expect("output tokens", result["output_sequence_length"]["avg"], OUTPUT)


_CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}
_TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": list(_CAPITALS.values()),
        "doc_to_target": "number",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "Germany: Berlin\nEngland: London\nRussia: Moscow\n{{country}}:",
        "doc_to_target": "capital",
        "generation_kwargs": {"until": ["\n", ".", ",", ";", "("], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
    },
}


def lm_eval(target: Target, path: str) -> None:
    """Run local tasks, so that nothing is downloaded. The model knows all their answers."""
    tasks = Path(tempfile.mkdtemp(prefix="tasks-", dir=target.folder))
    rows = [
        {"number": number, "country": country, "capital": capital}
        for number, (country, capital) in enumerate(_CAPITALS.items())
    ]
    (tasks / "rows.json").write_text(json.dumps(rows))
    data = {"data_files": {"test": str(tasks / "rows.json")}, "cache_dir": str(tasks / "cache")}
    source = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    for name, task in _TASKS.items():
        (tasks / f"{name}.yaml").write_text(json.dumps({"task": name} | source | task))
    model = f"model={MODEL},base_url={target.url}/v1/completions,num_concurrent=2,max_length=1024"
    line = (
        f"run --model local-completions --model_args {model} --tasks {','.join(_TASKS)} "
        f"--include_path {shlex.quote(str(tasks))} --batch_size 2 --output_path out"
    )
    results = target.run([path], line, "out/**/results*.json")["results"]
    expect("accuracy of choices", results["choose"]["acc,none"], 1)
    expect("accuracy of text", results["write"]["exact_match,none"], 1)


def compare(target: Target, path: str, rounds: int) -> None:
    """Compare the two load generators. They alternate, so that both meet the same conditions."""
    programs = [[path, "bench", "serve"], [sys.executable, "-m", "nibble.server", "bench"]]
    seeds = itertools.count(1)  # new prompts each time, so that none is cached
    runs = [
        [_bench(target, one, 32, f"--temperature 0 --seed {next(seeds)}") for one in programs]
        for _ in range(rounds)
    ]
    print(f"{'':18} {'vllm bench':>10} {'nibble bench':>12} {'apart':>6} {'noise':>6}")
    apart = []
    for figure in FIGURES:
        samples = [[run[figure] for run in own] for own in zip(*runs, strict=True)]
        theirs, ours = map(statistics.median, samples)
        gap, noise = abs(ours - theirs) / theirs, (max(samples[0]) - min(samples[0])) / theirs
        print(f"{figure:18} {theirs:10.1f} {ours:12.1f} {gap:6.1%} {noise:6.1%}")
        apart += [figure] * (gap > max(noise, LEAST_NOISE))
    if apart:
        raise Failure(f"further apart than vLLM's own runs are: {', '.join(apart)}")


def check_log(log: Path) -> None:
    """Fail on any failed request in the server's log, since some tools retry in silence."""
    answers = re.findall(r'"(\w+ \S+) HTTP/1.1" (\d+)', log.read_text())
    print(f"The server answered {len(answers)} requests")
    failed = {f"{status} for {request}" for request, status in answers if status != "200"}
    if failed or not answers:
        raise Failure(", ".join(failed) or "no request reached it")


TOOLS = {"vllm": vllm, "guidellm": guidellm, "aiperf": aiperf, "lm-eval": lm_eval}


def passes(name: str, check: Callable[..., None], *arguments: Any) -> bool:
    try:
        check(*arguments)
    except (Failure, subprocess.TimeoutExpired) as failure:
        print(f"FAILED {name}: {failure}", flush=True)
        return False
    print(f"passed {name}", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in TOOLS:
        parser.add_argument(f"--{name}", dest=name, default=name, metavar="PATH")
    checks = [*TOOLS, "compare"]
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    parser.add_argument("--rounds", type=int, choices=range(2, 10), default=3, help="of compare")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for logs and the tools' results")
    args = parser.parse_args()
    paths = {}
    for check in args.only:
        name = "vllm" if check == "compare" else check
        if not (path := shutil.which(vars(args)[name])):
            parser.error(f"{vars(args)[name]} was not found: give --{name} PATH, or use --only")
        paths[check] = os.path.abspath(path)

    flags = ["--served-model-name", MODEL, "--max-model-len", 1024]
    flags += ["--enable-tokenizer-info-endpoint"]  # lm-eval then needs no tokenizer of its own
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.keep or scratch).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with real_server(folder / "server.log", MODEL, *flags) as served:
            target = Target(served.url, folder)
            passed = [passes(n, TOOLS[n], target, paths[n]) for n in TOOLS if n in paths]
            if "compare" in paths:
                passed.append(passes("compare", compare, target, paths["compare"], args.rounds))
        passed.append(passes("the server's log", check_log, folder / "server.log"))
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
