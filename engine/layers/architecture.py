"""A model's architecture as plain data, for the whole model and not for one rank's shard.

Each family translates its config.json into an `Architecture`, and the layers are built from that.
A decoder layer is a tuple of *blocks*, usually attention and then an MLP or an MoE.
"""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from nibble.kernels.sparse_specs import Selection
from nibble.kernels.specs import Activation, Scoring

Projections = tuple[str | None, str, str]  # the module names of gate, up and down
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_PROJECTIONS = ("w1", "w3", "w2")  # the same three, as Mixtral names them


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair; empty without RoPE
    max_positions: int  # the context length to serve
    attention_factor: float = 1.0  # multiplies the cosines and sines, as in YaRN
    interleaved: bool = False


@dataclass(frozen=True)
class OutputGate:
    """A gate on attention's output, computed from the block's input."""

    module: str | None = None  # None if q_proj holds it, with each head's gate after its query
    per_head: bool = False  # one value for each head, and not for each channel
    softplus: bool = False  # in place of the sigmoid


@dataclass(frozen=True)
class IndexerConfig:
    """The indexer of sparse attention. Its weights depend on the kind of attention that has it."""

    num_heads: int
    head_dim: int
    selection: Selection
    interleaved: bool = False  # its RoPE's pairs, if it serves latent attention
    shared: bool = False  # the layer has none of its own, and takes the latest one's picks


@dataclass(frozen=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # the sliding window, in tokens
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["per_head", "all_heads"] | None = None
    sinks: bool = False
    gate: OutputGate | None = None
    rope: Rope | None = None  # the layer's own frequencies, if not the model's
    value_dim: int | None = None  # the size of a value head, if it is less than `head_dim`
    value_scale: float = 1.0
    value_norm: bool = False  # an RMS norm without a weight on each value head
    value_module: str = "v_proj"
    indexer: IndexerConfig | None = None
    module: str = "self_attn"
    input_size: int | None = None  # the width of its input, if that is not the hidden size


@dataclass(frozen=True)
class QueryScaling:
    """Multiplies queries by 1 + beta * log(1 + position // period), as in Llama 4."""

    beta: float
    period: int


@dataclass(frozen=True)
class LatentAttentionConfig:
    num_heads: int
    q_lora_rank: int | None  # None if q_proj is one full-rank matrix
    kv_lora_rank: int
    nope_dim: int  # the channels of a query or key that RoPE does not rotate
    rope_dim: int
    value_dim: int
    scale: float
    bias: bool = False
    query_scaling: QueryScaling | None = None
    norm_eps: float = 1e-6  # of the inner norms; DeepSeek's code does not take it from the config
    indexer: IndexerConfig | None = None
    input_size: int | None = None  # the width of its input, if that is not the hidden size


@dataclass(frozen=True)
class CompressedAttentionConfig:
    """DeepSeek-V4's attention. `kernels.sparse_specs.CompressedAttention` has the arithmetic."""

    num_heads: int
    head_dim: int
    q_lora_rank: int
    num_groups: int  # of heads, each with its own first factor of the output projection
    o_lora_rank: int
    window: int
    rope: Rope
    ratio: int = 0  # the tokens in a compressed entry, or 0 for the window alone
    indexer: IndexerConfig | None = None  # with one, each entry also pools the group before it


@dataclass(frozen=True)
class MambaConfig:
    num_heads: int
    num_key_heads: int  # Mamba's n_groups: the heads of a group share B and C
    value_dim: int
    key_dim: int
    conv_kernel_size: int
    conv_bias: bool
    bias: bool
    dt_limits: tuple[float, float]


@dataclass(frozen=True)
class DeltaNetConfig:
    num_heads: int
    num_key_heads: int
    value_dim: int
    key_dim: int
    conv_kernel_size: int
    interleaved_qkvz: bool  # stored as in_proj_qkvz and in_proj_ba, interleaved by key head
    sigmoid_gate: bool = False  # on its output, in place of SiLU


@dataclass(frozen=True)
class KDAConfig:
    """Kimi Delta Attention. Its keys and values have the same number of heads, of one size."""

    num_heads: int
    head_dim: int
    conv_kernel_size: int
    lower_bound: float | None = None  # of the log of the decay; see `kernels.specs.DeltaRule`

    num_key_heads = property(attrgetter("num_heads"))
    value_dim = key_dim = property(attrgetter("head_dim"))


@dataclass(frozen=True)
class MLPConfig:
    width: int  # the intermediate size
    module: str = "mlp"
    bias: bool = False
    activation: Activation = field(default_factory=Activation)
    aliases: tuple[str, ...] = ()  # other names that `module` may have been saved under


@dataclass(frozen=True)
class RouterConfig:
    """An MoE's router. `kernels.specs.Router` defines the arithmetic."""

    num_experts: int
    top_k: int
    modules: tuple[str, ...] = ("gate",)  # the names it may have been saved under
    float32: bool = False  # the weight stays in float32, since rounding would change the top-k
    scoring: Scoring = "softmax"
    renormalize: bool = True
    bias: bool = False
    choice_bias: tuple[str, ...] = ()  # the score correction bias's names within the block
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    expert_scales: str | None = None  # the name within the block of a factor for each expert
    hashed_tokens: int = 0  # if set, a table names the experts of each of so many token ids


@dataclass(frozen=True)
class MoEConfig:
    router: RouterConfig
    width: int  # each routed expert's intermediate size
    modules: tuple[str, ...] = ("mlp",)  # the names it may have; "" is the layer itself
    projections: Projections = PROJECTIONS
    activation: Activation = field(default_factory=Activation)
    shared: MLPConfig | None = None  # the shared expert, which every token goes through
    shared_modules: tuple[str, ...] = ()  # its names within the layer, if not `shared.module`
    shared_gate: str | None = None  # the module whose sigmoid scales the shared expert
    latent: int | None = None  # the routed experts' hidden size, between two projections
    latent_bias: bool = False


@dataclass(frozen=True)
class SandwichConfig:
    """An MLP beside routed experts, if any, each between norms of its own, as in Gemma 4.

    It follows attention, whose output is normed too.
    """

    mlp: MLPConfig
    moe: MoEConfig | None


BlockConfig = (
    AttentionConfig
    | LatentAttentionConfig
    | CompressedAttentionConfig
    | MambaConfig
    | DeltaNetConfig
    | KDAConfig
    | MLPConfig
    | MoEConfig
    | SandwichConfig
)
LayerConfig = tuple[BlockConfig, ...]


@dataclass(frozen=True)
class HyperConnectionsConfig:
    """Residual streams that are mixed as `kernels.stream_specs.HyperConnection` describes."""

    count: int
    sinkhorn_iterations: int
    eps: float
    head: tuple[str, ...] = ()  # the last mixer's possible name prefixes; without any, it is a mean


@dataclass(frozen=True)
class NgramEmbeddingConfig:
    """A table of hashed n-grams, whose rows are added to the residual streams before a layer."""

    layer: int
    multipliers: tuple[int, ...]  # of the token's id and of those before it, in the hash
    head_sizes: tuple[int, ...]  # each head's rows; the heads of bigrams come first
    num_rows: int  # with padding
    head_dim: int
    conv_kernel_size: int
    eos_token: int  # an n-gram does not reach back beyond it


@dataclass(frozen=True)
class GatedResidualConfig:
    """Residual streams that are mixed as `kernels.stream_specs.GatedResidual` describes."""

    count: int
    rank: int
    head: str  # the last mixer's module
    ngrams: tuple[NgramEmbeddingConfig, ...] = ()


@dataclass(frozen=True)
class ModuleNames:
    """The checkpoint's names for the modules outside the blocks."""

    embedding: tuple[str, ...] = ("model.embed_tokens",)  # the names it may have been saved under
    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")  # one for each block
    final_norm: str = "model.norm"
    layer: str = "model.layers.{}"  # with the layer's index filled in


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    rope: Rope
    layers: tuple[LayerConfig, ...]
    names: ModuleNames = ModuleNames()
    norms_add_one: bool = False  # RMS norms multiply by 1 + weight
    tied: bool = False  # the LM head shares the embedding's weight
    num_draft_layers: int = 0  # MTP layers, which are saved after the others and are no part of it
    streams: HyperConnectionsConfig | GatedResidualConfig | None = None  # if there are several
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # to the model's dtype, before it multiplies
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)

    @property
    def has_experts(self) -> bool:
        return any(map(has_experts, self.layers))


def has_experts(layer: LayerConfig) -> bool:
    inner = (block.moe if isinstance(block, SandwichConfig) else block for block in layer)
    return any(isinstance(block, MoEConfig) for block in inner)
