"""Device functions that read one sequence's sampling settings, logits and random noise."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nibble.kernels.sampling import state
from nibble.kernels.sampling.state import Settings

# Tokens are handled in groups of this many: one cache line of 16-bit logits, or two mask words.
GROUP = tl.constexpr(64)
MAX_COUNT = tl.constexpr(state.MAX_COUNT)
_IN_PROMPT = tl.constexpr(state.IN_PROMPT)
_SUPPRESSED = tl.constexpr(state.SUPPRESSED)
_BIAS_SHIFT = tl.constexpr(state.BIAS_SHIFT)
_BIAS_UNIT = tl.constexpr(state.BIAS_UNIT)
_MAX_LOGIT = tl.constexpr(state.MAX_LOGIT)
_SUPPRESSED_LOGIT = tl.constexpr(state.SUPPRESSED_LOGIT)
_NUM_SETTINGS = tl.constexpr(len(Settings._fields))
_COLUMNS = tl.constexpr(Settings(*range(len(Settings._fields))))  # each setting's place in its row


class Row(NamedTuple):
    """Pointers to one sequence's row of each array, and its `Settings` at the current position."""

    logits: Any
    mask: Any
    token_state: Any
    has_mask: Any
    has_token_state: Any
    repetition_penalty: Any
    frequency_penalty: Any
    presence_penalty: Any
    suppressed_bit: Any  # SUPPRESSED before `min_length`, and 0 from then on
    inv_temperature: Any
    min_p_gap: Any
    top_k: Any
    top_p: Any
    first_key: Any  # two keys for the noise, hashed from the seed and the position
    second_key: Any


@triton.jit
def load_row(
    seq: tl.tensor,
    state_row: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    lengths: tl.tensor,
    masks: tl.tensor,
    has_masks: tl.tensor,
    settings: tl.tensor,
    token_state: tl.tensor,
    VOCAB: tl.constexpr,
) -> Row:
    """Describe sequence `seq` of the batch, whose sampling state is in row `state_row`."""
    COLUMN: tl.constexpr = _COLUMNS.value
    settings += state_row * _NUM_SETTINGS
    length = tl.load(lengths + seq)
    seed_low = tl.load(settings + COLUMN.seed_low).to(tl.uint32)
    first_key = _hash(seed_low ^ _hash(length.to(tl.uint32)))
    return Row(
        logits + seq.to(tl.int64) * stride,
        masks + seq * ((VOCAB + 31) // 32),
        token_state + state_row.to(tl.int64) * VOCAB,
        has_masks != 0,
        tl.load(settings + COLUMN.has_token_state) != 0,
        tl.load(settings + COLUMN.repetition_penalty).to(tl.float32),
        tl.load(settings + COLUMN.frequency_penalty).to(tl.float32),
        tl.load(settings + COLUMN.presence_penalty).to(tl.float32),
        tl.where(length < tl.load(settings + COLUMN.min_length).to(tl.int32), _SUPPRESSED, 0),
        tl.load(settings + COLUMN.inv_temperature).to(tl.float32),
        tl.load(settings + COLUMN.min_p_gap).to(tl.float32),
        tl.load(settings + COLUMN.top_k).to(tl.int32),
        tl.load(settings + COLUMN.top_p).to(tl.float32),
        first_key,
        _hash(tl.load(settings + COLUMN.seed_high).to(tl.uint32) ^ first_key),
    )


@triton.jit
def token_ids(groups: tl.tensor) -> tl.tensor:
    """The ids [groups, GROUP] of the tokens in these groups."""
    return groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def load_logits(row: Row, groups: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """The model's logits [groups, GROUP] for these groups, in float32."""
    tokens = token_ids(groups)
    return tl.load(row.logits + tokens, tokens < VOCAB, 0.0).to(tl.float32)


@triton.jit
def process_logits(row: Row, x: tl.tensor, groups: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Apply the bias, the penalties and the grammar's mask to the logits x [groups, GROUP].

    Tokens past the vocabulary get -inf. Both kernels must compute the same bits, so the one
    multiply-add that rounds is an explicit FMA.
    """
    tokens = token_ids(groups)
    in_vocab = tokens < VOCAB
    if row.has_token_state:
        states = tl.load(row.token_state + tokens, in_vocab, 0)
        count = states & MAX_COUNT
        x += (states >> _BIAS_SHIFT).to(tl.float32) * _BIAS_UNIT
        factor = tl.where(x > 0, 1 / row.repetition_penalty, row.repetition_penalty)
        x = tl.where((states & (MAX_COUNT | _IN_PROMPT)) != 0, x * factor, x)
        x = tl.where(
            count > 0,
            tl.fma(count.to(tl.float32), -row.frequency_penalty, x) - row.presence_penalty,
            x,
        )
        x = tl.minimum(tl.maximum(x, -_MAX_LOGIT), _MAX_LOGIT)
        x = tl.where((states & row.suppressed_bit) != 0, _SUPPRESSED_LOGIT, x)
    if row.has_mask:
        # Loading a word for each token would send every tile through shared memory.
        low = tl.load(row.mask + 2 * groups, groups * GROUP < VOCAB, 0)
        high = tl.load(row.mask + 2 * groups + 1, groups * GROUP + 32 < VOCAB, 0)
        words = tl.where(tl.arange(0, GROUP)[None, :] < 32, low[:, None], high[:, None])
        x = tl.where((words >> (tokens & 31)) & 1 != 0, x, -float("inf"))
    return tl.where(in_vocab, x, -float("inf"))


@triton.jit
def relative_prob(row: Row, x: tl.tensor, max_logit: tl.tensor) -> tl.tensor:
    """The probability of the logit x after the temperature, divided by that of `max_logit`."""
    return tl.exp((x - max_logit) * row.inv_temperature)


@triton.jit
def exponential_noise(row: Row, tokens: tl.tensor) -> tl.tensor:
    """An Exp(1) variate for each token, which depends on the seed, position and token alone."""
    bits = _hash(_hash(tokens.to(tl.uint32) ^ row.first_key) ^ row.second_key)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # An unlikely token is sampled when its noise is tiny, and 1 - u would round those digits away.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return tl.where(u < 1 / 32, series, -tl.log(1 - u))


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def count_token(row: Row, token: tl.tensor) -> None:
    """Count a sampled token in the sequence's token state, for its penalties."""
    word = tl.load(row.token_state + token)
    tl.store(row.token_state + token, word + 1, (word & MAX_COUNT) < MAX_COUNT)
