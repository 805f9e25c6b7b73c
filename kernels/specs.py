"""What the Triton kernels and their twins are told about a layer or a batch."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nibble.kernels.weight import QuantWeight


@dataclass(frozen=True)
class Activation:
    """silu: silu(gate) * up. relu2: relu(up) ** 2, with no gate.

    clamped_swiglu: a * sigmoid(1.702 a) * (clamp(up, -limit, limit) + 1); a = min(gate, limit).
    """

    name: Literal["silu", "clamped_swiglu", "relu2"] = "silu"
    limit: float = 7.0


@dataclass(frozen=True)
class FeedForward:
    """down(activation(gate(x), up(x))), for one MLP or, with a leading E everywhere, for experts.

    The three weights may differ in format.
    """

    gate: QuantWeight | None
    up: QuantWeight
    down: QuantWeight
    activation: Activation = Activation()
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


@dataclass(frozen=True)
class Router:
    """Scores all experts for a token and picks `top_k` distinct ones.

    scores = scoring(x @ weight.T + bias), in float32. Experts are picked by score + `choice_bias`,
    within the best `top_groups` of `num_groups` equal groups; a group ranks by the sum of its two
    best. The picks' weights are their scores, summed to 1 if `renormalize`, times `scale`.

    Every token also gets the `num_shared` experts E, E + 1 and so on, after its picks. Their weight
    is 1 or, with `shared_gate`, the sigmoid of one more logit: the weight then has a row E for it.
    """

    weight: Tensor  # [E, hidden]
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    bias: Tensor | None = None  # [E]
    choice_bias: Tensor | None = None  # float32 [E]
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    num_shared: int = 0
    shared_gate: bool = False

    @property
    def num_experts(self) -> int:
        return len(self.weight) - self.shared_gate


@dataclass(frozen=True)
class Rotary:
    """Turns the first `2 * table.shape[2]` channels of a head; in latent attention, the last."""

    table: Tensor  # float32 [positions, 2, pairs]: cosines, then sines
    interleaved: bool = False  # a pair is channels (2i, 2i + 1) rather than (i, i + pairs)


@dataclass(frozen=True)
class Attention:
    """Causal attention on one rank's heads.

    Query head h reads KV head (h + head_offset) // group_size, so a rank's share may begin and end
    inside a group.
    """

    scale: float
    group_size: int  # query heads per KV head in the whole model
    head_offset: int = 0
    window: int | None = None  # a token sees itself and the window - 1 before it
    rotary: Rotary | None = None
    q_norm: Tensor | None = None  # [head_dim]: RMS norm of each head, before the rotation
    k_norm: Tensor | None = None
    norm_eps: float = 1e-6
    sinks: Tensor | None = None  # float32 [heads]: one more logit in each softmax, with no value
    # With an FP8 cache, float32 [2, kv_heads]: it holds keys and values divided by these. They are
    # for E4M3's range of 448, whichever type the cache has. A latent has one scale, given twice.
    cache_scales: Tensor | None = None


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule on one rank's value heads, each with a state S [value_dim, key_dim].

    q and k are scaled to length 1, and q then by key_dim ** -0.5. For each token, in order:
    S *= exp(-exp(a_log) * softplus(a + dt_bias)); S += outer(sigmoid(b) * (v - S @ k), k);
    out = S @ q. Value head h reads key head (h + head_offset) // group_size.
    """

    a_log: Tensor  # float32 [heads]
    dt_bias: Tensor  # float32 [heads]
    group_size: int  # value heads per key head in the whole model
    head_offset: int = 0
    norm_eps: float = 1e-6  # added to the squared length


@dataclass(frozen=True)
class Convolution:
    """silu(bias + the sum of weight[i] * x[t - (taps - 1) + i]), for each channel by itself."""

    weight: Tensor  # [taps, channels], contiguous
    bias: Tensor | None = None  # [channels]


@dataclass(frozen=True)
class Mamba:
    """Mamba-2 on one rank's heads. For each token and head, with step = softplus(dt + dt_bias):

    state = exp(step * a) * state + step * outer(x, b); y = state @ c + d * x.

    Head h reads b and c of group (h + head_offset) // group_size, so a rank's share may begin and
    end inside a group.
    """

    a: Tensor  # float32 [heads]: -exp(A_log)
    d: Tensor  # float32 [heads]
    dt_bias: Tensor  # float32 [heads]
    group_size: int  # heads per group in the whole model
    head_offset: int = 0
    dt_limits: tuple[float, float] = (0.0, float("inf"))  # the step is clamped to these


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
    dtype: torch.dtype | None = None  # an FP8 type, or None for the model's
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
    """

    query_start_loc: Tensor  # [S + 1]
    seq_lens: Tensor  # [S], this step's tokens included
    rows: Tensor  # [S], each sequence's row of the page table
    page_table: Tensor  # [rows, pages]
    positions: Tensor  # [T]
    slot_mapping: Tensor  # [T], page * page_size + offset, where a token's key and value go
    decode_only: bool  # sequence i has token i and no other, or is padding


@dataclass(frozen=True)
class StateSpec:
    """What one recurrent layer keeps for each sequence on one rank.

    Its cache is float32, with a row for each slot.
    """

    conv_channels: int
    conv_taps: int
    num_heads: int  # may be 0 on a rank that holds no heads
    value_dim: int
    key_dim: int

    def shape(self, num_slots: int) -> tuple[int, int]:
        return num_slots, sum(_whole_lines(math.prod(part)) for part in self._parts)

    @property
    def slot_bytes(self) -> int:
        return math.prod(self.shape(1)) * torch.float32.itemsize

    def split(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """The convolution's last inputs, oldest first, and the state: views of `cache`.

        They are [slots, conv_taps - 1, conv_channels] and [slots, num_heads, value_dim, key_dim],
        and contiguous within a slot. An offset between slots may not fit in 32 bits.
        """
        tail, state = self._parts
        return (
            cache.narrow(1, 0, math.prod(tail)).unflatten(1, tail),
            cache.narrow(1, _whole_lines(math.prod(tail)), math.prod(state)).unflatten(1, state),
        )

    @property
    def _parts(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        tail = self.conv_taps - 1, self.conv_channels
        return tail, (self.num_heads, self.value_dim, self.key_dim)


@dataclass(frozen=True)
class RecurrentMetadata:
    """Which of a step's T tokens belong to which of S sequences, and where their states are.

    All tensors are int32. A source is the sequence's own target, or a slot that no sequence writes
    in this step and that several may read. A padding sequence has no tokens and target -1. A
    padding token lies past query_start_loc[S], and gives a finite row.
    """

    query_start_loc: Tensor  # [S + 1]
    read_slots: Tensor  # [S], the slot of the state before the first token; -1 for zeros
    write_slots: Tensor  # [S], the slot that gets the state after the last token
    decode_only: bool  # sequence i has token i and no other, or is padding


def _whole_lines(num_floats: int) -> int:
    """Rounded up to 128 bytes, so that every slot's parts are aligned for wide loads."""
    return -(-num_floats // 32) * 32
