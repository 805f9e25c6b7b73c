import os

from nibble.configs.cache import cache_folder


def test_a_user_with_no_home_gets_no_cache_in_the_working_folder(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 9)
    assert cache_folder("tiles").is_absolute()
