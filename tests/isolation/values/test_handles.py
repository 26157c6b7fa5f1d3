"""Files, connections, bars and temporary folders, and the objects that hold them."""

import os

import pytest

from tests.isolation.notebook import Failed

pytestmark = pytest.mark.core

HANDLES = {
    "file": "open('log', 'a')",
    "zip": "zipfile.ZipFile('log.zip', 'w')",
    "sqlite": "sqlite3.connect(':memory:')",
    "socket": "socket.socket()",
    "unlisted": "mmap.mmap(-1, 8)",
}
LIBRARY = """
import mmap, socket, sqlite3, zipfile

class Recorder:
    def __init__(self): self.runs, self.handles = 0, [None]
    def begin(self):
        if self.handles[0] is not None:
            self.handles[0].close()
        self.runs, self.handles[0] = self.runs + 1, {}
"""


@pytest.mark.parametrize("state", ["open", "closed"])
@pytest.mark.parametrize("kind", HANDLES)
def test_the_holder_of_a_handle_can_close_it_and_open_another(nb, tmp_path, kind, state):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "recorders.py").write_text(LIBRARY.format(HANDLES[kind]))
    nb.run(f"import sys; sys.path.append({str(installed)!r})")
    end = "; recorder.handles[0].close()" if state == "closed" else ""
    trip = nb.isolated(f"import recorders; recorder = recorders.Recorder(); recorder.begin(){end}")
    if state == "open":
        (notice,) = trip.notices
        assert " in recorder did not come back" in notice
    nb.isolated("recorder.begin()")
    nb.run("recorder.begin()")
    assert nb.isolated("recorder.begin(); print(recorder.runs)").stdout == "4\n"


def test_a_closed_placeholder_never_pretends_to_store_anything(nb):
    nb.isolated("import sqlite3; log, db = open('log', 'w'), sqlite3.connect(':memory:')")
    assert nb.eval("(bool(log), log.closed, log.name, log.close())") == (False, True, "log", None)
    for use in ("log.write('x')", "print('x', file=log)", "db.commit()", "with db: pass"):
        with pytest.raises(Failed, match=r"stayed in another process.*keep"):
            nb.run(use)


def test_a_bar_goes_on_from_its_count(nb):
    nb.quiet("import tqdm; bar = tqdm.tqdm(total=9, desc='rows', initial=2); alias = [bar]")
    assert nb.quiet("bar.update(3); print(bar)").startswith("rows:  56%")
    assert nb.eval("(bar.n, alias[0] is bar, bar.disable)") == (5, True, False)
    nb.quiet("bar.update(4); bar.close()")
    assert nb.eval("(alias[0].n, bar.disable)") == (9, True)
    nb.quiet("bar.reset(total=3); bar.update(); bar.set_postfix(loss=1); bar.close()")


def test_finished_bars_make_no_noise(nb):
    nb.quiet("""
        import tqdm
        class Own(tqdm.tqdm): pass
        rows, stopped, own = tqdm.tqdm([1, 2]), tqdm.tqdm(n for n in range(9)), Own('ab')
        list(rows), list(own), next(iter(stopped))
    """)
    assert nb.eval("(list(rows), rows.n, own.n)") == ([1, 2], 2, 2)
    with pytest.raises(Failed, match="iterator stayed in another process"):
        nb.run("list(stopped)")


FOLDER = "import tempfile; folder = tempfile.TemporaryDirectory(dir='.'); path = folder.name"


def exists(nb):
    nb.run("import gc; gc.collect()")
    return os.path.isdir(os.path.join(nb.folder, nb.eval("path")))


@pytest.mark.parametrize("made_in", ["run", "quiet"])
@pytest.mark.parametrize("dropped_in", ["run", "quiet"])
def test_a_temporary_folder_lasts_as_long_as_its_object(nb, made_in, dropped_in):
    getattr(nb, made_in)(FOLDER)
    nb.run("other = folder")
    nb.quiet("open(folder.name + '/a', 'w').close(); del folder")
    assert exists(nb)
    getattr(nb, dropped_in)("del other")
    assert not exists(nb)


def test_a_temporary_folder_lasts_while_either_the_kernel_or_a_kept_worker_has_it(nb):
    nb.quiet(FOLDER, keep=True)
    nb.run("in_kernel = folder")
    nb.quiet("del folder", keep=True)
    nb.quiet("import gc; gc.collect()", keep=True)
    assert exists(nb)
    nb.quiet("in_worker = in_kernel", park=False)
    nb.run("del in_kernel")
    assert exists(nb)
    nb.quiet("del in_worker")
    assert not exists(nb)


def test_a_temporary_folder_in_a_parked_value(nb):
    nb.run("import os; KERNEL = os.getpid()")
    nb.isolated(f"""
        def make(folder):
            assert os.getpid() != KERNEL
            return Picky(folder)
        class Picky:
            def __init__(self, folder): self.folder = folder
            def __reduce__(self): return make, (self.folder,)
        {FOLDER}; holder = Picky(folder); del folder
    """)
    assert nb.quiet("print(os.path.isdir(holder.folder.name))") == "True\n"
    nb.run("del holder")
    assert not exists(nb)


def test_a_temporary_folder_as_the_result_and_the_argument_of_a_call(nb):
    nb.run("import tempfile")
    assert nb.call("lambda: tempfile.TemporaryDirectory(dir='.'), (), {}") == []
    nb.run("folder, path = result, result.name")
    assert nb.call("lambda same: same, (folder,), {}") == []
    nb.run("del folder")
    assert exists(nb)
    nb.quiet("result.cleanup()")
    assert not exists(nb)
