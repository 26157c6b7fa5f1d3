"""The workers' cache of compiled programs stays within its size."""

import os

from tfalloc_magic.frameworks.tensorflow import xla_cache


def test_the_compilation_cache_drops_its_oldest_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "tfalloc" / "xla" / "card"
    folder.mkdir(parents=True)
    for age in range(4):
        (folder / f"{age}.pb").write_bytes(bytes(100))
        os.utime(folder / f"{age}.pb", (9 - age, 9 - age))
    xla_cache.prune(limit=250)
    assert sorted(path.name for path in folder.iterdir()) == ["0.pb", "1.pb"]
