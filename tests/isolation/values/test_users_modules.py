"""The state of the user's own modules is carried as the notebook's is."""

import os

import pytest

pytestmark = pytest.mark.core

CONFIG = """
import dataclasses, enum, functools, logging, sqlite3, threading
import numpy as np
print("loading config")
@dataclasses.dataclass
class Settings:
    lr: float = 0.1
class Mode(enum.Enum):
    FAST = 1
CFG, TABLE, MODE, DOOMED = Settings(), np.zeros(3), Mode.FAST, 1
MISSING, LOCK, LOG = object(), threading.Lock(), logging.getLogger(__name__)
class Lazy(type(enum)): pass
later = Lazy('not_yet')
with open(__file__) as source:
    pass
"""
HELPERS = """
from config import CFG, MISSING
class Config:
    batch, seen = 32, []
    class Inner:
        depth = 1
    def size(self):
        return self.batch
def rate():
    return 1
def make(n):
    return lambda: n
scale = make(1)
def lr(cfg=CFG, other=MISSING):
    return cfg.lr, other is MISSING
def counted(function):
    import functools
    calls = [0]
    @functools.wraps(function)
    def wrapper():
        calls[0] += 1
        wrapper.total = calls[0]
    return wrapper
@counted
def step():
    pass
def late():
    import extra
    return extra.N
"""
CHANGE = """
import config, helpers, extra, functools, numpy as np
helpers.Config.batch = 64
helpers.Config.Inner.depth = 2
helpers.Config.seen.append(1)
helpers.Config.double = lambda self: 2 * self.size()
first = helpers.rate
helpers.rate = functools.wraps(first)(lambda: first() + factor)
factor = 1
helpers.scale = helpers.make(5)
config.CFG.lr = 0.01
config.TABLE = np.arange(3)
extra.N = 7
del config.DOOMED
helpers.step()
"""
READ = """
def read():
    import config, helpers
    return (
        helpers.Config().double(), helpers.Config.Inner.depth, helpers.Config.seen, helpers.rate(),
        helpers.scale(), helpers.lr(), config.TABLE.tolist(), hasattr(config, "DOOMED"),
        config.MODE is config.Mode.FAST, helpers.CFG is config.CFG, helpers.step.total,
        helpers.late(),
    )
"""
EXPECTED = (128, 2, [1], 2, 5, (0.01, True), [0, 1, 2], False, True, True, 1, 7)


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name, text in {"config": CONFIG, "helpers": HELPERS, "extra": "N = 0"}.items():
        (tmp_path / f"{name}.py").write_text(text)


@pytest.mark.parametrize("changed_in", ["kernel", "worker", "both"])
def test_changes_are_seen_by_cells_calls_and_the_kernel(nb, changed_in):
    nb.run(READ)
    if changed_in == "both":
        nb.run("import config, helpers")
    (nb.run if changed_in == "kernel" else nb.quiet)(CHANGE)
    assert nb.quiet("print(read())") == f"{EXPECTED}\n"  # And no "loading config" again.
    assert nb.call("(read, (), {})") == []
    assert nb.eval("result") == nb.eval("read()") == EXPECTED


def test_a_module_is_updated_in_place_and_a_call_changes_nothing(nb):
    nb.run(
        "from config import CFG; import helpers\ndef task(): CFG.lr = 9; return helpers.Config()"
    )
    nb.quiet("helpers.CFG.lr = 3; helpers.step(); helpers.step()")
    nb.call("(task, (), {})")
    assert nb.eval("(CFG.lr, helpers.lr()[0], helpers.step.total)") == (3, 3, 2)


def test_a_module_that_only_a_worker_imports_sees_the_kernels_changes(nb, tmp_path):
    (tmp_path / "train.py").write_text("import config\nRATE = config.CFG.lr")
    nb.run("import config as c; c.CFG.lr = 5")
    assert nb.quiet("from train import RATE; print(RATE)") == "5\n"
    assert nb.eval("c.CFG.lr") == 5


def test_an_import_that_nothing_foretold_is_named_and_spoils_nothing(nb):
    nb.run("import extra; extra.N = 4")
    nb.isolated(
        "import io, sys; sys.stderr = io.StringIO(); m = __import__('ex' + 'tra')", keep=True
    )
    assert "Add `import extra`" in nb.worker.run("print(sys.stderr.getvalue())")
    nb.bring_back()
    assert nb.eval("(extra.N, m is extra)") == (4, True)
    assert nb.quiet("import extra; print(extra.N)") == "4\n"


def test_what_cannot_be_transferred_is_each_imports_own_and_is_named_once(nb, tmp_path):
    (tmp_path / "store.py").write_text(
        "import sqlite3\nclass Store:\n    def __init__(self): self.db = sqlite3.connect('')\n"
        "STORE, N = Store(), 1"
    )
    nb.run("import io, store, sys; store.N = 2; sys.stderr = io.StringIO()")
    for _ in range(2):
        assert (
            nb.quiet("print(store.STORE.db.execute('select 1').fetchone(), store.N)") == "(1,) 2\n"
        )
    assert nb.eval("sys.stderr.getvalue()").count("store.STORE cannot be transferred") == 1


def test_a_file_that_was_edited_and_not_reloaded_is_named(nb, tmp_path):
    (path := tmp_path / "edited.py").write_text("A = []\ndef f(a=A): return 1")
    nb.run("import io, edited, sys; sys.stderr = io.StringIO()")
    nb.quiet("edited.f()")
    path.write_text("A, B = [], 2\ndef f(a=A, b=B): return b * B")
    os.utime(path, (5, 5))
    assert nb.quiet("print(edited.f())") == "4\n"
    assert "importlib.reload(edited)" in nb.eval("sys.stderr.getvalue()")
