"""The workers' cache of compiled programs stays within its size, and never fails a program."""

import os

import pytest

from tests.support import scripts
from tests.support.kernels import CPU_ONLY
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


@pytest.mark.core
def test_a_cache_that_refuses_writes_does_not_fail_a_compilation(tmp_path):
    # Like a quota, this limit fails writes while the disk shows room. The CPU stands in for a GPU.
    source = """
        import resource, tensorflow as tf
        from tfalloc_magic.frameworks.tensorflow import xla_cache
        xla_cache.use("card")
        tell("read_only" in os.environ.pop("TF_XLA_FLAGS"))
        os.environ.pop("XLA_FLAGS", None)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        xla_cache.use("card")
        os.environ["TF_XLA_FLAGS"] = os.environ["TF_XLA_FLAGS"].replace("=GPU", "=CPU")
        tell(["read_only" in os.environ["TF_XLA_FLAGS"], "XLA_FLAGS" in os.environ])
        tell(float(tf.function(lambda x: x * 2, jit_compile=True)(tf.constant(4.0))))
    """
    output = scripts.run(source, {**CPU_ONLY, "XDG_CACHE_HOME": tmp_path})
    assert output.told == [False, [True, False], 8]
    assert not [path for path in tmp_path.glob("tfalloc/**/*") if path.is_file()]
