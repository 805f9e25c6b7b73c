"""Whole tiny models in the pairings of family and exporter that are published."""

import functools
import json
import math
import shutil

import torch
from safetensors.torch import load_file, save_file

from benchmarks.lib.tiny import tiny_checkpoint
from tests.engine.checkpoint.writers import EXPORTS, named

# Wider than a block of 128, and with a number of blocks that 2 and 4 ranks cannot share.
_SIZES = {"hidden_size": 160, "intermediate_size": 384, "moe_intermediate_size": 384}
# As in the published models, the shared expert is as wide as the others.
_DELTA_NETS = {"shared_expert_intermediate_size": 384, "linear_num_value_heads": 8}
_HYBRID = dict.fromkeys(["qwen3_next", "qwen3_5_moe_text"], _DELTA_NETS)
PAIRINGS = [
    "deepseek_v3 block-fp8",
    "qwen3_moe block-fp8",
    "minimax_m2 block-fp8",
    "minimax_m2 modelopt-nvfp4",
    "glm4_moe ct-fp8-channel",
    "glm4_moe ct-int4",
    "qwen3_moe awq",
    "qwen3_moe gptq-v2-act-order",
    "qwen3_moe gptq-int4-one-group",
    "qwen2_moe gptq-int4-symmetric",
    "qwen3_next block-fp8",
    "qwen3_next modelopt-nvfp4",
    "qwen3_5_moe_text gptq-v2-act-order",
    "qwen3_moe mxfp8",
    "deepseek_v3 w4afp8",
]


@functools.cache
def pairing(root, name):
    """The quantized folder, and a plain one with exactly its values."""
    family, export = name.split()
    plain = tiny_checkpoint(root / f"{name} plain", family, **_SIZES | _HYBRID.get(family, {}))
    packed = shutil.copytree(plain, root / name)
    exact, stored = load_file(plain / "model.safetensors"), {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for key, tensor in exact.items():
            module = key.removesuffix(".weight")
            if _is_quantized(module, tensor, export):
                tensors, exact[key] = _matrix(export, *tensor.shape)
                if export.startswith("gptq") and f"{module}.bias" not in exact:
                    tensors["bias"] = torch.zeros(len(tensor)).half()  # as AutoGPTQ wrote
                stored |= named(module, tensors)
            else:
                stored[key] = tensor
    for folder, tensors in ((plain, exact), (packed, stored)):
        own = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(own, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = EXPORTS[export].config
    (packed / "config.json").write_text(json.dumps(config))
    return packed, plain


def _is_quantized(module, tensor, export):
    """GPTQ's tools round the routers too."""
    router = module.endswith("gate")
    if module.endswith("shared_expert_gate") and "gptq" in export:  # one row fills no word
        return False
    return tensor.dim() == 2 and ".layers." in module and (not router or "gptq" in export)


def _matrix(export, n, k):
    """Scaled by a power of two to the size of a trained one."""
    tensors, exact = EXPORTS[export].write(n, k)
    factor = 2 ** -(exact.square().mean() * k).sqrt().log2().round().item()
    names = ("weight_scale_2", "weight_scale_inv", "weight_scale", "scales")
    scale = next(name for name in names if name in tensors)
    if tensors[scale].dtype == torch.uint8:  # an exponent
        return tensors | {
            scale: (tensors[scale].int() + round(math.log2(factor))).byte()
        }, exact * factor
    return tensors | {scale: tensors[scale] * factor}, exact * factor
