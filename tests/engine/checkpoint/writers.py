"""Random matrices as each exporter stores them, with their exact values.

Written from the formats' definitions, with no code in common with the readers.
"""

import json
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import save_file

from nibble.engine.checkpoint.config_json import read_config
from nibble.engine.checkpoint.weights import open_weights
from nibble.engine.config import EngineConfig
from tests.support import DEVICE

EXPERTS = "model.layers.0.mlp.experts"
NAMES = ("gate_proj", "up_proj", "down_proj")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = torch.float8_e4m3fn


def pack(fields, bits, order=None):
    """Unsigned fields [..., n] into words, as int64."""
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % (32 // bits)))
    fields = fields.unflatten(-1, (-1, 32 // bits))
    fields = fields if order is None else fields[..., order]
    return (fields << torch.arange(0, 32, bits)).sum(-1)


def fp4(n, k):
    codes = torch.randint(16, (n, k))
    values = E2M1[codes % 8] * (1 - codes // 8 * 2)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), values


def plain(n, k):
    weight = torch.randn(n, k).bfloat16()
    return {"weight": weight}, weight.float()


def nvfp4(n, k, compressed=False):
    codes, values = fp4(n, k)
    scales, outer = (torch.rand(n, k // 16) * 400).to(FP8), 2.0 ** -torch.randint(8, 14, ())
    exact = values * scales.float().repeat_interleave(16, 1) * outer
    if compressed:
        tensors = {"weight_packed": codes, "weight_global_scale": 1 / outer[None]}
        tensors["input_global_scale"] = torch.tensor([4.0])
    else:
        tensors = {"weight": codes, "weight_scale_2": outer, "input_scale": torch.tensor(0.25)}
    return tensors | {"weight_scale": scales}, exact


def mxfp4(n, k, name="weight"):
    codes, values = fp4(n, k)
    scales = torch.randint(118, 128, (n, k // 32))
    exact = values * (2.0 ** (scales - 127)).repeat_interleave(32, 1)
    return {name: codes, "weight_scale": scales.byte()}, exact


def fp8(n, k, block=None, name="weight_scale"):
    """`block` is the rows and columns of one scale; None is everything."""
    codes, (rows, columns) = torch.randn(n, k).to(FP8), block or (n, k)
    scales = torch.rand(-(-n // rows), -(-k // columns)) + 0.1
    wide = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
    return {"weight": codes, name: scales if block else scales[0, 0]}, codes.float() * wide


def integers(n, k, bits, group, symmetric, scattered):
    index = torch.arange(k) // (group if group > 0 else k)
    count = int(index.max()) + 1
    index = index[torch.randperm(k)] if scattered else index
    codes, scales = torch.randint(2**bits, (n, k)), (torch.rand(n, count) + 0.1).half()
    zeros = torch.randint(2**bits, (n, count))
    zeros[::3] = 0  # the value that GPTQ v1 stores by borrowing from the next field
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    return codes, scales, zeros, index.int(), (codes - zeros[:, index]) * scales[:, index].float()


def compressed_integers(n, k, bits, group, symmetric=True, scattered=False):
    codes, scales, zeros, index, exact = integers(n, k, bits, group, symmetric, scattered)
    tensors = {"weight_packed": pack(codes, bits).int(), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor([n, k])
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, bits).int().T
    return tensors | ({"weight_g_idx": index} if scattered else {}), exact


def unpacked_int8(n, k):
    codes, scales, zeros, _, exact = integers(n, k, 8, -1, False, False)
    signed = {"weight": (codes - 128).char(), "weight_zero_point": (zeros - 128).char()}
    return signed | {"weight_scale": scales}, exact


def gptq(n, k, bits, group, symmetric=False, scattered=False, v2=False):
    codes, scales, zeros, index, exact = integers(n, k, bits, group, symmetric, scattered)
    ones = 0 if v2 else int(pack(torch.ones(32 // bits).long(), bits))
    tensors = {"qweight": pack(codes, bits).int().T, "qzeros": (pack(zeros.T, bits) - ones).int()}
    return tensors | {"scales": scales.T, "g_idx": index}, exact


def awq(n, k, group):
    codes, scales, zeros, _, exact = integers(n, k, 4, group, False, False)
    words = partial(pack, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {
        "qweight": words(codes.T).int(),
        "qzeros": words(zeros.T).int(),
        "scales": scales.T,
    }, exact


def compressed_config(kind, bits, strategy, inputs=None, **weights):
    weights |= {"type": kind, "num_bits": bits, "strategy": strategy}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def gptq_config(bits, group, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False} | more


@dataclass(frozen=True)
class Export:
    write: object  # (n, k) to a module's tensors and their values
    config: dict | None
    scheme: str


_QUARK = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0", "is_dynamic": True}
EXPORTS = {
    "plain": Export(plain, None, "plain w16a16"),
    "modelopt-nvfp4": Export(
        nvfp4, {"quant_library": "modelopt", "quant_algo": "NVFP4"}, "nvfp4 w4a4"
    ),
    "modelopt-w4a16": Export(
        nvfp4, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, "nvfp4 w4a16"
    ),
    "modelopt-fp8": Export(fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8 w8a16"),
    "ct-nvfp4": Export(
        partial(nvfp4, compressed=True),
        compressed_config(
            "float", 4, "tensor_group", {"num_bits": 4, "dynamic": "local"}, group_size=16
        ),
        "nvfp4 w4a4",
    ),
    "ct-mxfp4": Export(
        partial(mxfp4, name="weight_packed"),
        compressed_config("float", 4, "group", group_size=32),
        "mxfp4 w4a16",
    ),
    "ct-int4": Export(
        partial(compressed_integers, bits=4, group=32),
        compressed_config("int", 4, "group", group_size=32),
        "int4 w4a16",
    ),
    "ct-int4-asymmetric-act-order": Export(
        partial(compressed_integers, bits=4, group=32, symmetric=False, scattered=True),
        compressed_config("int", 4, "group", group_size=32, symmetric=False, actorder="group"),
        "int4 w4a16",
    ),
    "ct-int8-asymmetric-channel": Export(
        partial(compressed_integers, bits=8, group=-1, symmetric=False),
        compressed_config("int", 8, "channel", symmetric=False),
        "int8 w8a16",
    ),
    "ct-w8a8": Export(
        unpacked_int8,
        compressed_config("int", 8, "channel", {"num_bits": 8, "dynamic": True}, symmetric=False),
        "int8 w8a8",
    ),
    "ct-fp8-tensor": Export(fp8, compressed_config("float", 8, "tensor"), "fp8 w8a16"),
    "ct-fp8-channel": Export(
        lambda n, k: fp8(n, k, (1, k)),
        compressed_config("float", 8, "channel", {"num_bits": 8, "dynamic": True}),
        "fp8 w8a8",
    ),
    "ct-fp8-block": Export(
        partial(fp8, block=(16, 64)),
        compressed_config("float", 8, "block", block_structure=[16, 64]),
        "fp8 w8a16",
    ),
    "block-fp8": Export(
        partial(fp8, block=(128, 128), name="weight_scale_inv"),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        "fp8 w8a8",
    ),
    "quark-mxfp4": Export(
        mxfp4,
        {
            "quant_method": "quark",
            "global_quant_config": {"weight": _QUARK, "input_tensors": _QUARK},
        },
        "mxfp4 w4a4",
    ),
    "gptq-int4": Export(partial(gptq, bits=4, group=32), gptq_config(4, 32), "int4 w4a16"),
    "gptq-int4-symmetric": Export(
        partial(gptq, bits=4, group=32, symmetric=True), gptq_config(4, 32, sym=True), "int4 w4a16"
    ),
    "gptq-int4-one-group": Export(
        partial(gptq, bits=4, group=-1), gptq_config(4, -1, desc_act=True), "int4 w4a16"
    ),
    "gptq-int8-short-group": Export(
        partial(gptq, bits=8, group=64), gptq_config(8, 64), "int8 w8a16"
    ),
    "gptq-v2-act-order": Export(
        partial(gptq, bits=4, group=32, scattered=True, v2=True),
        gptq_config(4, 32, desc_act=True, checkpoint_format="gptq_v2"),
        "int4 w4a16",
    ),
    "awq": Export(
        partial(awq, group=32), {"quant_method": "awq", "bits": 4, "group_size": 32}, "int4 w4a16"
    ),
}


def named(module, tensors):
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def expert_tensors(write, count, hidden, width):
    """A layer's tensors, and the exact gate, up and down as [E, N, K]."""
    tensors, exact = {}, []
    for name, shape in zip(NAMES, [(width, hidden)] * 2 + [(hidden, width)], strict=True):
        made = [write(*shape) for _ in range(count)]
        exact.append(torch.stack([values for _, values in made]))
        for expert, (stored, _) in enumerate(made):
            tensors |= named(f"{EXPERTS}.{expert}.{name}", stored)
    return tensors, exact


def save(folder, tensors, quantization=None, file="model.safetensors", **config):
    folder.mkdir(exist_ok=True)
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / file)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def open_folder(folder, device=DEVICE, dtype=torch.float32, **options):
    config = EngineConfig(str(folder), **options)
    return open_weights(config, folder, read_config(folder), dtype, device)


def values(weight):
    return weight.dequantize().cpu()
