"""Tiny models in their makers' own config keys and tensor names, with transformers' results.

`save_pretrained` rewrites many keys and some names, so each model is written twice: as its maker
publishes it, and as transformers saves it.
"""

import json
import re
import shutil
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.lib.tiny import EOS, VOCAB_SIZE, randomize, write_tokenizer

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "pad_token_id": 256,
    "eos_token_id": EOS,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_YARN = {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 8}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2}


@dataclass(frozen=True)
class Layout:
    text: dict  # the text model's config
    wrapper: dict | None = None  # the config around it, if it is multimodal
    # Changes the tensors that transformers saves into the published ones.
    publish: Callable[[dict], dict] = dict
    mtp_layer: dict = field(default_factory=dict)  # makes a model of the MTP layer's one layer
    oracle: dict = field(default_factory=dict)  # what transformers 5.17 does not derive itself


def _transposed_experts(tensors):
    return {name: t.mT if ".experts." in name else t for name, t in tensors.items()}


def _fused_experts(tensors):
    """Mistral publishes its experts fused, and transformers saves them either way."""
    for name in [name for name in tensors if name.endswith("experts.0.up_proj.weight")]:
        prefix = name.removesuffix("0.up_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}{e}.{part}_proj.weight") for e in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}gate_up_proj": torch.cat([gate, up], 1), f"{prefix}down_proj": down}
    return tensors


def _dense_mlp_first(tensors):
    """transformers saves Kimi-Linear's dense layer under the name of its MoE."""
    return {name.replace("s.0.block_sparse_moe", "s.0.mlp"): t for name, t in tensors.items()}


LAYOUTS = {
    "gemma4_text": Layout(
        _GROUPED
        | {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 5,
            "global_head_dim": 64,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "final_logit_softcapping": 12.0,
            "use_bidirectional_attention": "vision",
        },
        {"model_type": "gemma4", "vision_config": _VISION | {"position_embedding_size": 4}},
    ),
    "glm4_moe_lite": Layout(
        _LATENT | {"first_k_dense_replace": 1, "partial_rotary_factor": 1.0, "rope_theta": 1e6},
        mtp_layer={"mlp_layer_types": ["sparse"]},
    ),
    "hy_v3": Layout(
        _GROUPED | _EXPERTS | {"expert_hidden_dim": 64, "qk_norm": True, "num_shared_experts": 2},
        mtp_layer={"mlp_layer_types": ["sparse"]},
    ),
    "kimi_linear": Layout(
        {key: _LATENT[key] for key in _LATENT if "experts" not in key}
        | {
            "q_lora_rank": None,
            "num_hidden_layers": 3,
            "linear_attn_config": {"kda_layers": [1, 3], "full_attn_layers": [2]}
            | {"num_heads": 5, "head_dim": 32, "short_conv_kernel_size": 3},
            "mla_use_nope": True,
            "num_experts": 8,
            "num_experts_per_token": 3,
            "num_expert_group": 4,
            "topk_group": 2,
            "num_shared_experts": 2,
            "moe_renormalize": False,
        },
        publish=_dense_mlp_first,
    ),
    "laguna": Layout(
        _GROUPED
        | _EXPERTS
        | {
            "layer_types": ["full_attention", "sliding_attention"],
            "num_attention_heads_per_layer": [4, 6],
            "sliding_window": 5,
            "gating": "per-head",
            "shared_expert_intermediate_size": 64,
            "moe_routed_scaling_factor": 2.5,
            "partial_rotary_factor": 0.5,
            "rope_parameters": {
                "full_attention": _YARN | {"rope_theta": 5e5},
                "sliding_attention": {"rope_theta": 100.0, "partial_rotary_factor": 1.0},
            },
        }
    ),
    "mimo_v2_flash": Layout(
        {
            "num_key_value_heads": 1,
            "swa_num_key_value_heads": 2,
            "head_dim": 48,
            "v_head_dim": 32,
            "hybrid_layer_pattern": [0, 1],
            "moe_layer_freq": [0, 1],
            "sliding_window": 4,
            "sliding_window_size": 4,
            "rope_theta": 5_000_000,
            "swa_rope_theta": 10_000,
            "partial_rotary_factor": 0.334,
            "layernorm_epsilon": 1e-5,
            "n_routed_experts": 4,
            "n_shared_experts": None,
            "num_experts_per_tok": 2,
            "routed_scaling_factor": None,
        },
        mtp_layer={"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"]},
        oracle={"sliding_window": 5},
    ),
    "mistral4": Layout(
        _LATENT
        | {
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 1.5,
            "rope_parameters": _YARN
            | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}
            | {"llama_4_scaling_beta": 0.3},
        },
        {"model_type": "mistral3", "vision_config": _VISION, "tie_word_embeddings": False},
        _fused_experts,
    ),
    "qwen3_vl_moe_text": Layout(
        _GROUPED
        | _EXPERTS
        | {
            "moe_intermediate_size": 32,  # which makes gate_up_proj square
            "rope_theta": 5e6,
            "rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5]},
            "tie_word_embeddings": False,
        },
        {"model_type": "qwen3_vl_moe", "vision_config": _VISION | {"deepstack_visual_indexes": []}},
        _transposed_experts,
    ),
    "step3p5": Layout(
        {
            "num_attention_groups": 2,
            "head_dim": 32,
            "attention_other_setting": {"num_attention_heads": 6},
            # Each list ends with the MTP layer's item.
            "num_nextn_predict_layers": 1,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "rope_theta": [100.0, 5e6, 100.0],
            "partial_rotary_factors": [1.0, 0.5, 1.0],
            "swiglu_limits": [0.0, 0.7, 0.0],
            "swiglu_limits_shared": [0.9, 1.2, 0.0],
            "rope_scaling": _YARN
            | {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0}
            | {"high_freq_factor": 32.0},
            "yarn_only_types": ["full_attention"],
            "sliding_window": 5,
            "moe_layers_enum": "1",
            "moe_num_experts": 4,
            "moe_top_k": 2,
            "share_expert_dim": 64,
            "moe_router_scaling_factor": 3.0,
        },
        {"model_type": "step3p7", "vision_config": _VISION | {"image_size": 56}},
        mtp_layer={"num_nextn_predict_layers": 0, "layer_types": ["sliding_attention"]}
        | {"swiglu_limits_shared": None},
    ),
}


@dataclass(frozen=True)
class Written:
    folder: Path  # as published
    resaved: Path
    oracle: torch.nn.Module


def write(folder, family, seed=0, layouts=LAYOUTS, **changes):
    """Write a family's tiny model, with `changes` to its text config."""
    layout = layouts[family]
    config = {"model_type": family} | _COMMON | layout.text | changes
    auto = transformers.AutoModelForCausalLM
    if layout.wrapper:
        config = layout.wrapper | {"text_config": config}
        auto = transformers.AutoModelForImageTextToText
    transformers.logging.disable_progress_bar()
    settings = transformers.AutoConfig.for_model(**deepcopy(config | layout.oracle))
    model = auto.from_config(settings, attn_implementation="eager", experts_implementation="eager")
    randomize(model, torch.Generator().manual_seed(seed))
    for name, tensor in model.state_dict().items():
        if name.endswith(("scale", "scalar")):  # Gemma's, which start at 1
            tensor.abs_().add_(0.5)
    published, resaved = folder / "published", folder / "resaved"
    model.save_pretrained(resaved)
    write_tokenizer(resaved)
    shutil.copytree(resaved, published)
    (published / "config.json").write_text(json.dumps(config))
    edit_tensors(published, layout.publish)
    return Written(published, resaved, model.eval())


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file({name: t.contiguous().clone() for name, t in edit(load_file(path)).items()}, path)


def add_mtp_layer(target, family, names, layouts=LAYOUTS):
    """Add an MTP layer, with its tensors renamed by the patterns in `names`.

    Return that layer as a model of its own, and the weights of enorm, hnorm and eh_proj.
    """
    changes = {"num_hidden_layers": 1, **layouts[family].mtp_layer}
    layer = write(target.folder.parent / "layer", family, 1, layouts, **changes)
    joining = 1 + torch.randn(64) / 2, 1 + torch.randn(64) / 2, torch.randn(64, 128) / 11
    tensors = load_file(layer.folder / "model.safetensors")
    for module, weight in zip(("enorm", "hnorm", "eh_proj"), joining, strict=True):
        tensors[f"model.layers.0.{module}.weight"] = weight
    added = {}
    for name, tensor in tensors.items():
        if pattern := next((pattern for pattern in names if re.match(pattern, name)), None):
            added[re.sub(pattern, names[pattern], name)] = tensor
    edit_tensors(target.folder, lambda stored: stored | added)
    return layer.oracle, joining
