"""Random matrices as each exporter stores them, with their exact values.

Written from the formats' definitions, with no code in common with the readers.
"""

import json
from dataclasses import dataclass, replace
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
FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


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


def mxfp8(n, k, name="weight_scale", rows=1, dtype=torch.uint8):
    codes, scales = torch.randn(n, k).to(FP8), torch.randint(110, 128, (-(-n // rows), k // 32))
    wide = (2.0 ** (scales - 127)).repeat_interleave(rows, 0).repeat_interleave(32, 1)[:n]
    return {"weight": codes, name: scales.byte().view(dtype)}, codes.float() * wide


def modelopt_blocks(n, k):
    tensors, exact = fp8(n, k, (128, 128))
    return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, exact


def deepseek_fp4(n, k):
    tensors, exact = mxfp4(n, k)
    codes, scales = tensors["weight"].view(torch.int8), tensors["weight_scale"].view(E8M0)
    return {"weight": codes, "scale": scales}, exact


def quark_nvfp4(n, k):
    tensors, exact = nvfp4(n, k)
    tensors["input_scale_2"] = tensors.pop("input_scale")
    return tensors, exact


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


def int8_groups(n, k):
    codes, scales, _, _, exact = integers(n, k, 8, 32, True, False)
    return {"weight": (codes - 128).char(), "weight_scale": scales}, exact


def gptq(n, k, bits, group, symmetric=False, scattered=False, v2=False):
    codes, scales, zeros, index, exact = integers(n, k, bits, group, symmetric, scattered)
    ones = 0 if v2 else int(pack(torch.ones(32 // bits).long(), bits))
    tensors = {"qweight": pack(codes, bits).int().T, "qzeros": (pack(zeros.T, bits) - ones).int()}
    return tensors | {"scales": scales.T, "g_idx": index}, exact


def awq(n, k, group):
    codes, scales, zeros, _, exact = integers(n, k, 4, group, False, False)
    words = partial(pack, bits=4, order=AWQ_ORDER)
    return {
        "qweight": words(codes.T).int(),
        "qzeros": words(zeros.T).int(),
        "scales": scales.T,
    }, exact


def quark_int4(n, k, group, signed, symmetric=False, order=AWQ_ORDER):
    codes, scales, zeros, _, exact = integers(n, k, 4, group, symmetric, False)

    def words(fields):
        return pack((fields - 8) % 16 if signed else fields, 4, order).int()

    if group > 0:
        stored = words(codes.T), scales.T, words(zeros.T)
    else:
        stored = words(codes), scales[:, 0], words(zeros[:, 0])
    return dict(zip(("weight", "weight_scale", "weight_zero_point"), stored, strict=True)), exact


def quark_int4_of_fp8(n, k):
    tensors, exact = quark_int4(n, k, -1, signed=True, symmetric=True)
    second = {f"{name}_2": tensors.pop(name) for name in ("weight_scale", "weight_zero_point")}
    return tensors | second | {"weight_scale": torch.tensor(0.25)}, exact / 4


def w4afp8(n, k):
    codes, scales, _, _, exact = integers(n, k, 4, 128, True, False)
    low, high = (codes[:, 0::2] - 8) % 16, codes[:, 1::2] - 8
    return {"weight": (low + 16 * high).char(), "weight_scale_inv": scales}, exact


def compressed_config(kind, bits, strategy, inputs=None, **weights):
    weights |= {"type": kind, "num_bits": bits, "strategy": strategy}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def gptq_config(bits, group, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False} | more


def modelopt_config(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | more


def quark_config(weight, inputs=None, **more):
    overall = {"weight": weight, "input_tensors": inputs}
    return {"quant_method": "quark", "global_quant_config": overall} | more


def auto_round_config(packing, bits=4, group=32, **more):
    config = {"quant_method": "auto-round", "packing_format": packing}
    return config | {"bits": bits, "group_size": group} | more


@dataclass(frozen=True)
class Export:
    write: object  # (n, k) to a module's tensors and their values
    config: dict | None
    scheme: str


_QUARK = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0", "is_dynamic": True}
_QUARK_NVFP4 = [
    {"dtype": "fp4", "group_size": 16, "is_dynamic": True},
    {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True, "is_dynamic": False},
]
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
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
        partial(fp8, block=(128, 128), name="weight_scale_inv"), BLOCK_FP8, "fp8 w8a8"
    ),
    "modelopt-fp8-block": Export(modelopt_blocks, modelopt_config("fp8_pb_wo"), "fp8 w8a16"),
    "mxfp8": Export(
        partial(mxfp8, name="weight_scale_inv"),
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        "fp8 w8a8",
    ),
    "deepseek-fp4": Export(deepseek_fp4, BLOCK_FP8 | {"expert_dtype": "fp4"}, "mxfp4 w4a16"),
    "w4afp8": Export(w4afp8, {"quant_method": "w4afp8"}, "int4 w4a16"),
    "quark-mxfp4": Export(mxfp4, quark_config(_QUARK, _QUARK), "mxfp4 w4a4"),
    "quark-nvfp4": Export(quark_nvfp4, quark_config(_QUARK_NVFP4, _QUARK_NVFP4), "nvfp4 w4a4"),
    "quark-uint4": Export(
        partial(quark_int4, group=32, signed=False),
        quark_config({"dtype": "uint4", "qscheme": "per_group", "group_size": 32}),
        "int4 w4a16",
    ),
    "quark-int4-asymmetric-channel": Export(
        partial(quark_int4, group=-1, signed=True),
        quark_config({"dtype": "int4", "qscheme": "per_channel", "symmetric": False}),
        "int4 w4a16",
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


def _floats(kind, bits, group, **more):
    return auto_round_config("auto_round:llm_compressor", bits, group, data_type=kind, **more)


_SIGNED = {"dtype": "int4", "symmetric": True}
_E4M3 = {"dtype": "fp8_e4m3", "is_dynamic": True}
_ROTATION = {"apply": [{"location": "weight_input"}, {"location": "weight_output"}]}
# Other configs for the readers of EXPORTS.
SPELLINGS = {
    "modelopt-mxfp8": Export(mxfp8, modelopt_config("MXFP8", group_size=32), "fp8 w8a8"),
    "modelopt-mxfp4": Export(mxfp4, modelopt_config("MXFP4", group_size=32), "mxfp4 w4a4"),
    "modelopt-fp8-block-scales": Export(
        partial(fp8, block=(128, 128)), modelopt_config("FP8_BLOCK_SCALES"), "fp8 w8a8"
    ),
    "modelopt-int8-groups": Export(
        int8_groups, modelopt_config("INT8_PB_WO", group_size=32), "int8 w8a16"
    ),
    "ct-mxfp8": Export(
        mxfp8,
        compressed_config("float", 8, "group", group_size=32) | {"format": "mxfp8-quantized"},
        "fp8 w8a16",
    ),
    "ct-rotated": replace(
        EXPORTS["ct-int4"],
        config=EXPORTS["ct-int4"].config
        | {"transform_config": {"config_groups": {"R1": _ROTATION}}},
    ),
    "deepseek-fp8-32x32": Export(
        partial(mxfp8, name="scale", rows=32, dtype=E8M0),
        BLOCK_FP8 | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
        "fp8 w8a8",
    ),
    "store-dtype": Export(mxfp4, BLOCK_FP8 | {"store_dtype": "mxfp4"}, "mxfp4 w4a16"),
    "w4afp8-dense": replace(EXPORTS["block-fp8"], config={"quant_method": "w4afp8"}),
    "quark-fp8-block": Export(
        partial(fp8, block=(128, 128)),
        quark_config(_E4M3 | {"qscheme": "per_block", "block_size": [128, 128]}, _E4M3),
        "fp8 w8a8",
    ),
    "quark-mxfp8": Export(mxfp8, quark_config(_QUARK | _E4M3), "fp8 w8a16"),
    "quark-int4-in-order": Export(
        partial(quark_int4, group=32, signed=True, symmetric=True, order=None),
        quark_config(
            _SIGNED | {"qscheme": "per_group", "group_size": 32}, export={"pack_method": "order"}
        ),
        "int4 w4a16",
    ),
    "quark-int4-of-fp8": Export(
        quark_int4_of_fp8,
        quark_config(
            [_E4M3 | {"qscheme": "per_tensor"}, _SIGNED | {"qscheme": "per_channel"}], _E4M3
        ),
        "int4 w4a16",
    ),
    "auto-round-gptq": replace(
        EXPORTS["gptq-int4"], config=auto_round_config("auto_round:auto_gptq", sym=False)
    ),
    "auto-round-awq": replace(EXPORTS["awq"], config=auto_round_config("auto_round:auto_awq")),
    "auto-round-own": Export(
        partial(gptq, bits=8, group=32, v2=True),
        auto_round_config("auto_round", 8, sym=False),
        "int8 w8a16",
    ),
    "auto-round-mxfp8": Export(mxfp8, _floats("mx_fp", 8, 32, act_bits=8), "fp8 w8a8"),
    "auto-round-nvfp4": replace(EXPORTS["ct-nvfp4"], config=_floats("nv_fp", 4, 16, act_bits=4)),
    "auto-round-fp8-block": replace(
        EXPORTS["block-fp8"],
        config=auto_round_config("auto_round:fp8", 8, [128, 128], data_type="fp", act_bits=8),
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
