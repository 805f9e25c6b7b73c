"""Times whole decoder layers in a small decode step, and searches for their GEMMs' best tiles.

    python -m benchmarks.engine.decode_layer MODEL [--tokens N] [--context N] [--search]

With so few tokens, a kernel's prologue overlaps the kernel before it, and both compete for the SMs'
registers. A tile that wins alone can therefore lose in its layer. The search changes one tile
at a time, and prints the winners as configs/tuned/ holds them.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch

from benchmarks.lib.models import MODELS, token_range, write_folder
from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Ranks
from nibble.engine.layers.batch import Batch
from nibble.engine.worker.startup.load_model import load_model
from nibble.kernels.dispatch.probes.attention import step_metadata
from nibble.kernels.dispatch.probes.operation import Random, Step
from nibble.kernels.gemm.dequant.candidates import candidates
from nibble.kernels.gemm.dequant.layers import Gemm
from nibble.kernels.gemm.dequant.tiles import AnyTile, RegisterGemvTile, to_text
from nibble.kernels.runtime.precompile import compiling_only
from nibble.kernels.runtime.timing import time_graph

NUM_LAYERS = 8  # Their weights are several times the size of L2.
PAGE_SIZE = 16
CARVEOUTS = 43, 57  # An H100 then keeps 100 or 132 KiB of shared memory.


class Layers:
    """The first layers of an attention-only model, with random weights, and one decode step."""

    def __init__(self, name: str, num_tokens: int, context: int) -> None:
        overrides = {"num_hidden_layers": NUM_LAYERS, "max_position_embeddings": 131072}
        config = EngineConfig(str(write_folder(name)), load_format="dummy", hf_overrides=overrides)
        self.model = model = load_model(config, Ranks(), torch.device("cuda", 0))
        self.num_tokens, random = num_tokens, Random(model.backend)
        step = Step((1,) * num_tokens, (context,) * num_tokens)
        metadata, num_pages = step_metadata(random, step, PAGE_SIZE)
        specs = model.cache_specs
        caches = {key: random.normal(*s.shape(num_pages, PAGE_SIZE)) for key, s in specs.items()}
        self.batch = Batch(caches, {spec.group: metadata for spec in specs.values()}, None)
        ids = token_range(MODELS[name])
        self.token_ids = [random.ints(ids[start::7][:num_tokens]) for start in range(2)]

    def gemms(self) -> dict[tuple[str, int], list[Gemm]]:
        """The layers' GEMMs, by their key in the tuned tiles and their top-k."""
        found = defaultdict(list)
        for block in self.model.blocks:
            for layer in [*vars(block).values(), *getattr(block, "stacks", [])]:
                for gemm in getattr(layer, "gemms", []):
                    routed = gemm.num_experts > 1
                    top_k = block.router.top_k + block.router.num_shared if routed else 1
                    found[gemm.problem(top_k).key, top_k].append(gemm)
        return found

    def forward(self, which: int = 0) -> torch.Tensor:
        return self.model.forward(self.token_ids[which], self.batch)

    def microseconds(self) -> float:
        return time_graph([partial(self.forward, which) for which in range(2)], 0.01) / NUM_LAYERS


def search(layers: Layers) -> None:
    """Keep each GEMM's fastest tile of `sm90_gemv`, or its present one, in two passes."""

    def use(gemms: list[Gemm], tile: AnyTile | None) -> None:
        for gemm in gemms:
            gemm.forced_tile = tile

    groups, options = layers.gemms(), {}
    with compiling_only():
        for (key, top_k), gemms in groups.items():
            tiles = candidates(gemms[0].problem(top_k), layers.num_tokens)
            tiles = [tile for tile in tiles if isinstance(tile, RegisterGemvTile)]
            tiles += [replace(t, late_pdl=True, early_unpack=t.num_stages <= 4) for t in tiles]
            if gemms[0].num_experts == 1:
                tiles += [replace(t, carveout=percent) for t in tiles for percent in CARVEOUTS]
            options[key] = [gemms[0].tile(layers.num_tokens, top_k), *tiles]
            for tile in [*options[key], None]:
                use(gemms, tile)
                layers.forward()
    for _ in range(2):
        for (key, _), gemms in groups.items():
            times = {}
            for tile in options[key]:
                use(gemms, tile)
                times[tile] = layers.microseconds()
            use(gemms, best := min(times, key=times.__getitem__))
            print(f"{times[best]:6.1f} us  {key}: {to_text(best)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--tokens", type=int, choices=(1, 2, 4), default=1)
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--search", action="store_true")
    args = parser.parse_args()
    layers = Layers(args.model, args.tokens, args.context)
    with compiling_only():
        layers.forward()
    print(f"{layers.microseconds():6.1f} us for each layer", flush=True)
    if args.search:
        search(layers)


if __name__ == "__main__":
    main()
