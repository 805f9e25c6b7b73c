"""The zeros of an unfinished download are reported with their file, and intended zeros are not."""

import os
import shutil
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.checkpoint.header import read_header
from nibble.engine.errors import CheckpointError
from nibble.engine.tools.quantize import quantize_checkpoint
from tests.engine.checkpoint.writers import (
    EXPERTS,
    EXPORTS,
    NAMES,
    expert_tensors,
    open_folder,
    save,
)
from tests.engine.forward import load, on_ranks
from tests.support import shared

ALL = slice(None)
FILE = "model.safetensors"


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("intact"))


@pytest.fixture
def model(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "model")


def write_zeros(path, start, stop):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(stop - start))


def reports(caplog, path):
    return [line for line in caplog.messages if line.startswith(f"{path} looks damaged")]


@pytest.mark.parametrize("sparse", [False, True], ids=["written", "sparse"])
def test_a_file_whose_second_half_is_zeros_is_named_once(model, caplog, sparse):
    size = (path := model / FILE).stat().st_size
    if sparse:
        os.truncate(path, size // 2)
        os.truncate(path, size)
    else:
        write_zeros(path, size // 2, size)
    load(model)
    (report,) = reports(caplog, path)
    assert "Download or copy the file again" in report
    quantize_checkpoint(str(model), model.parent / "out", "int8")
    assert len(reports(caplog, path)) == 2


def test_zeros_from_exactly_the_start_of_a_tensor_are_a_hole_too(model, caplog):
    entries = read_header(path := model / FILE)
    write_zeros(path, entries[len(entries) // 2].offset, path.stat().st_size)
    load(model)
    assert reports(caplog, path)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_hole_in_the_middle_is_named_in_every_format(tmp_path, caplog, name):
    tensors, _ = expert_tensors(EXPORTS[name].write, 4, 160, 256)
    path = save(tmp_path, tensors, EXPORTS[name].config) / FILE
    start = path.stat().st_size // 2 // 4096 * 4096
    write_zeros(path, start, start + 65536)
    open_folder(tmp_path).experts(EXPERTS, NAMES, 4, 160, 256, range(4), ALL)
    assert reports(caplog, path)


@pytest.mark.parametrize("columns", [ALL, slice(768, 1024)], ids=["whole", "column-shard"])
def test_a_hole_within_one_large_matrix_is_named_by_whoever_reads_it(tmp_path, caplog, columns):
    path = save(tmp_path, {"lm_head.weight": torch.randn(2048, 1024)}) / FILE
    write_zeros(path, 6 << 20, (6 << 20) + 65536)
    open_folder(tmp_path).linear("lm_head", 2048, 1024, slice(0, 1024), columns)
    assert not reports(caplog, path)
    open_folder(tmp_path).linear("lm_head", 2048, 1024, slice(1024, 2048), columns)
    assert "in lm_head.weight." in reports(caplog, path)[0]


def test_a_hole_that_only_the_last_rank_reads_is_named(model, caplog):
    path = model / FILE
    entry = next(e for e in read_header(path) if e.name == f"{EXPERTS}.3.up_proj.weight")
    write_zeros(path, entry.offset + 100, entry.offset + 10_000)
    on_ranks(2, lambda ranks: load(model, ranks=ranks, enable_expert_parallel=True))
    assert len(reports(caplog, path)) == 1


def test_padding_and_pruning_are_no_holes(model, caplog):
    tensors = load_file(model / FILE)
    tensors["lm_head.weight"][200:] = 0  # and the next tensor in the file begins with zeros
    tensors["model.embed_tokens.weight"][:1] = 0
    tensors["model.embed_tokens.weight"][100:180] = 0
    for name, tensor in tensors.items():
        if ".layers.0." in name and ("experts.1." in name or "experts.2." in name):
            tensor.zero_()
        elif ".layers.1.mlp.experts." in name:
            tensor[40:] = tensor[:, 56:] = 0
        elif "norm" in name or name == "model.layers.1.self_attn.o_proj.weight":
            tensor.zero_()
    save_file(tensors, model / FILE)
    load(model)
    assert not reports(caplog, model / FILE)


def test_biases_and_zero_points_may_be_zero(tmp_path, caplog):
    export = EXPORTS["awq"]
    tensors, _ = expert_tensors(export.write, 2, 1024, 1024)
    for name in [name for name in tensors if name.endswith("qzeros")]:
        tensors[name].zero_()
        tensors[name.replace("qzeros", "bias")] = torch.zeros(1024)
    save(tmp_path, tensors, export.config)
    open_folder(tmp_path).experts(EXPERTS, NAMES, 2, 1024, 1024, range(2), ALL)
    assert not reports(caplog, tmp_path / FILE)


@pytest.mark.slow
def test_real_exports_are_reported_only_once_they_are_cut(tmp_path, caplog):
    for source in shared("checkpoints").iterdir():
        folder = shutil.copytree(source, tmp_path / source.name, copy_function=shutil.copyfile)
        load(folder)
        assert "looks damaged" not in caplog.text, source.name
        size = (path := min(folder.glob("model*.safetensors"))).stat().st_size
        write_zeros(path, size // 2, size)
        with suppress(CheckpointError):  # a scale of zero may also stop the load
            load(folder)
        assert reports(caplog, path), source.name
        caplog.clear()
