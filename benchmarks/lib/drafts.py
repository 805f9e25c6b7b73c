"""The drafts that the engine's benchmark speculates with. Their acceptance is synthetic."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Draft:
    """A random draft, and the tokens that a step is made to gain with it."""

    name: str
    method: str
    config: dict[str, Any] | None  # its config.json; an MTP layer has none
    num_tokens: int = 3
    tokens_per_step: float = 2.8

    @property
    def speculative_config(self) -> dict[str, Any]:
        """The keyword of both engines' `LLM`, but for the draft's folder."""
        return {
            "method": self.method,
            "num_speculative_tokens": self.num_tokens,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_length": self.tokens_per_step,
        }


def _layers(hidden: int, width: int, heads: int, kv_heads: int, dim: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
        "max_position_embeddings": 131_072,
        "dtype": "bfloat16",
    }


# The sizes are those that SpecForge trains for each model.
_EAGLE3 = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "draft_vocab_size": 32_000,
}
_DFLASH = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 8,
    "vocab_size": 248_320,
    "dflash_config": {"mask_token_id": 248_070, "target_layer_ids": [1, 10, 19, 28, 37]},
}
QWEN3_EAGLE3 = Draft(
    "eagle3", "eagle3", _EAGLE3 | _layers(2048, 12_288, 32, 4, 128) | {"vocab_size": 151_936}
)
GPT_OSS_EAGLE3 = Draft(
    "eagle3", "eagle3", _EAGLE3 | _layers(2880, 17_280, 64, 8, 64) | {"vocab_size": 201_088}
)
QWEN3_6_MTP = Draft("mtp", "mtp", None)
QWEN3_6_DFLASH = Draft("dflash", "dflash", _DFLASH | _layers(2048, 6144, 32, 4, 128), 7, 3.7)
