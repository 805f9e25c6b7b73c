import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel's module is imported
# The models here are tiny, and tests run side by side: more threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# With a root handler, Nibble's records go to pytest's log capture and never to the terminal, even
# those that a server's thread logs between two tests.
logging.root.addHandler(logging.NullHandler())

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def fresh_log_level():
    """Starting an engine sets it, and a file's tests should not depend on which ran before."""
    logging.getLogger("nibble").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def freed_gpu_memory():
    """Tests run side by side on one GPU, so none may keep its allocator's cache."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
