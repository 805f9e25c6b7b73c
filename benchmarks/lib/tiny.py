"""Tiny random checkpoints written by transformers, and their exact logits.

The tokenizer has no merges: a token's id is its byte, and three special tokens follow.
"""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
EOS = VOCAB_SIZE - 1
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "pad_token_id": 256,
    "eos_token_id": EOS,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
_DELTA_NETS = _QWEN_EXPERTS | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_value_heads": 6,
    "linear_num_key_heads": 2,
    "linear_value_head_dim": 16,
    "linear_key_head_dim": 32,
    "shared_expert_intermediate_size": 96,
}
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": _QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen2_moe": _QWEN_EXPERTS | {"shared_expert_intermediate_size": 128},
    "mixtral": _EXPERTS,
    "granitemoe": _EXPERTS
    | {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.5,
        "logits_scaling": 1.5,
    },
    "gpt_oss": _EXPERTS | {"head_dim": 32, "sliding_window": 8, "max_position_embeddings": 131072},
    "deepseek_v3": _GROUPED_EXPERTS
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
    },
    "glm4_moe": _GROUPED_EXPERTS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "minimax_m2": _EXPERTS | {"head_dim": 32, "partial_rotary_factor": 0.5},
    "nemotron_h": {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "ME*-M",
        "head_dim": 32,
        "mamba_num_heads": 6,
        "mamba_head_dim": 16,
        "ssm_state_size": 32,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 128,
        "routed_scaling_factor": 2.5,
    },
    "qwen3_next": _DELTA_NETS,
    "qwen3_5_moe_text": _DELTA_NETS,
}


def tiny_checkpoint(
    folder: Path,
    family: str = "qwen3_moe",
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    **config: Any,
) -> Path:
    """Write a model into `folder` and return that. `config` is laid over the family's tiny one."""
    import transformers

    transformers.logging.disable_progress_bar()
    folder = Path(folder)
    settings = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | config)
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(settings)
    randomize(model, torch.Generator().manual_seed(seed))
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def oracle(folder: Path) -> torch.nn.Module:
    """The checkpoint as a transformers model in float32."""
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def oracle_logits(folder: Path, ids: Any) -> torch.Tensor:
    """transformers' float32 logits: [T, vocab] for T ids, or [B, T, vocab] for B sequences."""
    ids = torch.as_tensor(ids).long().cpu()
    with torch.no_grad():
        logits = oracle(folder)(ids.view(-1, ids.shape[-1]), use_cache=False).logits
    return logits.view(*ids.shape, -1)


def write_tokenizer(folder: Path) -> None:
    # Byte-level tokenizers spell a printable byte as itself, and number the others from 256 up.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[0],
        "pad_token": SPECIAL_TOKENS[0],
        "eos_token": SPECIAL_TOKENS[-1],
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def randomize(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Randomize every tensor to affect the logits, whose standard deviation is about 3."""
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("tid2eid"):  # DeepSeek-V4's experts for each token id, with some repeats
            tensor.random_(model.config.n_routed_experts, generator=generator)
        elif not tensor.is_floating_point():
            continue
        elif "norm" in name:
            tensor.add_(0.2 * noise)  # it starts at 1, or at 0 where the norm adds 1
        elif "bias" in name:
            tensor.copy_(0.2 * noise)
        elif name.endswith("A_log"):  # heads remember 3 to 30 tokens or so
            tensor.copy_(noise - 2)
        elif "sinks" in name or "embed" in name:
            tensor.copy_(noise)
        else:
            tensor.copy_(noise * (3 if "lm_head" in name else 1) / tensor.shape[-1] ** 0.5)
