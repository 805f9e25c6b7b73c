"""Stands in for AITER 0.1.20.post1: its signatures, layouts and rounding, in plain torch.

Where the real library would silently compute something else, this one refuses or does the same.
"""

import enum
import sys
from types import ModuleType

import torch
import torch.nn.functional as F

from nibble.kernels.weight import E2M1_VALUES, Format, QuantWeight

ActivationType = enum.Enum("ActivationType", "Silu Gelu Swiglu")
QuantType = enum.Enum("QuantType", "No per_Tensor per_Token per_1x32 per_1x128")


def install(monkeypatch, **replaced):
    """Makes `import aiter` find this, with any of its functions replaced."""
    contents = {
        "aiter": {
            "ActivationType": ActivationType,
            "QuantType": QuantType,
            "__version__": "0.1.20",
        },
        "aiter.fused_moe": {"fused_moe": fused_moe},
        "aiter.ops.shuffle": {"shuffle_weight": shuffle_weight},
        "aiter.utility.fp4_utils": {"e8m0_shuffle": e8m0_shuffle},
    }
    for name, members in contents.items():
        module = ModuleType(name)
        vars(module).update({key: replaced.get(key, value) for key, value in members.items()})
        monkeypatch.setitem(sys.modules, name, module)


def _code_places(rows, columns):
    """Tiles of 16 rows by 16 bytes follow each other along the rows."""
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    return row // 16 * 16 * columns + column // 16 * 256 + row % 16 * 16 + column % 16


def _scale_places(rows, columns):
    """Tiles of 32 rows by 8 scales; 4 bytes hold two rows, 16 apart, by two scales, 4 apart."""
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    within = column % 4 * 64 + row % 16 * 4 + column % 8 // 4 * 2 + row % 32 // 16
    return row // 32 * 32 * columns + column // 8 * 256 + within


def _moved(tensor, places, back=False):
    flat = tensor.view(torch.uint8).flatten()
    places = places(len(flat) // tensor.shape[-1], tensor.shape[-1]).flatten().to(flat.device)
    return flat[places if back else places.argsort()].view(tensor.shape)


def shuffle_weight(x, layout=(16, 16)):
    assert layout == (16, 16)
    assert (x.shape[-2] % 16, x.shape[-1] % 32) == (0, 0)
    shuffled = _moved(x, _code_places).view(x.dtype)
    shuffled.is_shuffled = True
    return shuffled


def e8m0_shuffle(scale):
    rows, columns = scale.shape
    padded = F.pad(scale.view(torch.uint8), (0, -columns % 8, 0, -rows % 256), value=255)  # stale
    return _moved(padded, _scale_places).view(scale.dtype)


def _matrices(codes, scales):
    assert codes.dtype == torch.float4_e2m1fn_x2, "the dtype is what says FP4 activations"
    assert codes.is_contiguous()
    assert scales.dtype == torch.float8_e8m0fnu
    experts, n, half_k = codes.shape
    assert half_k % 64 == 0, "K comes in tiles of 128"
    if getattr(codes, "is_shuffled", False):
        codes = _moved(codes, _code_places, back=True)
    scales = _moved(scales, _scale_places, back=True).view(experts, n, -1)
    assert not (scales == 255).any(), "a scale is stale"
    scales = scales[..., : half_k // 16]
    return QuantWeight(Format.MXFP4, codes.view(torch.uint8), scales, 32).dequantize()


def round_up(x):
    """Each group's scale is the least power of two with which nothing is clipped."""
    groups = x.float().unflatten(1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 6).clamp(min=2.0**-126).log2().ceil().exp2()
    values = groups.new_tensor(E2M1_VALUES)
    nearest = ((groups / scales)[..., None] - values).abs().argmin(-1)
    return (values[nearest] * scales).flatten(1)


def fused_moe(
    hidden_states,
    w1,
    w2,
    topk_weight,
    topk_ids,
    expert_mask=None,
    activation=ActivationType.Silu,
    quant_type=QuantType.No,
    doweight_stage1=False,
    w1_scale=None,
    w2_scale=None,
    *,
    dtype=None,
    rounding=round_up,  # the tests' own
):
    assert (activation, quant_type) == (ActivationType.Silu, QuantType.per_1x32)
    assert not doweight_stage1
    assert (dtype or hidden_states.dtype) in (torch.float16, torch.bfloat16)
    assert (topk_ids.dtype, topk_weight.dtype) == (torch.int32, torch.float32)
    assert all(tensor.is_contiguous() for tensor in (hidden_states, topk_ids, topk_weight))
    first, second = _matrices(w1, w1_scale), _matrices(w2, w2_scale)
    assert first.shape[1:] == (2 * second.shape[2], hidden_states.shape[1])
    assert hidden_states.shape[1] % 256 == 0, "the first stage has tiles of 256 only"
    local = range(len(first))
    if expert_mask is not None:
        assert expert_mask.dtype == torch.int32
        assert not expert_mask[topk_ids[:, -1]].any(), "with a mask, the last route is idle"
        local = expert_mask.nonzero().flatten().tolist()
    assert topk_ids.max() < len(first if expert_mask is None else expert_mask)
    out = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert, gate_and_up, down in zip(local, first, second, strict=True):
        tokens, choices = torch.where(topk_ids == expert)
        gate, up = (rounding(hidden_states[tokens]) @ gate_and_up.T).chunk(2, dim=1)
        inner = rounding((F.silu(gate) * up).to(hidden_states.dtype))
        out[tokens] += inner @ down.T * topk_weight[tokens, choices, None]
    return out.to(dtype or hidden_states.dtype)
