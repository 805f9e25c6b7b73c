"""Measures what block-FP8 weights, and then FP8 activations, cost Granite in perplexity.

    python -m benchmarks.engine.fp8_activations [TEXT_FILE] [--tokens N] [--json FILE]

It writes a temporary copy whose attention projections and experts are FP8 in blocks of 128 x 128,
and scores it on the reference kernels, with and without --emulate-activations. The text and the
standard error are as in perplexity.py.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.engine.perplexity import compare, parse_args, score
from benchmarks.lib.common import write_json
from nibble.engine.checkpoint import hub

BLOCK = 128


def projections(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The matrices to quantize in one of Granite's tensors, by module. Its experts are stacked."""
    parent, kind = name.removesuffix(".weight").rpartition(".")[::2]
    parts = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}.get(kind)
    if parts:
        for expert, matrices in enumerate(tensor):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                yield f"{parent}.experts.{expert}.{part}", matrix
    elif kind.endswith("_proj"):
        yield f"{parent}.{kind}", tensor


def write_block_fp8(source: Path, target: Path) -> None:
    tensors = {}
    for path in source.glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            if not (matrices := dict(projections(name, tensor))):
                tensors[name] = tensor
            for module, matrix in matrices.items():
                blocks = matrix.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
                scales = (blocks.abs().amax((1, 3)) / 448).clamp(min=1e-30)
                codes = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn)
                tensors[f"{module}.weight"] = codes.reshape(matrix.shape)
                tensors[f"{module}.weight_scale_inv"] = scales
    save_file(tensors, target / "model.safetensors")
    for path in source.iterdir():
        if "safetensors" not in path.name and path.is_file():
            shutil.copyfile(path, target / path.name)
    config = json.loads((source / "config.json").read_bytes())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
    }
    (target / "config.json").write_text(json.dumps(config))


def main() -> None:
    args = parse_args(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        write_block_fp8(hub.locate(args.model, weights=True), Path(folder))
        w8a16 = score(folder, args, moe_backend="reference")
        w8a8 = score(folder, args, moe_backend="reference", emulate_activations=True)
    original = score(args.model, args, moe_backend="reference")
    runs = {"original": original, "w8a16": w8a16, "w8a8": w8a8}
    report = {f"perplexity_{name}": float(np.exp(run.mean())) for name, run in runs.items()}
    for name, pair in {"weights": (original, w8a16), "activations": (w8a16, w8a8)}.items():
        report |= {f"{name}_{key}": value for key, value in compare(*pair).items()}
    write_json(args.json, report)
    for name, value in report.items():
        print(f"{name:36} {value:.5g}")


if __name__ == "__main__":
    main()
