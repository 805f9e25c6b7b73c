"""The engine's options, under vLLM's names. `LLM` takes them as keywords, the server as flags."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class EngineConfig:
    model: str

    # Files
    revision: str | None = None
    download_dir: str | None = None
    load_format: str = "auto"  # auto, safetensors or dummy
    hf_overrides: dict[str, Any] = field(default_factory=dict)  # laid over config.json
    trust_remote_code: bool = False

    # Text
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    skip_tokenizer_init: bool = False
    chat_template: str | None = None  # a template, or the path of one
    generation_config: str = "auto"  # auto: the model's; vllm: none; or a folder that holds one
    override_generation_config: dict[str, Any] = field(default_factory=dict)

    # Arithmetic
    device: str = "auto"  # auto, cuda or cpu
    dtype: str = "auto"  # auto, bfloat16, float16 or float32
    quantization: str | None = None
    moe_backend: str = "auto"
    enforce_eager: bool = False
    seed: int = 0

    # Capacity. None leaves the choice to the engine.
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_logprobs: int = 20
    block_size: int = 16
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool = True

    # Ranks
    tensor_parallel_size: int = 1
    enable_expert_parallel: bool = False
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29501
    distributed_timeout_seconds: float = 300.0
