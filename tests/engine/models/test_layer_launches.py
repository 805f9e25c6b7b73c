"""On a GPU every operation is a launch, so a layer asks for no more than it needs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.kernels.dispatch.backend import Backend
from tests.engine.forward import load, run
from tests.engine.models.published_layouts import LAYOUTS, write

ATTENTION = ["rms_norm", "linear", "attend", "linear"]
GATED_ATTENTION = ["rms_norm", "linear", "attend", "output_gate", "linear"]
MLA = ["rms_norm", "linear", "rms_norm", "linear", "attend_latent", "linear"]
MAMBA = ["rms_norm", "linear", "convolve", "mamba", "gated_norm", "linear"]
DELTA_NET = ["rms_norm", "linear", "convolve", "delta_rule", "gated_norm", "linear"]
MLP = ["rms_norm", "mlp"]
MOE = ["rms_norm", "route", "experts"]
MOE_AND_SHARED = [*MOE, "mlp", "add_shared"]
SANDWICH = ["sandwich_inputs", "mlp", "route", "experts", "sandwich_output"]
OPERATIONS = {*SANDWICH, *GATED_ATTENTION, *MLA, *MAMBA, *DELTA_NET, *MOE_AND_SHARED}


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
    ("family", "expected"),
    [
        ("qwen3_moe", 2 * (ATTENTION + MOE)),
        ("gpt_oss", 2 * (ATTENTION + MOE)),
        ("granitemoe", ["mul_", *2 * (ATTENTION + MOE)]),
        ("llama", 2 * (ATTENTION + MLP)),
        ("qwen2_moe", 2 * (ATTENTION + MOE_AND_SHARED)),  # its shared expert has another width
        ("deepseek_v3", MLA + MLP + MLA + MOE),
        ("nemotron_h", MAMBA + MOE + ATTENTION + MLP + MAMBA),
        ("laguna", GATED_ATTENTION + MLP + GATED_ATTENTION + MOE),
        ("gemma4_text", ["mul_", *2 * (ATTENTION + SANDWICH)]),
        ("qwen3_next", DELTA_NET + MOE + GATED_ATTENTION + MOE + DELTA_NET + MOE),
        ("qwen3_5_moe_text", DELTA_NET + MOE + GATED_ATTENTION + MOE + DELTA_NET + MOE),
    ],
)
def test_a_layer_launches_nothing_but_the_backend_s_operations(
    tmp_path, monkeypatch, family, expected
):
    launches = Launches()
    for name in OPERATIONS:
        wrap = launches.counting if name in ("linear", "mlp", "experts") else launches.counted
        monkeypatch.setattr(Backend, name, wrap(name, getattr(Backend, name)))
    model = load(
        write(tmp_path, family).folder if family in LAYOUTS else tiny_checkpoint(tmp_path, family)
    )
    forward = model.forward

    def watched(*arguments):
        with launches:
            return forward(*arguments)

    model.forward = watched
    run(model, torch.arange(3)[None])
    assert launches.names == ["index_select", *expected, "rms_norm", "linear"]
