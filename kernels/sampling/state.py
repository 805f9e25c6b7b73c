"""What the sampling kernels and their twin know about each row.

`settings` float64 [rows, len(Settings._fields)] holds a `Settings` for each row.
`marks` int32 [rows, vocab_size] holds a word for each token, and is read only for `marked` rows:

    31             16   15     14     13            0
    |  bias, signed  | stop | prompt | times drawn  |
"""

from typing import NamedTuple

MAX_COUNT = (1 << 14) - 1  # the count stays here once it gets here
IN_PROMPT = 1 << 14
IS_STOP = 1 << 15
BIAS_SHIFT = 16
BIAS_UNIT = 1 / 256  # whole numbers are exact, and the rest are finer than a bfloat16 logit

MAX_LOGIT = 1e37  # penalties cannot push a logit past this
# A stop token's logit before min_tokens. It is finite, so that a grammar which allows nothing
# else can still end.
LAST_RESORT = -1e38


class Settings(NamedTuple):
    sharpness: float  # 1 / temperature, or 0 for greedy
    marked: float  # 1 if the row has marks
    repetition: float
    frequency: float
    presence: float
    min_length: float  # stop tokens are held back while fewer tokens than this are known
    min_p_gap: float  # how far below the best a logit may lie; infinite when off
    top_k: float  # 0 is off
    top_p: float  # 1 is off
    key_low: float  # two well-mixed 32-bit words made from the seed
    key_high: float
