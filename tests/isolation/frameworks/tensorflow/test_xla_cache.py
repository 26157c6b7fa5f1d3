"""The workers' cache of compiled programs stays within its size, and never fails a program."""

import os

from tests.support import scripts
from tests.support.kernels import CPU_ONLY
from tfalloc_magic.isolation.frameworks.tensorflow import xla_cache


def test_the_compilation_cache_drops_its_oldest_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "tfalloc" / "xla" / "card"
    folder.mkdir(parents=True)
    for age in range(4):
        (folder / f"{age}.pb").write_bytes(bytes(100))
        os.utime(folder / f"{age}.pb", (9 - age, 9 - age))
    xla_cache.prune(limit=250)
    assert sorted(path.name for path in folder.iterdir()) == ["0.pb", "1.pb"]


def test_a_cache_that_refuses_writes_does_not_fail_a_compilation(tmp_path):
    # Like a quota, this limit fails writes while the disk shows room. The CPU stands in for a GPU.
    source = """
        import resource, tensorflow as tf
        from tfalloc_magic.isolation.frameworks.tensorflow import xla_cache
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


def test_a_models_second_fit_finds_its_program_whatever_ran_before(tf_nb, tmp_path):
    opening = f"""
        import os
        from tfalloc_magic.isolation.frameworks.tensorflow import xla_cache
        os.environ["TF_XLA_FLAGS"] = "--tf_xla_persistent_cache_directory={tmp_path}/programs"
        xla_cache.patches.install(xla_cache.REPEATABLE_NAMES)
    """
    fit = "    model.fit(np.eye(2), np.ones(2), verbose=0)"
    build = """    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=True)
    """
    tf_nb.quiet(opening + build + fit)
    programs = set(tmp_path.glob("programs/*"))
    tf_nb.quiet(opening + "    tf.constant(1.0) + 2\n    " + fit)
    assert set(tmp_path.glob("programs/*")) == programs != set()
