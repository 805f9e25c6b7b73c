"""The check of padding ids that the tests of `dequant` and `native` share."""

import torch

from tests.support import DEVICE, HALF_DTYPES, distance


def check_padding(experts, twin, limit, monkeypatch):
    """Route to two experts of 32 columns, with NaN in padding's weights and in unwritten rows."""
    x = torch.randn(2, 32, device=DEVICE).to(HALF_DTYPES[0])
    topk_ids = torch.tensor([[-1, 1], [-1, -1]], dtype=torch.int32, device=DEVICE)
    topk_weights = torch.where(topk_ids < 0, torch.nan, 0.7)
    expected = twin(x.float(), topk_ids, topk_weights)
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    got = experts(x, topk_ids, topk_weights)
    assert distance(got[0], expected[0]) < limit
    assert not got[1].any()
