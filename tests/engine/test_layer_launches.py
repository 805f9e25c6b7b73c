"""On a GPU every operation is a launch, so a layer asks for no more than it needs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nibble.engine.batch import Batch
from nibble.kernels.backend import Backend
from tests.engine.forward import load
from tests.tiny import tiny_checkpoint

MOE_LAYER = ["linear", "attend", "linear", "rms_norm", "route", "experts", "rms_norm"]
DENSE_LAYER = ["linear", "attend", "linear", "rms_norm", "mlp", "rms_norm"]


class Launches(TorchDispatchMode):
    """Lists the calls of the backend, and torch's operations between them other than views."""

    def __init__(self):
        super().__init__()
        self.names, self.in_backend = [], False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not (self.in_backend or function.is_view):
            self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})

    def counted(self, name, operation):
        def call(*args):
            self.names.append(name)
            self.in_backend = True
            result = operation(*args)
            self.in_backend = False
            return result

        call.nbytes = 0
        return call

    def counting(self, name, build):
        return lambda *args: self.counted(name, build(*args))


@pytest.mark.parametrize(
    ("family", "start", "layer"),
    [
        ("qwen3_moe", [], MOE_LAYER),
        ("gpt_oss", [], MOE_LAYER),
        ("granitemoe", ["mul_"], MOE_LAYER),
        ("llama", [], DENSE_LAYER),
    ],
)
def test_a_layer_launches_nothing_but_the_backend_s_operations(
    tmp_path, monkeypatch, family, start, layer
):
    launches = Launches()
    for name in ("linear", "mlp", "experts"):
        monkeypatch.setattr(Backend, name, launches.counting(name, getattr(Backend, name)))
    for name in ("rms_norm", "route"):
        monkeypatch.setattr(Backend, name, launches.counted(name, getattr(Backend, name)))
    monkeypatch.setattr(
        Backend, "attend", launches.counted("attend", lambda _, q, *a: q.flatten(1))
    )
    model = load(tiny_checkpoint(tmp_path, family))
    tokens, batch = torch.arange(3).int(), Batch({spec.window: None for spec in model.cache_specs})
    with launches:
        model.forward(tokens, batch, [None, None])
    assert launches.names == ["index_select", *start, "rms_norm", *layer, *layer]
