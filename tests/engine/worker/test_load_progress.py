import logging
import sys

import pytest

from benchmarks.lib.tiny import tiny_checkpoint
from nibble.engine.worker.startup import load_model
from tests.engine.forward import load


@pytest.mark.parametrize(
    ("terminal", "seconds", "counts"),
    [(False, 0, range(3, 30, 3)), (False, 600, []), (True, 0, [])],
)
def test_a_terminal_gets_a_bar_and_a_log_gets_a_few_lines_if_loading_is_slow(
    tmp_path, monkeypatch, caplog, capsys, terminal, seconds, counts
):
    folder = tiny_checkpoint(tmp_path, "llama")
    capsys.readouterr()
    monkeypatch.setattr(load_model, "_PROGRESS_SECONDS", seconds)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with caplog.at_level(logging.INFO, "nibble"):
        load(folder, load_format="dummy", hf_overrides={"num_hidden_layers": 30})
    lines = [line for line in caplog.messages if line.startswith("Loading")]
    assert lines == [f"Loading: {count} of 30 layers" for count in counts]
    assert ("\r" in capsys.readouterr().err) == terminal
