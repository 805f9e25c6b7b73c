"""A signal ends a command wherever its main thread is, and the clean-ups run."""

import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from benchmarks.lib.live_server import until

PRELUDE = """
import os, signal, subprocess, sys, threading, time
from nibble.engine.launcher.signals import SignalWatcher, cleanup_on_signal, signals_deferred

def send(number=signal.SIGTERM):
    os.kill(os.getpid(), number)

with SignalWatcher() as watcher, cleanup_on_signal(lambda: print("cleaned up")):
"""


def run(body, on_hangup="SIG_DFL"):
    code = f"import signal; signal.signal(signal.SIGHUP, signal.{on_hangup})"
    code += PRELUDE + textwrap.indent(textwrap.dedent(body), "    ")
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.stderr == ""
    return done.returncode, done.stdout.splitlines()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_is_not_lost_in_code_that_discards_exceptions(number):
    body = f"""
    class Finalized:
        def __del__(self):
            send({number})
            time.sleep(100)

    Finalized()
    """
    assert run(body) == (128 + number, ["cleaned up"])


def test_a_signal_that_another_thread_receives_ends_a_blocked_main_thread():
    body = """
    threading.Timer(0.05, signal.raise_signal, [signal.SIGTERM]).start()
    threading.Event().wait()
    """
    assert run(body) == (143, ["cleaned up"])


def test_a_command_under_nohup_outlives_its_terminal():
    assert run("send(signal.SIGHUP)\nprint('done')", "SIG_IGN") == (0, ["done"])


def test_a_deferred_block_finishes_first():
    body = """
    with signals_deferred():
        send()
        time.sleep(0.1)
        print("published")
    time.sleep(100)
    """
    assert run(body) == (143, ["published", "cleaned up"])


def test_the_workers_of_a_process_pool_end_too():
    body = """
    print(subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL, stderr=-2).pid)
    send()
    time.sleep(100)
    """
    status, (pid, _) = run(body)
    assert status == 143
    until(lambda: all(p.status() == "zombie" for p in psutil.process_iter() if p.pid == int(pid)))


def test_a_handler_gets_only_the_signals_that_come_after_the_hand_over():
    hand_over = "watcher.hand_over(lambda number, frame: print('handled'))"
    assert run(f"send()\n{hand_over}\nprint('serving')") == (143, ["cleaned up"])
    assert run(f"{hand_over}\nsend()\nprint('draining')") == (0, ["handled", "draining"])
