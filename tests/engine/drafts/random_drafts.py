"""Writes tiny random drafts in their published layouts, from the modules of transformers."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from benchmarks.lib.tiny import VOCAB_SIZE, oracle, tiny_checkpoint

HIDDEN, TAPS = 64, [1, 0, 1]
PROMPT, OUTPUT = list(range(5, 25)), list(range(100, 108))

# For each family: what makes one MTP layer of it, and where checkpoints keep that layer's parts.
_DEEPSEEK = (
    {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "model.layers.2.",
    "model.layers.2.shared_head.norm",
    ("model.layers.2.enorm", "model.layers.2.hnorm", "model.layers.2.eh_proj"),
)
MTP_LAYOUTS = {
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "qwen3_next": (
        {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
        "mtp.layers.0.",
        "mtp.norm",
        ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"),
    ),
    "nemotron_h": (
        {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
        r"mtp.layers.\1.",
        "mtp.layers.1.final_layernorm",
        ("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj"),
    ),
}


def matrix(n, k):
    return torch.randn(n, k) * k**-0.5


def norm_weight(size=HIDDEN):
    return 1 + torch.randn(size) / 2


def with_mtp(folder, family):
    """Write a target with an MTP layer. Return the layer as a model, and the weights before it."""
    one_layer, prefix, final_norm, modules = MTP_LAYOUTS[family]
    target = tiny_checkpoint(folder, family, num_nextn_predict_layers=1)
    layer = tiny_checkpoint(folder / "layer", family, seed=1, **one_layer)
    torch.manual_seed(0)
    joining = norm_weight(), norm_weight(), matrix(HIDDEN, 2 * HIDDEN)
    added = {f"{module}.weight": weight for module, weight in zip(modules, joining, strict=True)}
    for name, tensor in load_file(layer / "model.safetensors").items():
        if ".layers." in name:
            added[re.sub(r"\w+\.layers\.(\d+)\.", prefix, name)] = tensor
        elif "norm" in name:
            added[f"{final_norm}.weight"] = tensor
    save_file(load_file(target / "model.safetensors") | added, target / "model.safetensors")
    return oracle(layer), joining


def eagle3(folder, family="llama", **config):
    """Write an EAGLE-3 draft. Return its layer as a model, and all of its tensors."""
    dense = {"first_k_dense_replace": 1} if family == "deepseek_v3" else {}
    model = oracle(tiny_checkpoint(folder, family, seed=1, num_hidden_layers=1, **dense))
    torch.manual_seed(0)
    for name, module in model.model.layers[0].self_attn.named_children():
        if re.fullmatch(r"[qkv]_proj|q_a_proj|kv_a_proj_with_mqa", name):
            module.weight.data = matrix(len(module.weight), 2 * HIDDEN)
    tensors = {name.removeprefix("model."): t for name, t in model.state_dict().items()}
    tensors |= {
        "fc.weight": matrix(HIDDEN, 3 * HIDDEN),
        "layers.0.hidden_norm.weight": norm_weight(),
    }
    if config.get("norm_before_fc"):
        tensors["input_norm.weight"] = norm_weight(3 * HIDDEN)
    if config.get("fc_norm"):
        tensors |= {f"fc_norm.{index}.weight": norm_weight() for index in range(3)}
    taps = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": TAPS}}
    _save(folder, tensors, architectures=["Eagle3ForCausalLM"], **taps | config)
    return model, tensors


def dflash2(folder, **config):
    """Write a DFlash2 draft of two layers and a block of four, and return its tensors."""
    tiny_checkpoint(folder, "qwen3", seed=1)
    stored = load_file(folder / "model.safetensors")
    tensors = {
        name.removeprefix("model."): t
        for name, t in stored.items()
        if "norm" in name or ".layers." in name
    }
    torch.manual_seed(0)
    tensors |= {"fc.weight": matrix(HIDDEN, 2 * HIDDEN), "hidden_norm.weight": norm_weight()}
    section = {"block_size": 4, "mask_token_id": 1, "target_layer_ids": [0, 1]}
    return add_dflash2_parts(folder, tensors, VOCAB_SIZE, section, **config)


def add_dflash2_parts(folder, tensors, vocab_size, section, **config):
    """Write a DFlash draft of two layers as DFlash2, with random convolutions and a selector."""
    hidden = len(tensors["fc.weight"])
    for name in (f"layers.{i}.{block}_conv" for i in range(2) for block in ("attention", "mlp")):
        tensors[f"{name}.base_kernel"] = torch.randn(2, 2, hidden)
        tensors[f"{name}.kernel_projection.weight"] = matrix(2 * 2 * hidden // 16, hidden)
    for side in ("predecessor", "successor"):
        tensors[f"candidate_selector.{side}_codebook"] = torch.randn(vocab_size, 8)
    tensors["candidate_selector.hidden_projection.weight"] = matrix(8, hidden)
    sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
    config |= {"architectures": ["DFlash2DraftModel"], "dflash_config": section | sizes}
    _save(folder, tensors, **config)
    return tensors


def edit_config(folder, **config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def _save(folder, tensors, **config):
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, **config)
