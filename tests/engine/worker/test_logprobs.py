import pytest
import torch

from nibble.engine.worker.runner import logprobs
from tests.support import DEVICE


@pytest.mark.parametrize("piece", [1 << 24, 700, 1])
def test_logprobs_ranks_and_alternatives_are_the_exact_ones(piece, monkeypatch):
    monkeypatch.setattr(logprobs, "_PIECE", piece)
    logits = 4 * torch.randn(7, 300, device=DEVICE)
    ordered, order = logits.double().log_softmax(1).sort(descending=True)
    places = torch.tensor([0, 1, 2, 3, 4, 100, 299], device=DEVICE)[:, None]
    own, rank, top_ids, top = logprobs.gather(logits, order.gather(1, places)[:, 0].int(), 4)
    torch.testing.assert_close(own, ordered.gather(1, places)[:, 0].float())
    torch.testing.assert_close(top, ordered[:, :4].float())
    assert rank.tolist() == (places[:, 0] + 1).tolist()
    assert top_ids.tolist() == order[:, :4].tolist()


@pytest.mark.parametrize("top", [1, 3])
def test_a_likeliest_token_heads_the_list_with_exactly_its_own_logprob(top):
    logits = torch.randn(5, 300, device=DEVICE).bfloat16()
    logits[:, [7, 50, 200, 299]] = 6
    logits[4, 8] = 90  # a certainty, whose logprob is 0
    tokens = torch.tensor([7, 50, 200, 299, 8], device=DEVICE)
    own, rank, top_ids, top_logprobs = logprobs.gather(logits, tokens, top)
    assert top_ids[:, 0].tolist() == tokens.tolist()
    assert top_logprobs[:, 0].tolist() == own.tolist()
    assert top_logprobs[:4, -1].tolist() == own[:4].tolist()
    assert rank.tolist() == [1] * 5


@pytest.mark.parametrize(("top", "width"), [(0, 0), (20, 5)])
def test_a_failed_row_disturbs_no_other(top, width):
    logits = torch.tensor([[torch.nan] * 5, [0.0] * 5], device=DEVICE)
    own, _, top_ids, _ = logprobs.gather(logits, torch.tensor([-1, 2], device=DEVICE), top)
    assert own[1].exp().item() == pytest.approx(0.2)
    assert top_ids.shape == (2, width)
