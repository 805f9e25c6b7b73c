import pytest

from tests.engine.parallel.launching import launcher


@pytest.fixture
def launch():
    with launcher() as launch:
        yield launch
