"""N-gram lookup: what it drafts, and the kernel against its twin."""

import pytest
import torch

from nibble.kernels.reference import ngram as reference
from nibble.kernels.sampling import ngram
from nibble.kernels.specs import NgramLookup
from tests.support import DEVICE


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("module", [reference, ngram])
@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3], [4, 5, 6, 9]),  # the longest match
        ([2, 3, 4, 2, 3, 5, 6, 7, 8, 2, 3], [5, 6, 7, 8]),  # the latest of equals
        ([9, 1, 2, 3, 1, 2], [3, 1, 2, 3]),  # a continuation that runs into the end
        ([1, 2, 5, 2], [2, 2, 2, 2]),  # a match that is too short
        ([7], [7, 7, 7, 7]),
    ],
)
def test_the_drafts_follow_the_best_match_and_join_the_history(module, text, drafts):
    history = ints([[0] * 64, text + [3] * (64 - len(text))])
    got = module.draft_ngrams(history, ints([1]), ints([len(text) - 1]), 4, NgramLookup(2, 3))
    assert got.tolist() == [drafts]
    assert history[1, : len(text) + 4].tolist() == text + drafts


@pytest.mark.parametrize(("width", "lookup"), [(64, (1, 4)), (128, (3, 3)), (8192, (2, 9))])
def test_the_kernel_equals_its_twin_in_a_ring_that_has_wrapped(width, lookup):
    generator = torch.Generator().manual_seed(0)
    history = torch.randint(3, (6, width), generator=generator, dtype=torch.int32).to(DEVICE)
    positions = ints([0, 2, width - 33, width - 1, width, 3 * width + 17])
    arguments, copy = (
        (ints([5, 0, 1, 4, 3, 2]), positions, 7, NgramLookup(*lookup)),
        history.clone(),
    )
    assert ngram.draft_ngrams(history, *arguments).equal(reference.draft_ngrams(copy, *arguments))
    assert history.equal(copy)
