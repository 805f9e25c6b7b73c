"""What tests of every part share."""

import os
from pathlib import Path

import pytest
import torch

from nibble.kernels.runtime.workspace import Workspace

ROOT = Path(__file__).resolve().parent.parent
# Exports by the real quantization tools. They are not in the repository.
SHARED = Path(os.environ.get("NIBBLE_TEST_DATA", ROOT.parent / "shared"))

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
WORKSPACE = Workspace(DEVICE)
# The Triton interpreter's tl.dot is silently wrong in bfloat16.
HALF_DTYPES = [torch.bfloat16, torch.float16] if ON_GPU else [torch.float16]
# Relative L2 distance of a correct model's logits from the exact ones.
LOGIT_LIMITS = {torch.float32: 0.001, torch.float16: 0.005, torch.bfloat16: 0.03}


def shared(*parts):
    """A path in the outside test data; skips the test where that is absent."""
    path = SHARED.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"outside test data is absent: {'/'.join(parts)} (set NIBBLE_TEST_DATA)")
    return path


def distance(got, expected):
    """Relative L2 distance. NaN compares as false with any limit."""
    assert got.shape == expected.shape
    expected = expected.double().cpu()
    return float((got.double().cpu() - expected).norm() / expected.norm())
