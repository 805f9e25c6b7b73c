"""Descriptions of layers and batches, which the kernels and their torch twins both take."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.kernels.weight import QuantWeight

HUGE_LOGIT = 1e30  # The soft cap lets these pass, as it does NaN, so that it hides no overflow.
Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]  # of a router's logits


@dataclass(frozen=True)
class Activation:
    """The activation function of an MLP or an expert.

    silu            silu(gate) * up
    limited_silu    min(silu(gate), limit) * clamp(up, -limit, limit)
    clamped_silu    silu(min(gate, limit)) * clamp(up, -limit, limit)
    gelu_tanh       gelu(gate) * up, with GELU's tanh approximation
    relu2           relu(up) ** 2, with no gate
    clamped_swiglu  a * sigmoid(1.702 a) * (clamp(up, -limit, limit) + 1), with a = min(gate, limit)
    """

    name: Literal[
        "silu", "clamped_swiglu", "relu2", "limited_silu", "clamped_silu", "gelu_tanh"
    ] = "silu"
    limit: float = 7.0

    def apply(self, gate: Tensor | None, up: Tensor) -> Tensor:
        """Compute the activation in plain torch. `gate` is None for relu2."""
        if gate is None:
            return F.relu(up).square()
        if self.name == "silu":
            return F.silu(gate) * up
        if self.name == "limited_silu":
            return F.silu(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)
        if self.name == "gelu_tanh":
            return F.gelu(gate, approximate="tanh") * up
        gate = gate.clamp(max=self.limit)
        if self.name == "clamped_silu":
            return F.silu(gate) * up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-self.limit, self.limit) + 1)


@dataclass(frozen=True)
class FeedForward:
    """The weights of an MLP, which computes down(activation(gate(x), up(x))).

    For experts, every tensor has a leading dimension E. The three weights may differ in format.
    """

    gate: QuantWeight | None
    up: QuantWeight
    down: QuantWeight
    activation: Activation = Activation()
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


@dataclass
class PendingNorm:
    """A block's input before its norm: rms_norm(residual + x * scale) * weight.

    A block's first kernel can evaluate it, which saves the norm's own launch. Whoever evaluates it
    also brings `residual` up to date. Before the first block there is none, and x is the stream.
    """

    x: Tensor  # [T, hidden], the output of the block before
    residual: Tensor | None
    weight: Tensor
    eps: float
    scale: float = 1.0
    result: Tensor | None = None  # if the all-reduce has evaluated it; x is then the stream

    @property
    def stream(self) -> Tensor:
        """The residual stream, once the norm has been evaluated."""
        return self.x if self.residual is None else self.residual

    def replace_residual(self) -> tuple[Tensor, Tensor]:
        """Move the residual to a new tensor for a fused kernel to fill. Return the old and the new.

        Such a kernel cannot update it in place, since all its thread blocks read the old values.
        """
        assert self.residual is not None
        old = self.residual.contiguous()
        self.residual = torch.empty_like(old)
        return old, self.residual


@dataclass(frozen=True)
class Router:
    """An MoE router, which scores all experts for a token and selects `top_k` distinct ones.

    scores = scoring(x @ weight.T + bias), in float32. Experts are selected by score + `choice_bias`
    (DeepSeek's e_score_correction_bias), within the best `top_groups` of `num_groups` equal groups.
    A group is ranked by the sum of its two best. The routing weights are the selected scores,
    normalized to a sum of 1 if `renormalize`, times `scale`.

    The `num_shared` shared experts, numbered from E, are appended to every token's selection. Their
    routing weight is 1 or, with `shared_gate`, the sigmoid of one more logit, from `weight[E]`.
    """

    weight: Tensor  # [E, hidden]
    top_k: int
    scoring: Scoring = "softmax"
    renormalize: bool = True
    bias: Tensor | None = None  # [E]
    choice_bias: Tensor | None = None  # float32 [E]
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    num_shared: int = 0
    shared_gate: bool = False
    expert_scales: Tensor | None = None  # float32 [E]: one more factor on each routing weight

    @property
    def num_experts(self) -> int:
        return len(self.weight) - self.shared_gate


@dataclass(frozen=True)
class Rotary:
    """Rotary position embedding (RoPE).

    It rotates the first `2 * table.shape[2]` channels of a head or, in MLA, of q_pe and k_pe.
    """

    table: Tensor  # float32 [positions, 2, pairs]: cosines, then sines
    interleaved: bool = False  # GPT-J style: pairs are (2i, 2i + 1), not (i, i + pairs)


@dataclass(frozen=True)
class Attention:
    """Causal attention on one rank's heads.

    Query head h reads KV head (h + head_offset) // group_size, so a rank's share may begin and end
    inside a group.
    """

    scale: float
    group_size: int  # query heads per KV head in the whole model
    head_offset: int = 0
    window: int | None = None  # sliding window: the token itself and window - 1 before it
    rotary: Rotary | None = None
    q_norm: Tensor | None = None  # [head_dim]: the weight of each head's RMS norm, before RoPE
    k_norm: Tensor | None = None
    norm_eps: float = 1e-6
    sinks: Tensor | None = None  # float32 [heads]: attention sinks, extra logits with no value
    # float32 [2, kv_heads]: k_scale and v_scale. An FP8 cache holds keys and values divided by
    # these, which assume E4M3's range of 448 on every GPU.
    cache_scales: Tensor | None = None
    value_norm: bool = False  # an RMS norm without a weight on each value head


@dataclass(frozen=True)
class MLA:
    """Causal multi-head latent attention on one rank's heads.

    A token's `kv` is its latent and then k_pe. The cache holds the latent after its RMS norm, and
    k_pe after RoPE. Head h has (k_nope, value) = kv_up[h] @ latent, and the key (k_nope, k_pe).
    A query is likewise (q_nope, q_pe), and RoPE rotates q_pe.
    """

    scale: float
    kv_up: Tensor  # [heads, nope_dim + value_dim, rank], contiguous: kv_b_proj
    nope_dim: int
    kv_norm: Tensor  # [rank]
    norm_eps: float = 1e-6
    rotary: Rotary | None = None
    cache_scales: Tensor | None = None  # as in `Attention`, with the latent's scale given twice

    @property
    def value_dim(self) -> int:
        return self.kv_up.shape[1] - self.nope_dim


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule on one rank's value heads, each with a state S [value_dim, key_dim].

    q and k are scaled to length 1, and q then by key_dim ** -0.5. For each token, in order:
    S *= exp(-exp(a_log) * softplus(a + dt_bias)); S += outer(sigmoid(b) * (v - S @ k), k);
    out = S @ q. Value head h reads key head (h + head_offset) // group_size.

    In Kimi Delta Attention (KDA), `a` and dt_bias have a value for each key channel, and so each
    column of S has its own decay.
    """

    a_log: Tensor  # float32 [heads]
    dt_bias: Tensor  # float32 [heads], or [heads, key_dim] in KDA
    group_size: int  # value heads per key head in the whole model
    head_offset: int = 0
    norm_eps: float = 1e-6  # added to the squared length
    # If set, the decay is exp(lower_bound * sigmoid(exp(a_log) * (a + dt_bias))) instead.
    lower_bound: float | None = None

    @property
    def per_channel(self) -> bool:
        return self.dt_bias.ndim == 2


@dataclass(frozen=True)
class Convolution:
    """The depthwise causal convolution, with SiLU, that comes before a recurrence.

    For each channel, out[t] = silu(bias + the sum of weight[i] * x[t - (taps - 1) + i]).
    """

    weight: Tensor  # [taps, channels], contiguous
    bias: Tensor | None = None  # [channels]


@dataclass(frozen=True)
class Mamba:
    """Mamba-2 on one rank's heads.

    For each token and head, with the time step dt = softplus(raw dt + dt_bias):
    ssm_state = exp(dt * a) * ssm_state + dt * outer(x, b); y = ssm_state @ c + d * x.

    Head h reads b and c of group (h + head_offset) // group_size, so a rank's share may begin and
    end inside a group.
    """

    a: Tensor  # float32 [heads]: -exp(A_log)
    d: Tensor  # float32 [heads]
    dt_bias: Tensor  # float32 [heads]
    group_size: int  # heads per group in the whole model
    head_offset: int = 0
    dt_limits: tuple[float, float] = (0.0, float("inf"))  # the time step is clamped to these

    @staticmethod
    def output_dtype(dtype: torch.dtype) -> torch.dtype:
        """The type of y in a model of `dtype`. Before its norm, y may overflow float16."""
        return torch.float32 if dtype == torch.float16 else dtype


@dataclass(frozen=True)
class GatedNorm:
    """RMS norm by groups of channels: norm(x * silu(z)) if `gate_first`, else norm(x) * silu(z).

    A rank holds the channels from `start` on, out of num_groups * group_size.
    """

    weight: Tensor  # one for each channel held
    eps: float
    group_size: int
    num_groups: int
    gate_first: bool
    start: int = 0
    sigmoid: bool = False  # the gate is sigmoid(z), and not silu(z)


@dataclass(frozen=True)
class NgramLookup:
    """Drafts the tokens that followed the longest earlier occurrence of a sequence's last tokens.

    Of equally long ones it takes the latest. Where the continuation reaches the sequence's end, it
    repeats. Without a match, the last token is repeated.
    """

    MAX_DRAFTS: ClassVar[int] = 32

    shortest: int
    longest: int


@dataclass(frozen=True)
class CacheSpec:
    """One paged cache of one layer on one rank.

    An entry usually holds one token's key and value. In a compressed cache it covers
    `tokens_per_entry` consecutive tokens, so a page of `page_size` tokens has fewer entries.

    The caches of one cache group share a page table and a slot mapping. By default, those with the
    same window and the same `tokens_per_entry` form a group.
    """

    num_heads: int  # may be 0 on a rank that holds no heads
    head_dim: int
    latent: bool = False  # one vector serves as both key and value (MLA)
    window: int | None = None  # in tokens; pages that lie wholly before it are freed
    dtype: torch.dtype | None = None  # usually an FP8 type, or None for the model's
    tokens_per_entry: int = 1  # a power of two, as the page size is
    group_name: str | None = None  # puts the cache in this group instead of the default one

    def __post_init__(self) -> None:
        if self.tokens_per_entry < 1 or self.tokens_per_entry.bit_count() != 1:
            raise ValueError(f"tokens_per_entry is {self.tokens_per_entry}, not a power of two")

    @property
    def group(self) -> str:
        """The name of the cache group, such as `full`, `sliding_128` or `full_compressed_4`."""
        span = "full" if self.window is None else f"sliding_{self.window}"
        compression = f"_compressed_{self.tokens_per_entry}" if self.tokens_per_entry > 1 else ""
        return self.group_name or span + compression

    def shape(self, num_pages: int, page_size: int) -> tuple[int, ...]:
        """The cache tensor's shape. `page_size` must be a multiple of `tokens_per_entry`."""
        entries = page_size // self.tokens_per_entry
        return num_pages, 1 if self.latent else 2, self.num_heads, entries, self.head_dim

    def page_bytes(self, page_size: int, model_dtype: torch.dtype) -> int:
        return math.prod(self.shape(1, page_size)) * (self.dtype or model_dtype).itemsize


@dataclass(frozen=True)
class AttentionMetadata:
    """Which of a step's T tokens belong to which of S sequences, and where their cache is.

    All tensors are int32. For CUDA graphs both may be padded: a padding sequence has no tokens and
    length 0, and a padding token lies past query_start_loc[S] and has slot -1. Entries of the page
    table past a sequence's length, or wholly before its window, are arbitrary page numbers.

    For a compressed cache, lengths and positions still count tokens, but slots count entries. Only
    the last token of an entry has that entry's slot; the tokens before it have slot -1.

    In a verify step of speculative decoding, each token is listed as a sequence of its own, and
    `run_len` consecutive ones share a row and have consecutive positions. The step is not
    `decode_only`, so all of them are cached before any attends. Each attends to the first
    `seq_lens` keys of its row. Those end with its own or, for a block drafter, with the run's last.
    """

    query_start_loc: Tensor  # [S + 1]
    seq_lens: Tensor  # [S], this step's tokens included
    rows: Tensor  # [S], each sequence's row of the page table
    page_table: Tensor  # [rows, pages]
    positions: Tensor  # [T]
    slot_mapping: Tensor  # [T], each token's place in the KV cache: page * page_size + offset
    decode_only: bool  # sequence i has token i and no other, or is padding
    run_len: int = 1  # above 1 in a verify step, where a kernel may read a run's keys only once

    @property
    def may_prefill(self) -> bool:
        """Whether a sequence may have more than one new token."""
        return not self.decode_only and self.run_len == 1


@dataclass(frozen=True)
class StateSpec:
    """The shape of one recurrent layer's state cache on one rank.

    The cache is float32. Each row is a state slot, which holds one sequence's conv_state and
    ssm_state.
    """

    conv_channels: int
    conv_taps: int
    num_heads: int  # may be 0 on a rank that holds no heads
    value_dim: int
    key_dim: int

    def shape(self, num_slots: int) -> tuple[int, int]:
        return num_slots, sum(_align_128_bytes(math.prod(part)) for part in self._parts)

    @property
    def slot_bytes(self) -> int:
        return math.prod(self.shape(1)) * torch.float32.itemsize

    def split(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Split `cache` into views of conv_state and ssm_state.

        conv_state [slots, conv_taps - 1, conv_channels] holds the convolution's last inputs, oldest
        first. ssm_state is [slots, num_heads, value_dim, key_dim]. Both are contiguous within a
        slot. An offset between slots may not fit in 32 bits.
        """
        conv_shape, ssm_shape = self._parts
        ssm_start = _align_128_bytes(math.prod(conv_shape))
        return (
            cache.narrow(1, 0, math.prod(conv_shape)).unflatten(1, conv_shape),
            cache.narrow(1, ssm_start, math.prod(ssm_shape)).unflatten(1, ssm_shape),
        )

    @property
    def _parts(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        conv_shape = self.conv_taps - 1, self.conv_channels
        return conv_shape, (self.num_heads, self.value_dim, self.key_dim)


@dataclass(frozen=True)
class RecurrentMetadata:
    """Which of a step's T tokens belong to which of S sequences, and where their states are.

    All tensors are int32. A sequence reads either the slot that it writes, or a slot that no
    sequence writes in this step; several may read the latter. A padding sequence has no tokens and
    write slot -1. A padding token lies past query_start_loc[S], and its output is finite.
    """

    query_start_loc: Tensor  # [S + 1]
    read_slots: Tensor  # [S], the state slot that holds the initial state; -1 for zeros
    write_slots: Tensor  # [S], the state slot that receives the final state
    decode_only: bool  # sequence i has token i and no other, or is padding
    run_len: int = 1  # above 1 in a verify step, where no sequence has more tokens than this
    states_only: bool = False  # a scan's output is not read, so it may be left unwritten


def _align_128_bytes(num_floats: int) -> int:
    """Round a count of floats up to 128 bytes, which aligns states for vector loads."""
    return -(-num_floats // 32) * 32
