"""The layout of the sampling state on the device, which the kernels and their twin share.

Each running sequence has one row of both arrays.

`settings` is float64 [rows, len(Settings._fields)], and holds a `Settings` in each row.

`token_state` is int32 [rows, vocab_size], and holds what the penalties, `logit_bias` and
`min_tokens` need to know about each token. It is read only for rows with `has_token_state`:

    31                   16       15           14       13                  0
    |  logit bias, signed  | suppressed | in the prompt | count in the output |
"""

from typing import NamedTuple

from torch import Tensor

MAX_COUNT = (1 << 14) - 1  # The count saturates at this value.
IN_PROMPT = 1 << 14
SUPPRESSED = 1 << 15  # The token is not sampled before the sequence reaches `min_length`.
BIAS_SHIFT = 16
BIAS_UNIT = 1 / 256  # Whole numbers are exact, and the rest are finer than a bfloat16 logit.

MAX_LOGIT = 1e37  # Penalties cannot push a logit past this.
# The logit of a suppressed token. It is finite, so that a grammar which allows nothing but a stop
# token can still end.
SUPPRESSED_LOGIT = -1e38


class Settings(NamedTuple):
    """A sequence's sampling parameters, in the form that the kernels use."""

    inv_temperature: float  # 1 / temperature, or 0 for greedy sampling
    has_token_state: float  # 1 if the sequence's row of `token_state` is in use
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    min_length: float  # the length, prompt included, from which SUPPRESSED is ignored
    min_p_gap: float  # min-p as the largest distance below the top logit; infinite when off
    top_k: float  # 0 is off
    top_p: float  # 1 is off
    seed_low: float  # two 32-bit words hashed from the request's seed
    seed_high: float

    @property
    def has_filters(self) -> bool:
        """Whether top-k, top-p or min-p can change the sample."""
        is_cut = self.top_k > 0 or self.top_p < 1 or self.min_p_gap < float("inf")
        return is_cut and self.inv_temperature > 0


class SamplerInputs(NamedTuple):
    """All that `sample` takes besides the logits. Its docstring describes them."""

    rows: Tensor
    lengths: Tensor
    masks: Tensor | None
    settings: Tensor
    token_state: Tensor
