import os
import subprocess
import sys

import pytest

from nibble.configs.cache import cache_folder
from nibble.engine.launcher import bytecode as bytecode

SCRIPT = "from nibble.engine.launcher.bytecode import keep_bytecode; keep_bytecode(); import torch"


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
    for path in cache.glob("nibble/bytecode/**/torch/*.pyc"):
        path.write_bytes(path.read_bytes()[:-20])
    subprocess.run([sys.executable, "-B", "-c", SCRIPT], env=os.environ | env, check=True)


def test_a_cache_that_cannot_be_made_does_not_hide_pythons_own_bytecode(tmp_path, monkeypatch):
    (tmp_path / "nibble").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(bytecode, "_is_compiled_every_time", lambda package: True)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    bytecode.keep_bytecode()
    assert sys.pycache_prefix is None


def test_a_user_with_no_home_gets_no_cache_in_the_working_folder(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 9)
    assert cache_folder("tiles").is_absolute()
