import os
import subprocess
import sys

import pytest

SCRIPT = "from nibble.engine.cache import keep_bytecode; keep_bytecode(); import torch"


@pytest.mark.parametrize("installed", ["without bytecode", "stale", "compiled"])
def test_bytecode_that_python_cannot_keep_beside_torch_is_kept_in_the_cache(tmp_path, installed):
    site, cache = tmp_path / "site", tmp_path / "cache"
    for package in ("torch", "triton"):
        (site / package).mkdir(parents=True)
        (site / package / "__init__.py").touch()
    if installed != "without bytecode":
        subprocess.run([sys.executable, "-E", "-m", "compileall", "-q", site], check=True)
    if installed == "stale":
        (site / "torch" / "__init__.py").write_text("changed = True")
    env = {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(cache), "PYTHONPYCACHEPREFIX": ""}
    subprocess.run([sys.executable, "-B", "-c", SCRIPT], env=os.environ | env, check=True)
    assert any(cache.glob("nibble/bytecode/**/torch/*.pyc")) == (installed != "compiled")
