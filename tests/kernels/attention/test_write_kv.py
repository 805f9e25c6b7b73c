"""Caching keys and values without attending leaves the cache as attention would."""

import pytest
import torch

from nibble.kernels.attention import paged
from nibble.kernels.reference import attention as reference
from nibble.kernels.specs import Attention, AttentionMetadata, Rotary
from tests.support import DEVICE, distance


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize("implementation", [paged, reference])
def test_the_cache_holds_what_attention_would_write(implementation, dtype):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        k, v = torch.randn(4, 2, 3, 32).half().unbind(1)
        angles, (q_norm, k_norm) = torch.randn(8, 16), torch.randn(2, 32).half()
        rotary, scales = Rotary(torch.stack([angles.cos(), angles.sin()], 1)), torch.rand(2, 3) + 1
        spec = Attention(1.0, 2, 1, None, rotary, q_norm, k_norm, cache_scales=scales)
        lists = (
            [0, 3],
            [6],
            [0],
            [[1, 0]],
            [3, 4, 5, 0],
            [7, 0, 1, -1],
        )  # The last token is padding.
        metadata = AttentionMetadata(*(torch.tensor(each).int() for each in lists), False)
        written, attended = torch.zeros(2, 2, 2, 3, 4, 32).to(dtype)
        reference.attend(torch.randn(4, 5, 32).half(), k, v, attended, metadata, spec)
    implementation.write_kv(k, v, written, metadata, spec)
    assert distance(written.float(), attended.float()) < (0.002 if dtype.itemsize == 2 else 0.02)
