from dataclasses import replace

import pytest
import torch

from nibble.engine.tools import check as checking
from nibble.engine.tools.check import check
from nibble.engine.tools.check_cases import Sizes, operation_cases
from nibble.kernels.dispatch.backend import Backend
from nibble.kernels.dispatch.registry import DEQUANT
from nibble.kernels.reference import matmul
from nibble.kernels.runtime.timing import PeakRates
from nibble.kernels.weight import Format, Scheme
from tests.support import ON_GPU

SMALL = Sizes(hidden=128, width=128, num_experts=4, top_k=2, context=16)


def report(*arguments):
    lines = []
    return check(lines.append, *arguments), "\n".join(lines)


def on_cpu():
    return Backend(torch.device("cpu"), torch.bfloat16)


def test_on_a_cpu_it_gives_versions_the_reference_and_why_nothing_else_ran():
    passed, text = report(on_cpu(), SMALL)
    assert passed and f"torch {torch.__version__}" in text and "Triton 3." in text
    assert text.count("| ok |") == 4 * len(Format)
    assert "- dequant: it needs a GPU" in text


def test_a_kernels_share_is_of_the_bandwidth_or_the_flops_that_bound_it(monkeypatch):
    monkeypatch.setattr(checking, "_SCHEMES", {DEQUANT: [Scheme(Format.PLAIN)]})
    monkeypatch.setattr(checking, "_peak_rates", lambda *_: PeakRates(bytes=1e12, flops=2e12))
    monkeypatch.setattr(checking, "_microseconds", lambda *_: 1.0)
    rows = [line.split(" | ") for line in report(on_cpu(), SMALL)[1].splitlines() if "| ok" in line]
    # One token reads two experts of 3 x 128 x 128 x 2 bytes, and multiplies by each weight once.
    assert [row[5] for row in rows[:2]] == ["20% of bandwidth", "157% of FLOPs"]


@pytest.mark.parametrize(
    ("spoil", "row"),
    [
        (lambda y: y.flip(1), "FAILED: the limit is 0.03"),
        (lambda y: y.no, "FAILED: AttributeError"),
    ],
)
def test_a_wrong_kernel_gets_its_own_rows_and_fails_the_check(monkeypatch, spoil, row):
    right = matmul.Linear.__call__
    monkeypatch.setattr(
        matmul.Linear,
        "__call__",
        lambda self, x: spoil(right(self, x)) if x.dtype == torch.bfloat16 else right(self, x),
    )
    passed, text = report(on_cpu(), SMALL)
    assert not passed and text.count(row) == text.count("| ok |") == 2 * len(Format)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="needs Triton's interpreter")
def test_the_kernels_other_than_gemms_are_tried_and_agree():
    backend = Backend(torch.device("cpu"), torch.float16, triton=True)
    cases = list(operation_cases(backend, replace(SMALL, num_heads=2, vocab_size=256)))
    assert {"Mamba-2", "delta rule", "attention, FP8 cache"} < {case.name for case in cases}
    assert all(case.cost.nbytes > 0 for case in cases if case.cost) and cases[0].cost
    errors = {(case.name, case.num_tokens): case.error() for case in cases}
    assert {case: error for case, error in errors.items() if not error < DEQUANT.tolerance} == {}


@pytest.mark.gpu
def test_every_kernel_of_this_gpu_agrees_and_is_timed(monkeypatch):
    monkeypatch.setitem(checking._SCHEMES, DEQUANT, checking._SCHEMES[DEQUANT][:1])
    passed, text = report()
    assert passed and "| experts nvfp4 w4a16 | 1024 |" in text, text
    assert "% of bandwidth" in text and "% of FLOPs" in text
