"""A draft model's architecture as plain data: a small decoder, and how it joins its target."""

from dataclasses import dataclass

from nibble.engine.layers.architecture import Architecture


@dataclass(frozen=True)
class Eagle3Config:
    norm_taps_together: bool = False  # `norm_before_fc`
    norm_each_tap: bool = False  # `fc_norm`
    norm_before_residual: bool = False  # the residual stream starts as the normed state
    norm_output: bool = False  # the next draft takes the state after the final norm


@dataclass(frozen=True)
class MTPConfig:
    """The names of the modules that join a token's embedding to the state before it."""

    embedding_norm: str
    state_norm: str
    projection: str
    head: str = "lm_head"  # The target's serves if there is none of this name.
    normed_states: bool = True  # it reads the target's states after the final norm
    feeds_back_normed: bool = True  # and likewise its own, in its later passes
    # With several residual streams, `projection` takes the embedding alone, and this each stream.
    state_projection: str | None = None
    norm_spans_streams: bool = False  # `state_norm` takes all streams together, and not each alone


@dataclass(frozen=True)
class DFlash2Config:
    """What DFlash2 adds: a convolution around each block, and a selector among candidates."""

    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True)
class BlockDraftConfig:
    """DFlash and DSpark, which draft in one pass over the newest token (the anchor) and masks."""

    mask_token: int
    causal: tuple[bool, ...]  # for each layer; otherwise the pass's tokens all see each other
    sample_from_anchor: bool = False  # each position predicts the next token, and not its own
    markov_rank: int = 0  # of DSpark's logit bias from the previous token
    dflash2: DFlash2Config | None = None


@dataclass(frozen=True)
class DraftArchitecture:
    method: str
    decoder: Architecture  # Its vocabulary is the target's.
    wiring: Eagle3Config | MTPConfig | BlockDraftConfig
    taps: tuple[int, ...]  # the target's hidden states that it reads; see `decoder.Taps`
    head_size: int  # the number of tokens that it can draft; `d2t` maps them to the target's
    num_tokens: int  # how many it drafts, unless the user says
