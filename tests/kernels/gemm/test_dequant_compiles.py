"""What the machine code must be like for Hopper, checked without one."""

import re

import pytest
import torch

from nibble.kernels.gemm.dequant.layers import Gemm
from nibble.kernels.gemm.dequant.tiles import from_text
from nibble.kernels.moe.permute import Routes
from nibble.kernels.specs import Activation
from tests.kernels.offline import compile_launches
from tests.kernels.weights import random_weight
from tests.support import WORKSPACE

CASES = [
    ("nvfp4", "moe_gemv"),
    ("int4", "grouped_gemm"),
    ("int8-asymmetric", "grouped_gemm block_m=32 split_k=2"),
    ("mxfp4", "grouped_gemm block_m=128 block_n=128 block_k=64 extra_m=16 tail_m=32"),
    ("fp8-tensor", "grouped_gemm"),
    ("nvfp4", "sm90_persistent_gemm block_m=160"),
    ("int4-asymmetric", "sm90_persistent_gemm block_m=96"),
    ("int4", "sm90_persistent_gemm block_m=96"),
    ("mxfp8", "grouped_gemm"),
    ("mxfp8", "sm90_persistent_gemm block_m=160"),
]
INSTRUCTION = re.compile(r"\*/\s+(?:@!?U?P\d\s+)?(\S+) ([^;]*);")


def launches():
    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    routes = Routes(empty(4, 2), empty(4, 2, dtype=torch.float32), None, empty(8, 4), empty(8))
    for kind, tile in CASES:
        weight = random_weight(kind, 8, 768, 4096, dtype=torch.bfloat16, device="meta")
        gemm = Gemm([weight] * 2, [None] * 2, torch.bfloat16, WORKSPACE, Activation(), 8)
        gemm.forced_tile = from_text(tile)
        gemm(empty(4, 4096, dtype=torch.bfloat16), routes)


def main_loops(sass):
    """The innermost loops with a WGMMA, each as a list of (operation, operands)."""
    lines, labels, end = sass.splitlines(), {}, 0
    for number, line in enumerate(lines):
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = number
        jump = re.search(r"BRA.*\((\.L_x_\d+)\)", line)
        if jump and labels.get(jump[1], -1) >= end:
            body = INSTRUCTION.findall("\n".join(lines[labels[jump[1]] : number]))
            if any(operation.startswith("HGMMA") for operation, _ in body):
                end = number
                yield body


def overwritten_operands(loop):
    """Instructions that write to a register while a WGMMA may still read it."""
    committed, current = [], set()
    for operation, operands in loop * 2:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if operation.startswith("HGMMA"):
            current |= set(range(registers[1], registers[1] + 4))
            if "gsb0" in operands:
                committed, current = [*committed, current], set()
        elif operation.startswith("WARPGROUP.DEPBAR"):
            committed = committed[max(0, len(committed) - int(operands.split(",")[1], 16)) :]
        elif operands.startswith("R") and not operands.startswith("RZ"):
            width = 4 if ".128" in operation else 2 if re.search("64|WIDE", operation) else 1
            if current.union(*committed) & set(range(registers[0], registers[0] + width)):
                yield operation, operands


def test_the_check_sees_a_register_overwritten_in_the_next_iteration():
    loop = [("LDS.64", "R6, [R2]"), ("HGMMA.64x16x16", "R24, R4, gdesc[UR4], R24, gsb0")]
    assert list(overwritten_operands([*loop, ("WARPGROUP.DEPBAR.LE", "gsb0, 0x1")])) == loop[:1]
    assert not list(overwritten_operands([*loop, ("WARPGROUP.DEPBAR.LE", "gsb0, 0x0")]))


@pytest.mark.slow
def test_weights_go_from_wide_loads_to_the_tensor_cores_in_registers_and_safely():
    for case, kernel in zip(CASES, compile_launches(launches, "sm_90"), strict=True):
        assert kernel.fits and not kernel.spilled_bytes, case
        assert "LDGSTS.E.BYPASS.128" in kernel.sass, case
        loops = list(main_loops(kernel.sass))
        assert loops, case
        for loop in loops:
            # The stores of `end_live_range` are in the code, and never run.
            stores = sum(operation.startswith("STS") for operation, _ in loop)
            assert stores == (4 if "block_m=160" in case[1] else 0), case
            # ptxas, short of registers, would make each WGMMA wait for the one before.
            waits = sum(operation.startswith("WARPGROUP.DEPBAR") for operation, _ in loop)
            assert waits <= 2 or kernel.name != "sm90_persistent_gemm", case
            assert not list(overwritten_operands(loop)), case
