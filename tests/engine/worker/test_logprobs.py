import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nibble.engine.worker.runner import logprobs
from tests.support import DEVICE


def compute(logits, token_ids, top):
    pieces = list(
        logprobs.compute(logits, torch.arange(len(logits), device=DEVICE), token_ids, top)
    )
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return [torch.cat(parts).to(DEVICE) for parts in zip(*pieces, strict=True)]


@pytest.mark.parametrize("piece", [1 << 24, 800, 1])
def test_logprobs_ranks_and_alternatives_are_the_exact_ones(piece, monkeypatch):
    monkeypatch.setattr(logprobs, "_PIECE_LOGITS", piece)
    logits = 4 * torch.randn(7, 300, device=DEVICE)
    ordered, order = logits.double().log_softmax(1).sort(descending=True)
    places = torch.tensor([0, 1, 2, 3, 4, 100, 299], device=DEVICE)[:, None]
    own, rank, top_ids, top = compute(logits, order.gather(1, places)[:, 0].int(), 4)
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
    own, rank, top_ids, top_logprobs = compute(logits, tokens, top)
    assert top_ids[:, 0].tolist() == tokens.tolist()
    assert top_logprobs[:, 0].tolist() == own.tolist()
    assert top_logprobs[:4, -1].tolist() == own[:4].tolist()
    assert rank.tolist() == [1] * 5


@pytest.mark.parametrize(("top", "width"), [(0, 0), (20, 5)])
def test_a_failed_row_disturbs_no_other(top, width):
    logits = torch.tensor([[torch.nan] * 5, [0.0] * 5], device=DEVICE)
    own, _, top_ids, _ = compute(logits, torch.tensor([-1, 2], device=DEVICE), top)
    assert own[1].exp().item() == pytest.approx(0.2)
    assert top_ids.shape == (2, width)


class Allocations(TorchDispatchMode):
    """Adds up the bytes of the tensors that operations return, as if none were freed."""

    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.nbytes += sum(tensor.nbytes for tensor in tree_leaves(result))
        return result


def test_a_piece_takes_no_more_memory_for_more_rows_or_more_top_logprobs(monkeypatch):
    monkeypatch.setattr(logprobs, "_PIECE_LOGITS", 100_000)

    def first_piece(num_rows, top):
        logits, rows = torch.randn(num_rows, 2000), torch.arange(num_rows)
        with Allocations() as allocations:
            next(logprobs.compute(logits, rows, rows, top))
        return allocations.nbytes

    assert max(first_piece(256, top) for top in (5, 100, 1000, 2000)) < 1.01 * first_piece(50, 0)


@pytest.mark.gpu
def test_the_whole_vocabulary_takes_no_more_device_memory_than_a_usual_count():
    logits = torch.randn(256, 151_936, device=DEVICE, dtype=torch.bfloat16)
    rows = torch.arange(256, device=DEVICE)

    def peak(top):
        torch.cuda.reset_peak_memory_stats()
        for _ in logprobs.compute(logits, rows, rows, top):
            pass
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert max(peak(top) for top in (1000, 10_000, 151_936)) <= 1.05 * peak(logprobs.USUAL_TOP)
