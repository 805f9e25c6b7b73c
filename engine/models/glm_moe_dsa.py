"""GLM-5 to 5.3: DeepSeek-V3.2 with other sizes. From 5.2 on, most layers share their picks."""

from nibble.engine.models import deepseek_v32

DEFAULTS = deepseek_v32.DEFAULTS | {
    "vocab_size": 154_880,
    "hidden_size": 6144,
    "intermediate_size": 12_288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "max_position_embeddings": 202_752,
    "rms_norm_eps": 1e-5,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
}

describe = deepseek_v32.describe
