"""Times one rank's share of Kimi-K2.5 under TP 8 and DP 8, and projects eight GPUs from that.

    python -m benchmarks.engine.rank_share [--streams N ...] [--context N] [--json FILE]

A step runs all 61 layers and the LM head at full size, as a CUDA graph and without collectives. The
layers take turns with a few layers' random weights and caches, which are far larger than L2, so the
DP rank's 88 GiB need not fit. The projection adds NCCL's published times for the collectives.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.lib.common import Row, write_json
from benchmarks.lib.models import KIMI_K2_5
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Group, Ranks
from nibble.engine.distributed.mesh import Mesh
from nibble.engine.layers.batch import Batch
from nibble.engine.layers.feed_forward import MoE
from nibble.engine.worker.startup.load_model import load_model
from nibble.kernels.dispatch.probes.attention import step_metadata
from nibble.kernels.dispatch.probes.operation import Random, Step
from nibble.kernels.runtime.precompile import compiling_only
from nibble.kernels.runtime.timing import time_graph

NUM_GPUS, NUM_LOADED_LAYERS, PAGE_SIZE = 8, 4, 16
SPLITS = {"TP 8": Mesh(tensor=NUM_GPUS), "DP 8": Mesh(data=NUM_GPUS)}
# Microseconds on eight H200s with NCCL 2.29.2, without CUDA graphs, for a whole result of 2^12,
# 2^14, ... 2^28 values of 16 bits. From NVIDIA's aiconfigurator 0.12, `h200_sxm/comm/nccl`.
_LINK_VALUES = [1 << bits for bits in range(12, 29, 2)]
_LINK_MICROSECONDS = {
    "all_reduce": [16.7, 18.4, 21.4, 20.5, 37.5, 78.3, 197.3, 564.5, 2040.3],
    "all_gather": [12.8, 14.7, 14.6, 13.6, 24.3, 43.2, 123.4, 379.9, 1395.0],
    "reduce_scatter": [12.5, 11.6, 11.8, 13.7, 19.7, 44.7, 111.6, 375.6, 1393.3],
}


@dataclass
class _OtherReplicas(Group):
    """Stands in for the dispatch. Copies of this rank's tokens would all go to the same experts."""

    gathered: Tensor | None = None

    def all_gather_rows(self, x: Tensor) -> Tensor:
        assert self.gathered is not None and self.gathered.shape == (self.size * len(x), x.shape[1])
        return self.gathered


class RankShare:
    """The first rank of a mesh."""

    def __init__(self, hf_config: dict[str, Any], mesh: Mesh, device: torch.device) -> None:
        self.mesh, self.num_layers = mesh, hf_config["num_hidden_layers"]
        self.others = _OtherReplicas(0, mesh.data)
        self.ranks = replace(Ranks.unconnected(mesh, 0), data=self.others)
        with tempfile.TemporaryDirectory() as folder:
            loaded = hf_config | {"num_hidden_layers": NUM_LOADED_LAYERS}
            Path(folder, "config.json").write_text(json.dumps(loaded))
            config = EngineConfig(folder, load_format="dummy", enable_expert_parallel=mesh.data > 1)
            self.model = model = load_model(config, self.ranks, device)
        count = 2 * (self.num_layers - 1)  # The first layer is dense, and runs once.
        model.blocks[2:] = itertools.islice(itertools.cycle(model.blocks[2:]), count)
        model.norms[2:-1] = itertools.islice(itertools.cycle(model.norms[2:-1]), count)

    def step(self, num_seqs: int, query_len: int, context: int) -> Callable[[], object]:
        """Return this rank's part of a step with `num_seqs` sequences in all replicas together."""
        model, random = self.model, Random(self.model.backend)
        own = -(-num_seqs // self.mesh.data)
        step = Step((query_len,) * own, (context,) * own)
        metadata, num_pages = step_metadata(random, step, PAGE_SIZE)
        specs = model.cache_specs
        caches = {key: random.normal(*s.shape(num_pages, PAGE_SIZE)) for key, s in specs.items()}
        batch = Batch(caches, {spec.group: metadata for spec in specs.values()}, None)
        # Without the all-reduce, only the tokens in this rank's shard have an embedding.
        ids = torch.randint(len(model.embedding.ids), (step.num_tokens,), dtype=torch.int32)
        tokens = ids.to(random.device)
        if self.mesh.data > 1:
            self._gather(random, self.mesh.data * step.num_tokens, num_seqs * query_len)
        return lambda: model.logits(
            model.forward(tokens, batch)[query_len - 1 :: query_len].clone()
        )

    def _gather(self, random: Random, count: int, num_real: int) -> None:
        router = next(block.router for block in self.model.blocks if isinstance(block, MoE))
        x = random.normal(count, self.model.hidden_size)
        ids, weights = self.model.backend.route(x, router)
        ids[num_real:] = -1
        self.others.gathered = torch.cat([part.view(torch.int32) for part in (x, ids, weights)], 1)

    def link_milliseconds(self, num_seqs: int, query_len: int) -> float:
        """The published time of the collectives that the step leaves out."""
        rows = -(-num_seqs // self.mesh.data) * self.mesh.data * query_len
        values = rows * self.model.hidden_size
        if self.mesh.data > 1:
            each = _link("all_gather", values) + _link("reduce_scatter", values)
            return (self.num_layers - 1) * each
        logits = _link("all_gather", num_seqs * self.model.vocab_size)
        return (2 * self.num_layers + 1) * _link("all_reduce", values) + logits


def _link(collective: str, num_values: int) -> float:
    return float(np.interp(num_values, _LINK_VALUES, _LINK_MICROSECONDS[collective])) / 1e3


def gpu_milliseconds(step: Callable[[], object]) -> float:
    with compiling_only():
        step()
    return time_graph([step]) / 1e3


def measure(
    hf_config: dict[str, Any],
    streams: list[int],
    context: int,
    device: torch.device,
    timer: Callable[[Callable[[], object]], float] = gpu_milliseconds,
) -> list[Row]:
    """Time decode steps with so many `streams`, and the prefill of one prompt for each GPU."""
    cases = {f"decode x{n}": (n, 1) for n in streams} | {"prefill": (NUM_GPUS, context)}
    rows = []
    for split, mesh in SPLITS.items():
        share = RankShare(hf_config, mesh, device)
        for case, (num_seqs, query_len) in cases.items():
            with share.ranks.without_collectives():
                rank_ms = timer(share.step(num_seqs, query_len, context))
            link_ms = share.link_milliseconds(num_seqs, query_len)
            rate = 1e3 * num_seqs * query_len / (rank_ms + link_ms)
            row = {"split": split, "case": case, "rank_ms": rank_ms, "link_ms": link_ms}
            rows.append(row | {"projected_tokens_per_s": rate})
            print(f"| {split} | {case} | {rank_ms:.1f} | {link_ms:.1f} | {rate:,.0f} |", flush=True)
        del share
        torch.cuda.empty_cache()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64, 256, 1024])
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    print("| Split | Step | One rank, ms | Links, ms | Projected tokens a second |")
    print("|---|---|--:|--:|--:|")
    rows = measure(KIMI_K2_5, args.streams, args.context, torch.device("cuda", 0))
    write_json(args.json, {"gpu": torch.cuda.get_device_name(), "rows": rows})


if __name__ == "__main__":
    main()
