import pytest

from tests.engine.launcher.launching import launcher


@pytest.fixture
def launch():
    with launcher() as launch:
        yield launch
