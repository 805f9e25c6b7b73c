"""The engine's options, under vLLM's names. `LLM` takes them as keywords, the server as flags."""

import json
import numbers
import os
from dataclasses import dataclass, field, fields
from typing import Any, get_args, get_origin

from nibble.engine.errors import ConfigError
from nibble.engine.speculative_config import SpeculativeConfig, read_speculative_config

_CHOICES = {
    "load_format": ("auto", "safetensors", "dummy"),
    "device": ("auto", "cuda", "cpu"),
    "dtype": ("auto", "bfloat16", "float16", "float32"),
    "kv_cache_dtype": ("auto", "fp8", "bfloat16", "float16", "float32"),
    "distributed_backend": ("auto", "nccl", "gloo"),
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "bf16": "bfloat16", "fp16": "float16"}
_DTYPE_ALIASES |= dict.fromkeys(("fp8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz"), "fp8")
_RANGES = {  # every other whole number is at least 1
    "seed": (-(2**63), 2**63 - 1),
    "max_logprobs": (-1, 2**63 - 1),
    "node_rank": (0, 2**63 - 1),
    "data_parallel_start_rank": (0, 2**63 - 1),
    "master_port": (1, 65535),
}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


@dataclass(frozen=True)
class EngineConfig:
    model: str

    # Files
    revision: str | None = None
    download_dir: str | None = None
    load_format: str = "auto"  # auto, safetensors or dummy
    hf_overrides: dict[str, Any] = field(default_factory=dict)  # merged into config.json
    trust_remote_code: bool = False

    # Text
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    skip_tokenizer_init: bool = False
    chat_template: str | None = None  # a template, or the path of one
    trust_control_tokens: bool = False  # encode `<|im_end|>` in a user's text as that token
    generation_config: str = "auto"  # auto: the model's; vllm: none; or a folder that holds one
    override_generation_config: dict[str, Any] = field(default_factory=dict)

    # Arithmetic
    device: str = "auto"  # auto, cuda or cpu
    dtype: str = "auto"  # auto, bfloat16, float16 or float32
    kv_cache_dtype: str = "auto"  # fp8; with any other, the cache has the model's dtype
    quantization: str | None = None
    moe_backend: str = "auto"
    disable_kernels: str = ""  # Names of kernels that must not run, separated by commas.
    kernel_target: str | None = None  # A card whose kernels a Hopper GPU runs instead of its own.
    autotune: bool = True  # The first start on a card without shipped tiles times some.
    emulate_activations: bool = False  # the reference rounds activations as the checkpoint says
    enforce_eager: bool = False
    seed: int = 0
    speculative_config: dict[str, Any] = field(default_factory=dict)  # see `speculation`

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

    # The host's memory
    cpu_offload_gb: float = 0.0  # GiB to free on each GPU, by keeping experts on the host
    kv_offloading_size: float | None = None  # GiB for the cache's host tier, over all its ranks
    kv_offloading_ratio: float | None = None  # or else its size as a multiple of the device's cache
    kv_events_config: dict[str, Any] = field(default_factory=dict)  # see `ipc.kv_events_config`

    # Ranks
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    enable_expert_parallel: bool = False
    disable_custom_all_reduce: bool = False
    distributed_backend: str = "auto"  # nccl on GPUs, else gloo; with gloo, ranks may share a GPU
    nnodes: int = 1
    node_rank: int = 0
    # In place of those two: this host's number of replicas, and the first of them.
    data_parallel_size_local: int | None = None
    data_parallel_start_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29501
    distributed_timeout_seconds: float = 300.0

    def __post_init__(self) -> None:
        for name in ("dtype", "kv_cache_dtype"):
            dtype = str(getattr(self, name)).removeprefix("torch.")
            object.__setattr__(self, name, _DTYPE_ALIASES.get(dtype, dtype))
        for option in fields(self):
            value = _to_builtin(option.name, getattr(self, option.name), option.type)
            object.__setattr__(self, option.name, value)
            _check_value(option.name, value)
        self._check_hosts()
        self._check_together()

    @property
    def world_size(self) -> int:
        """The number of ranks on all hosts. `distributed.mesh.Mesh` says how they are arranged."""
        return self.pipeline_parallel_size * self.data_parallel_size * self.tensor_parallel_size

    @property
    def local_ranks(self) -> range:
        """The ranks of this host."""
        if self.data_parallel_size_local is None:
            return self.ranks_of(self.node_rank)
        each = self.world_size // self.data_parallel_size
        first = self.data_parallel_start_rank * each
        return range(first, first + self.data_parallel_size_local * each)

    @property
    def spans_hosts(self) -> bool:
        return len(self.local_ranks) < self.world_size

    @property
    def size_flags(self) -> str:
        """The flags that decide `world_size`, with their values, for a message."""
        axes = ("pipeline_parallel_size", "data_parallel_size", "tensor_parallel_size")
        given = [name for name in axes if getattr(self, name) > 1] or [axes[-1]]
        return " with ".join(f"{flag(name)} {getattr(self, name)}" for name in given)

    @property
    def speculation(self) -> SpeculativeConfig | None:
        """The checked form of `speculative_config`, or None without speculation."""
        return read_speculative_config(self.speculative_config) if self.speculative_config else None

    def ranks_of(self, node_rank: int) -> range:
        """Return a host's ranks under --nnodes. If they divide unevenly, the first get one more."""
        share, extra = divmod(self.world_size, self.nnodes)
        first = node_rank * share + min(node_rank, extra)
        return range(first, first + share + (node_rank < extra))

    def _check_hosts(self) -> None:
        local, start = self.data_parallel_size_local, self.data_parallel_start_rank
        if local is None and start:
            raise ConfigError("--data-parallel-start-rank needs --data-parallel-size-local")
        if local is not None:
            if self.nnodes > 1 or self.node_rank not in (0, start):
                raise ConfigError(
                    "--data-parallel-size-local takes the place of --nnodes and --node-rank; "
                    "give one or the other"
                )
            if start + local > self.data_parallel_size:
                raise ConfigError(
                    f"--data-parallel-size-local {local} from --data-parallel-start-rank {start} "
                    f"goes beyond --data-parallel-size {self.data_parallel_size}"
                )
            object.__setattr__(self, "node_rank", start)  # Its first replica numbers a host.
        elif self.node_rank >= self.nnodes:
            raise ConfigError(
                f"--node-rank {self.node_rank} must be below --nnodes, which is {self.nnodes}"
            )
        if self.nnodes > self.world_size:
            raise ConfigError(
                f"--nnodes {self.nnodes} needs at least that many ranks, and {self.size_flags} "
                f"gives {self.world_size}: the sizes count the ranks of all hosts together"
            )

    def _check_together(self) -> None:
        if self.pipeline_parallel_size > 1 and self.data_parallel_size > 1:
            raise ConfigError(
                "--pipeline-parallel-size and --data-parallel-size cannot both be above 1. "
                "Use --tensor-parallel-size in place of one of them."
            )
        if self.distributed_backend == "nccl" and self.device == "cpu":
            raise ConfigError("--distributed-backend nccl needs GPUs; with --device cpu use gloo")
        rates = self.speculation and self.speculation.synthetic_acceptance_rates
        if rates and self.load_format != "dummy":
            raise ConfigError(
                "synthetic acceptance gives wrong text, so it needs --load-format dummy"
            )


def flag(name: str) -> str:
    """Return an option's name as the command line spells it."""
    return "--" + name.replace("_", "-")


def _to_builtin(name: str, value: Any, annotation: Any) -> Any:
    """Check a value's type, and convert a Path or a numpy number so that JSON can encode it."""
    if get_origin(annotation) is dict:
        return _to_json_object(name, value)
    kind, *optional = get_args(annotation) or [annotation]
    if value is None and optional:
        return None
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise ConfigError(f"{flag(name)} must be {_KINDS[kind]}, not {value!r}")
    return kind(value)


def _to_json_object(name: str, value: Any) -> dict[str, Any]:
    try:
        if value is None or isinstance(value, dict):
            return json.loads(json.dumps(value or {}))
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"{flag(name)} must be a JSON object, not {value!r}")


def _check_value(name: str, value: Any) -> None:
    need = None
    if name == "kv_cache_dtype" and "e5m2" in value:
        need = "fp8 (E4M3, which is as small, more exact, and runs on every GPU)"
    elif name in _CHOICES and value not in _CHOICES[name]:
        need = f"one of {', '.join(_CHOICES[name])}"
    elif name in ("model", "master_addr") and not value.strip():
        need = "given"
    elif name == "gpu_memory_utilization" and not 0 < value <= 1:
        need = "above 0 and at most 1"
    elif name == "distributed_timeout_seconds" and not value > 0:
        need = "above 0"
    elif "offload" in name and value is not None and not 0 <= value < 2**63:
        need = "a number of at least 0"
    elif name == "block_size" and (value < 1 or value & (value - 1)):
        need = "a power of two"
    elif type(value) is int:
        low, high = _RANGES.get(name, (1, 2**63 - 1))
        if not low <= value <= high:
            need = f"at least {low}" if value < low else f"at most {high}"
    if need:
        raise ConfigError(f"{flag(name)} must be {need}, not {value!r}")
