"""What the start-up log says of kernels, on a card that is not there."""

import logging

import pytest

from nibble.engine.config import EngineConfig
from nibble.engine.distributed.group import Group, Ranks
from nibble.engine.worker.startup.load_model import load_model
from nibble.kernels.dispatch.machine import profile
from tests.engine.forward import CPU
from tests.support import shared


@pytest.mark.parametrize(
    ("card", "causes"), [("thor", ["checkpoint"]), ("h100", ["hardware", "checkpoint"])]
)
def test_nemotrons_weight_only_experts_get_one_line_of_information(caplog, card, causes):
    # The memory warning would compare the absent card's memory with this host's.
    caplog.set_level(logging.ERROR, "nibble.engine.worker.startup.memory")
    config = EngineConfig(str(shared("checkpoints", "nemotron_h-modelopt-mixed_w4a16")))
    with caplog.at_level(logging.INFO, "nibble"):
        for group in (Group(rank, 2) for rank in range(2)):
            load_model(config, Ranks(group, group), CPU, machine=profile(card))
    (line,) = (message for message in caplog.messages if message.startswith("Experts"))
    assert line.startswith("Experts: nvfp4 w4a16 runs on dequant. Not native: ")
    assert [part.partition("]")[0] for part in line.split("[")[1:]] == causes
    assert {record.levelno for record in caplog.records} == {logging.INFO}
