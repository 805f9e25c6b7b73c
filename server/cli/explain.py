"""`nibble explain`: its flags, and its answer as text or JSON."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nibble.configs.gpus import CARDS
from nibble.engine import log
from nibble.engine.config import EngineConfig
from nibble.engine.errors import NibbleError
from nibble.server.cli import flags

if TYPE_CHECKING:
    from nibble.engine.tools.explain import Explanation, Split
    from nibble.kernels.dispatch.problem import Reason
    from nibble.kernels.dispatch.selection import Choice

MIB, GIB = 1 << 20, 1 << 30
_HOST_LINKS = {"PCIe 4": 25, "PCIe 5": 50}  # in GB/s: 16 lanes, at 80% of their nominal rate


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    """Run `nibble explain`, which takes the flags of `serve` so that it can reuse a launch line."""
    own = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)
    for each in (own, parser):
        gpu_help = f"{', '.join(CARDS)}; by default, this machine"
        each.add_argument("--gpu", type=str.lower, choices=CARDS, metavar="CARD", help=gpu_help)
        each.add_argument("--json", action="store_true", help="print JSON alone")
    args, others = own.parse_known_args(arguments)
    launch = flags.parse(parser, others)

    from nibble.engine.tools.explain import explain
    from nibble.kernels.dispatch.machine import profile

    log.configure()
    for warning in launch.warnings:
        print(warning, file=sys.stderr)
    answer = explain(launch.engine, profile(args.gpu) if args.gpu else None)
    print(json.dumps(as_json(answer), indent=2) if args.json else "\n".join(as_text(answer)))
    return 0


def advise_offloading(config: EngineConfig) -> str:
    """Return `offload_advice` for this machine, after a start that lacked memory."""
    from nibble.engine.tools.explain import explain

    try:
        return offload_advice(explain(config))
    except (NibbleError, RuntimeError):  # The start's own error is the one to report.
        return ""


def as_json(answer: "Explanation") -> dict[str, Any]:
    def reasons(by_kernel: "dict[str, list[Reason]]") -> dict[str, Any]:
        return {kernel: [*map(dataclasses.asdict, found)] for kernel, found in by_kernel.items()}

    def entry(choice: "Choice") -> dict[str, Any]:
        assert choice.layer
        return {
            "scheme": choice.layer.scheme,
            "kernel": choice.kernel.name,
            "passed_over": reasons(choice.passed_over),
            "fast_paths": [kernel.name for kernel in choice.fast_paths],
            "fast_paths_passed_over": reasons(choice.fast_paths_passed_over),
        }

    gpu = answer.machine.gpu
    return {
        "model_type": answer.model_type,
        "served": answer.served,
        "gpu": {"name": gpu.name, "arch": gpu.arch.name, "memory_bytes": gpu.memory_bytes},
        "triton": answer.machine.triton,
        "moe": [entry(choice) for choice in answer.moe],
        "linear": [entry(choice) for choice in answer.linear],
        "ranks": [dataclasses.asdict(rank) for rank in answer.ranks],
        "max_model_len": answer.max_model_len,
        "max_num_seqs": answer.max_num_seqs,
        "num_states": answer.num_states,
        "fits": answer.fits,
        "cpu_offload_gb_to_fit": answer.cpu_offload_gb_to_fit,
        "cpu_offload_gb_for_context": answer.cpu_offload_gb_for_context,
        "stages": [[layers.start, layers.stop] for layers in answer.stage_layers],
        "splits": [
            {
                "pipeline_parallel_size": split.mesh.pipeline,
                "data_parallel_size": split.mesh.data,
                "tensor_parallel_size": split.mesh.tensor,
                "replica_tokens": split.replica_tokens,
                "total_tokens": split.total_tokens,
                "fits": split.fits,
            }
            for split in answer.splits
        ],
    }


def as_text(answer: "Explanation") -> Iterator[str]:
    machine, gpu = answer.machine, answer.machine.gpu
    memory = f"{gpu.memory_bytes / GIB:.1f} GiB{', shared with the host' * gpu.unified}"
    libraries = f"Triton {machine.triton}{', AITER' * bool(machine.aiter)}"
    yield f"{answer.model_type!r} on {gpu}: {memory}; {libraries}"
    for choice in answer.moe + answer.linear + answer.operations:
        yield f"\n{choice.headline}"
        if choice.fast_paths:
            yield f"  fast paths: {', '.join(kernel.name for kernel in choice.fast_paths)}"
        for kernel, reasons in choice.reasons.items():
            yield from (f"  not {kernel}: {reason}" for reason in reasons)
    if not answer.served:
        yield "\nThis family is not served yet, so its memory is not known."
        return
    yield from _memory(answer)
    yield from _offloading(answer)
    yield f"\n{_verdict(answer)}"
    if advice := offload_advice(answer):
        yield advice
    if answer.splits:
        yield from _splits(answer)


def _offloading(answer: "Explanation") -> Iterator[str]:
    by_stage = ([answer.ranks[i].offload for i in stage] for stage in answer.mesh.expert_groups)
    slowest = [max(stage, key=lambda each: each.bytes_per_token) for stage in by_stage]
    offload = max(slowest, key=lambda each: each.bytes_per_token)
    if not offload.host_bytes:
        return
    in_turn = sum(each.bytes_per_token for each in slowest)  # A token passes through every stage.
    total = sum(rank.offload.host_bytes for rank in answer.ranks)
    yield f"\n{offload.share_on_host:.0%} of the experts take {total / GIB:.1f} GiB of host memory."
    rates = (
        f"{gigabytes * 1e9 / in_turn:,.0f} tokens/s over {link} ({gigabytes} GB/s)"
        for link, gigabytes in _HOST_LINKS.items()
    )
    yield f"Under uniform routing, a GPU fetches {offload.bytes_per_token / MIB:,.0f} MiB a token."
    yield f"That limits one stream to {', or '.join(rates)}."


def offload_advice(answer: "Explanation") -> str:
    """Say what --cpu-offload-gb would do for a model that lacks room, if anything."""
    sizes = [
        f"--cpu-offload-gb {size} is the least with which {outcome}."
        for size, outcome in {
            answer.cpu_offload_gb_for_context: "its whole context would fit",
            answer.cpu_offload_gb_to_fit: "it would fit",
        }.items()
        if size
    ]
    return " ".join(reversed(sizes))


def _splits(answer: "Explanation") -> Iterator[str]:
    title = f"On {answer.mesh.world_size} GPUs"
    yield f"\n{title:<14}  {'Tokens in a replica':>19}  {'In all':>12}"
    for split in answer.splits:
        note = "" if split.fits else "  does not fit"
        yield f"{_flags(split):<14}  {split.replica_tokens:>19,}  {split.total_tokens:>12,}{note}"
    if (best := answer.splits[0]).fits:
        is_own = best.mesh == answer.mesh
        yield f"\n{_flags(best)}{', as given,' * is_own} leaves the most cache."
        flat = next((s for s in answer.splits if s.fits and s.mesh.pipeline == 1), best)
        if flat is not best:
            yield f"A pipeline makes no one sequence faster. Without one, {_flags(flat)} does."


def _flags(split: "Split") -> str:
    sizes = {"-pp": split.mesh.pipeline, "-dp": split.mesh.data, "-tp": split.mesh.tensor}
    return " ".join(f"{flag} {size}" for flag, size in sizes.items() if size > 1)


def _memory(answer: "Explanation") -> Iterator[str]:
    states = f"  {'States':>12}" if answer.num_states else ""
    replicas = answer.mesh.replicas
    replica_of = {rank: f"  {index:>7}" for index, ranks in enumerate(replicas) for rank in ranks}
    shown = len(replicas) > 1
    place = "Rank  Replica" if shown else "Rank"
    if (num_stages := answer.mesh.pipeline) > 1:
        place += "   Layers"
        spans = [f"{layers[0]}-{layers[-1]}" for layers in answer.stage_layers]
        replica_of = {rank: f"  {spans[answer.mesh.stage_of(rank)]:>7}" for rank in replica_of}
    yield f"\n{place}  {'Weights':>12}{states}  {'KV cache':>12}  {'Tokens':>10}"
    for index, rank in enumerate(answer.ranks):
        sizes = [rank.weight_bytes, *[rank.state_bytes] * bool(states), rank.kv_cache_bytes]
        cells = "  ".join(f"{size / GIB:8.2f} GiB" for size in sizes)
        part = replica_of[index] * (shown or num_stages > 1)
        yield f"{index:>4}{part}  {cells}  {rank.kv_cache_tokens:>10,}"
    if copy := max(rank.lm_head_copy_bytes for rank in answer.ranks):
        where = "each rank of the last stage" if num_stages > 1 else "each rank"
        yield f"\nScreening the LM head takes another {copy / GIB:.2f} GiB on {where}."
    if draft_bytes := max(rank.draft_bytes for rank in answer.ranks):
        yield f"\nThe weights include up to {draft_bytes / GIB:.2f} GiB of the draft's."
    if table := sum(rank.host_table_bytes for rank in answer.ranks):
        yield f"\nThe n-gram table takes another {table / GIB:.1f} GiB, of the host's memory."
    if answer.num_states:
        each = sum(rank.state_bytes for rank in answer.ranks) / answer.num_states / len(replicas)
        yield f"\nA sequence's recurrent state takes {each / MIB:.1f} MiB."
    if answer.num_states and answer.fits:
        yield (
            f"There is room for {answer.num_states:,}, "
            f"and up to {answer.max_num_seqs:,} sequences run at once{' in each replica' * shown}."
        )


def _verdict(answer: "Explanation") -> str:
    tokens, context = min(rank.kv_cache_tokens for rank in answer.ranks), answer.max_model_len or 0
    gpu = answer.machine.gpu
    held = max(rank.weight_bytes + gpu.unified * rank.host_table_bytes for rank in answer.ranks)
    if not tokens and gpu.memory_bytes - held > 2 * GIB and gpu.arch.name != "cpu":
        return (
            "It does not fit, though its weights do. Raise --gpu-memory-utilization and lower "
            "--max-num-batched-tokens, --max-num-seqs and any fixed size of the cache, or use more "
            "GPUs (-tp)."
        )
    if not tokens:
        return "It does not fit. Use more GPUs (-tp) or a smaller checkpoint."
    if not answer.fits:
        return f"It does not fit with a context of {context}. Lower --max-model-len to {tokens}."
    if tokens < context:
        return f"It fits, with the context shortened from {context:,} to about {tokens:,} tokens."
    return f"It fits, with a context of {context:,} tokens."
