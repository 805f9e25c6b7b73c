import pytest

from nibble.configs import tiles as tuned
from nibble.kernels.gemm.dequant import heuristics, sm90_persistent_gemm
from nibble.kernels.runtime.target import Target
from tests.kernels.offline import pretending


@pytest.fixture
def as_on_an_h100(monkeypatch):
    """Layers choose their tiles as on an H100. Only a dry run may call them."""
    monkeypatch.setattr(sm90_persistent_gemm.nvrtc, "version", lambda: (13, 0))
    shipped = tuned.TunedTiles("sm_90")
    monkeypatch.setattr(heuristics, "tuned_tiles", lambda device: shipped)
    with pretending(Target.of("h100")):
        yield
