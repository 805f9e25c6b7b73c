"""`nibble quantize`: writes a compressed-tensors copy of a model with quantized experts."""

import json
import logging
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from nibble.engine.checkpoint import hub
from nibble.engine.checkpoint.config_json import read_config, read_json
from nibble.engine.checkpoint.experts import Projection, ProjectionNames, find_experts
from nibble.engine.checkpoint.file_weights import (
    checked_amax,
    checked_group_size,
    read_bias,
    read_plain,
)
from nibble.engine.checkpoint.files import INDEX_FILE, SINGLE_FILE
from nibble.engine.checkpoint.header import DTYPES
from nibble.engine.checkpoint.methods.compressed_tensors import EXPORT_VERSION
from nibble.engine.checkpoint.module_group import ModuleGroup
from nibble.engine.checkpoint.quant_config import QuantConfig
from nibble.engine.checkpoint.quant_methods import read_quant_config
from nibble.engine.checkpoint.safetensors import Checkpoint, read
from nibble.engine.errors import CheckpointError, ConfigError
from nibble.engine.launcher.signals import cleanup_on_signal, signals_deferred
from nibble.engine.layers.architecture import NUMBERED_PROJECTIONS
from nibble.kernels.gemm.quantize import GROUP_SIZES, quantize
from nibble.kernels.weight import Format, QuantWeight

logger = logging.getLogger(__name__)

SHARD_BYTES = 2 << 30
_DENSE = re.compile(r"(.+\.(?:mlp|mixer))\.down_proj\.weight")
_EXPERT = re.compile(r"(.+)\.(?:experts\.(\d+)?|(?:in|out)put_linear\.|(?<=\.moe\.)up_proj\.)")
_STAGING = ".nibble-partial-"


@dataclass(frozen=True)
class _Matrix:
    """One unquantized projection of one MLP, and the module name that it is written under."""

    name: str
    source: ModuleGroup
    projection: Projection
    n: int


def quantize_checkpoint(
    model: str,
    out: str | Path,
    format: str,
    revision: str | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Quantize the routed experts or, in a model without any, the MLPs."""
    if format not in GROUP_SIZES:
        raise ConfigError(f"--format {format!r} is unknown; use one of {', '.join(GROUP_SIZES)}")
    target, out = Format(format), Path(os.path.expanduser(out))
    if out.exists() and not (out.is_dir() and all(p.match(f"{_STAGING}*") for p in out.iterdir())):
        raise ConfigError(f"{out} already exists; give a new or empty folder")
    folder = hub.locate(model, revision=revision, weights=False)
    hf_config = read_config(folder)
    if (quant_config := read_quant_config(folder, hf_config)).schemes:
        raise CheckpointError(
            f"{model} is already quantized ({quant_config.method}); give the original"
        )
    folder = hub.locate(model, revision=revision, weights=True)
    checkpoint = Checkpoint(folder)
    mlps = _find_mlps(checkpoint, hf_config)
    if not mlps:
        raise CheckpointError(f"{model} has no experts or MLPs under names that Nibble knows")
    sizes = {m.name: checked_group_size(m.source, target) for mlp in mlps for m in mlp}
    replaced = {e.name for mlp in mlps for m in mlp for e in m.source.tensors.values()}
    kept = [name for name, entry in checkpoint.entries.items() if entry.name not in replaced]
    plain = [
        name.removesuffix(".weight") for name in kept if len(checkpoint.entries[name].shape) == 2
    ]
    config = read_json(folder / "config.json")
    config["quantization_config"] = _describe(target, sizes, sorted({*plain, "lm_head"}))
    try:
        with _staged(out) as staging:
            total = _write_shards(staging, _tensors(checkpoint, kept, mlps, target), shard_bytes)
            _copy_small_files(folder, staging)
            (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot write {out}: {error}") from None
    logger.info("Wrote %s: %d matrices in %s, %.2f GiB", out, len(sizes), target, total / 2**30)


def _find_mlps(checkpoint: Checkpoint, hf_config: Mapping[str, Any]) -> list[list[_Matrix]]:
    """The matrices of each MLP. Fused experts are split, as compressed-tensors expects."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    hidden = hf_config.get("moe_latent_size") or hf_config.get("hidden_size")
    gate = None if hf_config.get("model_type") == "nemotron_h" else "gate_proj"
    usual = gate, "up_proj", "down_proj"
    if not isinstance(hidden, int) or hidden < 1:
        raise CheckpointError("config.json must give a positive hidden_size")

    def mlp(parent: str, names: ProjectionNames, found: Sequence[Any], index: int) -> list[_Matrix]:
        def module_group(projection: Projection, n: int, k: int) -> ModuleGroup:
            rows = n if projection.half is None else 2 * n
            return ModuleGroup(
                [projection.modules[index]], rows, k, checkpoint, QuantConfig(""), device
            )

        width = math.prod(module_group(found[2], 0, 0).entry("weight").shape) // hidden
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return [
            _Matrix(f"{parent}.{name}", module_group(projection, n, k), projection, n)
            for name, projection, (n, k) in zip(names, found, shapes, strict=True)
            if name
        ]

    counts: dict[str, int] = {}
    for name, entry in checkpoint.entries.items():
        if (match := _EXPERT.match(name)) and entry.shape:
            prefix = f"{match[1]}.experts"
            count = int(match[2]) + 1 if match[2] else entry.shape[0]
            counts[prefix] = max(counts.get(prefix, 0), count)
    mlps = []
    for prefix, count in counts.items():
        names = NUMBERED_PROJECTIONS if checkpoint.module(f"{prefix}.0.w2").tensors else usual
        found = find_experts(checkpoint, prefix, names, count, str(hf_config.get("model_type")))
        mlps += [mlp(f"{prefix}.{e}", names, found, e) for e in range(count)]
    for name in () if counts else checkpoint.entries:
        if match := _DENSE.fullmatch(name):
            dense = [Projection([checkpoint.module(f"{match[1]}.{last}")]) for last in usual]
            mlps.append(mlp(match[1], usual, dense, 0))
    return mlps


def _tensors(
    checkpoint: Checkpoint, kept: Sequence[str], mlps: Sequence[list[_Matrix]], format: Format
) -> Iterator[dict[str, Tensor]]:
    """Yield the output's tensors, in sets that must stay together in one file."""
    for name in kept:
        if (entry := checkpoint.entries[name]).dtype not in DTYPES:
            raise entry.error(f"has dtype {entry.dtype}, which Nibble does not read")
        yield {name: read([entry])[0]}
    for mlp in tqdm(mlps, "Quantizing", unit="MLP", disable=None):
        values = [
            read_plain(m.source, m.projection, m.n, slice(0, m.n), slice(0, m.source.k))
            for m in mlp
        ]
        *inner, down = (checked_amax(m.source, v) for m, v in zip(mlp, values, strict=True))
        both = torch.stack(inner).amax(0)  # vLLM needs gate and up to have one global scale
        piece: dict[str, Tensor] = {}
        for matrix, stored, amax in zip(mlp, values, [both] * len(inner) + [down], strict=True):
            tensors = _pack(quantize(stored, format, largest=amax).expert(0).to("cpu"))
            if "bias" in matrix.source.tensors:
                rows = slice(0, matrix.n)
                tensors["bias"] = read_bias(matrix.source, matrix.projection, matrix.n, rows)[0]
            piece |= {f"{matrix.name}.{name}": tensor for name, tensor in tensors.items()}
        yield piece


def _pack(weight: QuantWeight) -> dict[str, Tensor]:
    """A quantized matrix as the tensors that compressed-tensors stores."""
    assert weight.scales is not None
    tensors = {"weight_packed": weight.codes, "weight_scale": weight.scales}
    if weight.global_scale is not None:
        tensors["weight_global_scale"] = 1 / weight.global_scale.view(1)
    if not weight.format.is_fp4:
        words = F.pad(weight.codes, (0, -weight.codes.shape[1] % 4)).view(torch.int32)
        tensors |= {"weight_packed": words, "weight_shape": torch.tensor([weight.n, weight.k])}
    return tensors


def _describe(format: Format, sizes: Mapping[str, int], plain: list[str]) -> dict[str, Any]:
    """Build the quantization_config, given each quantized module's group size."""
    layout = f"{format}-pack-quantized" if format.is_fp4 else "pack-quantized"
    weights = {
        "num_bits": format.bits,
        "type": "float" if format.is_fp4 else "int",
        "symmetric": True,
        "dynamic": False,
        "strategy": "tensor_group" if format is Format.NVFP4 else "group",
    }
    if format.is_fp4:
        weights["scale_dtype"] = "torch.uint8" if format is Format.MXFP4 else "torch.float8_e4m3fn"
    groups: dict[str, Any] = {}
    for size in sorted(set(sizes.values())):
        modules = [name for name in sizes if sizes[name] == size]
        patterns = {re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(name)) for name in modules}
        groups[f"group_{len(groups)}"] = {
            "targets": ["Linear"]
            if len(modules) == len(sizes)
            else [f"re:{p}$" for p in sorted(patterns)],
            "format": layout,
            "weights": weights | {"group_size": size},
            "input_activations": None,
        }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": groups,
        "ignore": plain,
        "nibble_format_version": EXPORT_VERSION,
    }


def _write_shards(folder: Path, pieces: Iterator[dict[str, Tensor]], limit: int) -> int:
    """Write the safetensors files and their index, and return the bytes of all tensors."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = saved = 0

    def save() -> None:
        save_file(pending, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for piece in pieces:
        size = sum(tensor.nbytes for tensor in piece.values())
        if pending and total - saved + size > limit:
            save()
            saved = total
        pending |= piece
        total += size
    save()
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = (
            f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE_FILE
        )
        # safetensors writes files that only their owner can read.
        (folder / str(number)).rename(folder / file).chmod(folder.stat().st_mode & 0o666)
        files |= dict.fromkeys(names, file)
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
    return total


def _copy_small_files(source: Path, target: Path) -> None:
    for path in source.iterdir():
        wanted = any(map(path.match, (*hub.SMALL_FILES, "LICENSE*")))
        stale = path.name in ("config.json", "hf_quant_config.json") or path.match("*.index.json")
        if wanted and not stale and path.is_file():
            shutil.copyfile(path, target / path.name)


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Provide a hidden folder whose files appear as `out` only once all are written."""
    # A folder that exists may be a mount point, which cannot be replaced or moved into.
    in_place = out.exists()
    staging = (out if in_place else out.parent) / f"{_STAGING}{secrets.token_hex(4)}"

    def discard() -> None:
        # On a signal another thread is still writing. Once the folder is renamed, it adds no file.
        with suppress(OSError):
            shutil.rmtree(staging.rename(f"{staging}-discarded"), ignore_errors=True)

    with cleanup_on_signal(discard):
        try:
            with signals_deferred():
                staging.mkdir(parents=True)
            yield staging
            with signals_deferred():
                if in_place:
                    for path in sorted(staging.iterdir(), key=lambda p: p.name == "config.json"):
                        path.rename(out / path.name)
                else:
                    staging.rename(out)
        finally:
            with signals_deferred():
                shutil.rmtree(staging, ignore_errors=True)
