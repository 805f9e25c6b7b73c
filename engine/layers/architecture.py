"""A model as plain data. Each family turns its config.json into this, and the layers build it."""

from dataclasses import dataclass, field
from typing import Literal

from nibble.kernels.specs import Activation

Projections = tuple[str | None, str, str]  # the module names of gate, up and down
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair of channels; may be none
    max_positions: int  # the context to serve
    magnitude: float = 1.0
    interleaved: bool = False


@dataclass(frozen=True)
class AttentionShape:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["each_head", "all_heads"] | None = None
    sinks: bool = False
    gated: bool = False  # q_proj also gives each head a gate, whose sigmoid weighs its result
    module: str = "self_attn"


@dataclass(frozen=True)
class LatentAttentionShape:
    num_heads: int
    q_rank: int | None  # None: queries are projected in one step
    kv_rank: int
    nope_dim: int  # the channels of a query or key that are not turned
    rope_dim: int
    value_dim: int
    scale: float
    bias: bool = False


@dataclass(frozen=True)
class MambaShape:
    num_heads: int
    num_key_heads: int  # the groups of B and C
    value_dim: int
    key_dim: int
    conv_taps: int
    conv_bias: bool
    bias: bool
    dt_limits: tuple[float, float]


@dataclass(frozen=True)
class DeltaNetShape:
    num_heads: int
    num_key_heads: int
    value_dim: int
    key_dim: int
    conv_taps: int
    by_key_head: bool  # in_proj_qkvz and in_proj_ba, rather than a module for each part


@dataclass(frozen=True)
class MLPShape:
    width: int
    module: str = "mlp"
    bias: bool = False
    activation: Activation = field(default_factory=Activation)


@dataclass(frozen=True)
class RouterShape:
    """See `kernels.specs.Router`."""

    num_experts: int
    top_k: int
    modules: tuple[str, ...] = ("gate",)  # the names it may have been saved under
    float32: bool = False  # its weight is saved in that type, and rounding it would change picks
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    bias: bool = False
    choice_bias: str | None = None  # the tensor's name within the block
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class MoEShape:
    router: RouterShape
    width: int
    modules: tuple[str, ...] = ("mlp",)  # the names the block may have been saved under
    projections: Projections = PROJECTIONS
    activation: Activation = field(default_factory=Activation)
    shared: MLPShape | None = None  # an expert that every token takes
    shared_gate: str | None = None  # the module whose sigmoid weighs that one
    latent: int | None = None  # the routed experts work at this size, between two projections
    latent_bias: bool = False


BlockShape = (
    AttentionShape | LatentAttentionShape | MambaShape | DeltaNetShape | MLPShape | MoEShape
)
LayerShape = tuple[BlockShape, ...]


@dataclass(frozen=True)
class Names:
    """The modules around the blocks."""

    embedding: tuple[str, ...] = ("model.embed_tokens",)  # the names it may have been saved under
    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")  # one for each block
    final_norm: str = "model.norm"


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    rope: Rope
    layers: tuple[LayerShape, ...]
    names: Names = Names()
    norms_add_one: bool = False  # they multiply by 1 + weight
    tied: bool = False  # the embedding is the output head too
    num_draft_layers: int = 0  # for multi-token prediction, saved after the others; never loaded
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
