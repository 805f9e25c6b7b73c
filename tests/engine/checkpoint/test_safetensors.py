import pytest
import torch
from safetensors.torch import save_file

from nibble.engine.checkpoint import safetensors
from tests.support import DEVICE

ALL = slice(None)


@pytest.mark.parametrize("chunk_bytes", [1, 200, 1 << 20])  # a row, some rows, a whole tensor
@pytest.mark.parametrize("staged_bytes", [1, 2000])
@pytest.mark.parametrize("cut", [(ALL, ALL), (slice(3, 20), ALL), (slice(1, 22), slice(2, 5))])
def test_any_slice_arrives_whole_however_it_is_split_among_threads_and_buffers(
    tmp_path, monkeypatch, chunk_bytes, staged_bytes, cut
):
    monkeypatch.setattr(safetensors, "_CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(safetensors, "_STAGING_BYTES", staged_bytes)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    values = torch.randn(5, 23, 7)
    tensors = [(f"t{i}", value.clone()) for i, value in enumerate(values)]
    save_file(dict(tensors[::2]), tmp_path / "a.safetensors")
    save_file(dict(tensors[1::2]), tmp_path / "b.safetensors")
    entries = [safetensors.Checkpoint(tmp_path).entry(name) for name, _ in tensors]
    expected = values[:, *cut]
    assert safetensors.read(entries, *cut, DEVICE).cpu().equal(expected)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # takes a GPU's way without one
    assert safetensors.read(entries, *cut, DEVICE).cpu().equal(expected)
