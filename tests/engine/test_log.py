import os
import re
import subprocess
import sys


def logged(code, **variables):
    """Run code in a process of its own, since a logger's set-up lasts, and return its stderr."""
    code = (
        f"import logging; from nibble.engine import log; l = logging.getLogger('nibble.x');{code}"
    )
    own = re.compile("LOGGING|PROGRESS_BARS|TQDM")
    env = {name: value for name, value in os.environ.items() if not own.search(name)} | variables
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    return done.stderr.splitlines()


def test_quoted_text_cannot_forge_a_record_or_steer_the_terminal():
    first, second = logged(r"log.configure(); log.configure(); l.info('a\x1b[2J\r\nERROR b')")
    assert first.endswith(r"INFO a\x1b[2J\r")
    assert second == "    ERROR b"


def test_later_ranks_give_only_warnings_under_their_number():
    (line,) = logged("log.configure(rank=2); l.info('a'); l.warning('b')")
    assert line.endswith("WARNING [rank 2] b")


def test_an_application_with_its_own_logging_gets_each_record_once():
    assert logged("log.configure(); logging.basicConfig(); l.info('a')") == ["INFO:nibble.x:a"]


def test_the_level_comes_from_the_environment():
    assert not logged("log.configure(); l.info('a')", VLLM_LOGGING_LEVEL="warning")
    assert "use DEBUG" in logged("log.configure()", NIBBLE_LOGGING_LEVEL="loud")[-1]


def test_a_redirected_log_gets_no_download_bars():
    bar = (
        "from huggingface_hub.utils import tqdm as hub; from tqdm import tqdm;"
        "list(hub(range(3))); list(tqdm(range(3)))"
    )
    assert logged(bar)
    assert not logged(f"log.hide_progress_bars_if_redirected(); {bar}")
