"""`nibble quantize` writes what quantizing on load serves, in a form that others read."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.lib.tiny import oracle, oracle_logits, tiny_checkpoint
from nibble.engine.errors import CheckpointError, ConfigError
from nibble.engine.tools import quantize
from nibble.engine.tools.quantize import quantize_checkpoint
from tests.engine.checkpoint.writers import open_folder, values
from tests.engine.forward import load, run
from tests.support import distance

FORMATS = ["nvfp4", "mxfp4", "int4", "int8"]
IDS = torch.arange(3, 43).view(2, 20)
ALL = slice(None)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source"))


def all_tensors(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


@pytest.mark.parametrize(
    ("family", "format"),
    [("qwen3_moe", format) for format in FORMATS]
    + [("granitemoe", "nvfp4"), ("gpt_oss", "mxfp4"), ("mixtral", "int8"), ("deepseek_v3", "int4")]
    + [("nemotron_h", "nvfp4"), ("qwen3_5_moe_text", "int4")],
)
def test_an_export_is_the_model_that_quantizing_on_load_gives(tmp_path, family, format, caplog):
    source, out = tiny_checkpoint(tmp_path / "source", family), tmp_path / "new" / "out"
    quantize_checkpoint(str(source), out, format, shard_bytes=50_000)
    assert len(list(out.glob("*.safetensors"))) > 2
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    logits = run(load(out), IDS)
    assert distance(logits, run(load(source, quantization=format), IDS)) < 1e-5
    assert distance(logits, run(load(source), IDS)) > 1e-4
    assert "unused" not in caplog.text


def test_latent_experts_and_mlps_without_a_gate_are_exported(tmp_path):
    latent = tiny_checkpoint(tmp_path / "latent", "nemotron_h", moe_latent_size=32)
    quantize_checkpoint(str(latent), tmp_path / "a", "int4")
    on_load = run(load(latent, quantization="int4"), IDS)
    assert distance(run(load(tmp_path / "a"), IDS), on_load) < 1e-5
    dense = tiny_checkpoint(tmp_path / "dense", "nemotron_h", hybrid_override_pattern="M-*-M")
    quantize_checkpoint(str(dense), tmp_path / "b", "int8")
    assert 1e-4 < distance(run(load(tmp_path / "b"), IDS), run(load(dense), IDS)) < 0.05


def test_experts_fused_by_transformers_are_exported_one_by_one(tmp_path, source):
    fused = tmp_path / "fused"
    oracle(source).save_pretrained(fused, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in all_tensors(fused)
    quantize_checkpoint(str(fused), tmp_path / "a", "int4")
    quantize_checkpoint(str(source), tmp_path / "b", "int4")
    a, b = (tmp_path / name / "model.safetensors" for name in "ab")
    assert a.read_bytes() == b.read_bytes()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["granitemoe", "llama"])
def test_the_compressed_tensors_library_reads_the_same_weights(tmp_path, family, format):
    converters = pytest.importorskip("compressed_tensors.entrypoints.convert.converters")
    out = tmp_path / "out"
    quantize_checkpoint(str(tiny_checkpoint(tmp_path / "source", family)), out, format)
    packed = [name.rpartition(".")[0] for name in all_tensors(out) if name.endswith("_packed")]
    assert len(packed) == 2 * 3 * (1 if family == "llama" else 4)
    library = converters.CompressedTensorsDequantizer(out, dtype=torch.float32)
    theirs, weights = library.validate(all_tensors(out)), open_folder(out)
    for module in packed:
        expected = theirs[f"{module}.weight"]
        assert distance(values(weights.linear(module, *expected.shape, ALL, ALL)), expected) < 1e-6


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_transformers_runs_an_integer_export(tmp_path, source, format):
    pytest.importorskip("compressed_tensors")
    quantize_checkpoint(str(source), tmp_path, format)
    assert distance(run(load(tmp_path), IDS), oracle_logits(tmp_path, IDS)) < 1e-4


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_export_leaves_nothing(tmp_path, source, monkeypatch, exists):
    out, seen = tmp_path / "out", []
    if exists:
        out.mkdir()

    def fill_the_disk(tensors, path, metadata):
        seen.append(list(tmp_path.rglob("config.json")) + list(out.glob("*.safetensors")))
        if len(seen) == 3:
            raise OSError("No space left on device")
        save_file(tensors, path, metadata)

    monkeypatch.setattr(quantize, "save_file", fill_the_disk)
    with pytest.raises(CheckpointError, match="No space left"):
        quantize_checkpoint(str(source), out, "nvfp4", shard_bytes=50_000)
    assert seen == [[], [], []]  # so a kill at any of these moments leaves no model either
    assert list(tmp_path.rglob("*")) == [out] * exists


def test_nothing_is_overwritten_or_quantized_twice(tmp_path, source):
    with pytest.raises(ConfigError, match="already exists"):
        quantize_checkpoint(str(source), source, "int4")
    quantize_checkpoint(str(source), tmp_path / "once", "int4")
    config = json.loads((tmp_path / "once" / "config.json").read_text())
    assert config["quantization_config"]["nibble_format_version"] == 1
    with pytest.raises(CheckpointError, match="already quantized"):
        quantize_checkpoint(str(tmp_path / "once"), tmp_path / "twice", "nvfp4")
