"""What a notebook sets in libraries is in force in every process."""

import contextlib

import pytest

from tests.isolation.notebook import Server

PATCH = """
import builtins, fractions, functools, json, mimetypes, statistics, string
from decimal import Decimal
import PIL.Image
json.JSONEncoder.default = lambda self, o: prefix + str(o)
prefix = "="
PIL.Image.MAX_IMAGE_PIXELS = None
mimetypes.suffix_map[".mine"] = ".txt"
del string.octdigits
mean, plain_round = statistics.mean, round
statistics.mean = functools.wraps(mean)(lambda data: mean(data) + 1)
builtins.round = lambda x, *digits: plain_round(x, *digits) if x != 0.25 else "quarter"
for cls in (fractions.Fraction, string.Template):
    cls.tag = property(lambda self: "tagged")
def patch():
    import textwrap
    setattr(textwrap.TextWrapper, "shout", lambda self: "!")
patch()
from unittest import mock
_ = mock.patch('textwrap.indent', lambda *_: 'mocked').start()
"""
READ = """
def read():
    import fractions, json, mimetypes, statistics, string, textwrap, PIL.Image
    return (
        json.dumps(1j), PIL.Image.MAX_IMAGE_PIXELS, mimetypes.suffix_map[".mine"],
        hasattr(string, "octdigits"), statistics.mean([1, 3]), round(0.25), round(2.2),
        fractions.Fraction(1).tag, textwrap.TextWrapper().shout(), textwrap.indent(),
    )
"""
EXPECTED = ('"=1j"', None, ".txt", False, 3, "quarter", 2, "tagged", "!", "mocked")


@pytest.fixture(scope="module")
def pandas_server():
    with contextlib.closing(Server("pandas", "tqdm")) as server:
        yield server


@pytest.fixture(params=["before isolation", "kernel", "worker"])
def changing(request, new_notebook, bare_server, unwatched_server, tmp_path):
    """Returns a notebook whose `change` runs a cell in one of the three places that differ."""
    is_first = request.param == "before isolation"
    nb = new_notebook(unwatched_server if is_first else bare_server, bare_server)
    (tmp_path / "site-packages").mkdir()
    nb.run(f"__import__('sys').path.append({str(tmp_path / 'site-packages')!r})")
    nb.library = lambda name, text: (tmp_path / "site-packages" / f"{name}.py").write_text(text)
    nb.change = nb.quiet if request.param == "worker" else nb.run
    return nb


@pytest.fixture
def library(tmp_path, nb):
    """Writes a module into a folder of installed packages."""
    (folder := tmp_path / "site-packages").mkdir()
    nb.run(f"__import__('sys').path.append({str(folder)!r})")
    return lambda name, text: (folder / f"{name}.py").write_text(text)


def test_assignments_are_in_force_in_cells_calls_and_the_kernel(changing):
    nb = changing
    nb.run(READ)
    nb.change(PATCH)
    assert nb.quiet("print(read())") == f"{EXPECTED}\n"
    assert nb.call("(read, (), {})") == []
    assert nb.eval("result") == nb.eval("read()") == EXPECTED
    nb.quiet("statistics.mean = mean; prefix = '+'")
    assert nb.quiet("print(statistics.mean([1, 3]), json.dumps(1j))") == '2 "+1j"\n'


@pytest.mark.parametrize(
    ("patch", "stop"),
    [
        ("patch('string.digits', 'few')", "patcher.stop()"),
        ("patch.multiple(string, digits='few')", "mock.patch.stopall()"),
    ],
)
def test_a_patch_that_one_process_has_started_is_stopped_by_another(changing, patch, stop):
    nb = changing
    nb.change(f"""
        import string
        from unittest import mock
        patcher = mock.{patch}; patcher.start()
    """)
    assert nb.quiet(f"print(string.digits); {stop}") == "few\n"
    assert nb.quiet("print(string.digits)") == nb.run("print(string.digits)") == "0123456789\n"


@pytest.mark.parametrize("place", ["kernel", "worker"])
def test_patches_that_a_call_or_a_decorator_makes(new_notebook, pandas_server, place):
    nb = new_notebook(pandas_server, pandas_server)
    (nb.run if place == "kernel" else nb.quiet)("""
        import pandas as pd
        from tqdm import tqdm
        _ = tqdm.pandas(disable=True)
        @pd.api.extensions.register_dataframe_accessor("mine")
        class Mine:
            def __init__(self, frame): self.rows = len(frame)
        df = pd.DataFrame({"a": [1, 1], "b": [2, 3]})
        df.name = "train"
    """)
    use = """
        print(df.b.progress_apply(abs).sum(), df.groupby("a").b.progress_apply(sum).item())
        print(df[:1].mine.rows, df.name)
    """
    assert nb.quiet(use) == nb.run(use) == "5 5\n1 train\n"
    nb.quiet("df.name = 'test'; df.a = 0")
    assert nb.eval("(df.name, int(df.a.sum()))") == ("test", 0)


def test_a_query_that_is_made_at_run_time_finds_its_variables(new_notebook, pandas_server):
    nb = new_notebook(pandas_server, pandas_server)
    nb.run("import pandas as pd; df, col, lim = pd.DataFrame({'a': [1, 3]}), 'a', 2")
    assert nb.quiet("print(len(df.query(f'{col} > @lim')))") == "1\n"


TOOL = """
import threading, zlib
_level, _options, _state, PATHS = 0, {"fast": False}, threading.local(), ["a"]
class Backend:
    name = "cpu"
    @classmethod
    def use(cls, name): cls.name = name
def set_level(level):
    global _level
    _level = level
def set_option(key, value): _options[key] = value
def enable_tracing(): _state.tracing = True
set_native = zlib.crc32
class Slotted:
    __slots__ = ("level",)
LIMITS, NUMBERS, SLOTTED = {"rows": {}}, {}, Slotted()
SLOTTED.level = 0
"""


def test_a_librarys_setters_and_containers(changing):
    nb = changing
    nb.library("tool", TOOL)
    nb.change("""
        import logging, tool
        tool.set_level(3); tool.set_option("new", 1); tool.enable_tracing(); tool.Backend.use("gpu")
        tool.PATHS.append("b"); logging.addLevelName(5, "TRACE")
    """)
    nb.quiet("tool.PATHS.remove('a')")
    show = """
        print(tool._level, tool._options, tool._state.tracing, tool.Backend.name, tool.PATHS)
        print(logging.getLevelName(5))
    """
    expected = "3 {'fast': False, 'new': 1} True gpu ['b']\nTRACE\n"
    assert nb.quiet(show) == nb.run(show) == expected


@pytest.mark.core
def test_a_change_counts_however_it_is_made(changing, tmp_path):
    changing.library("tool", TOOL)
    changing.library("patcher", "import tool\ndef go(): tool.Backend.hello = lambda: 'patched'")
    (tmp_path / "script.py").write_text("import tool\ntool.LIMITS['rows']['most'] = 7")
    changing.change("""
        import locale, mimetypes, patcher, runpy, tool
        from PIL import Image
        def unlimit(module): module.MAX_IMAGE_PIXELS = None
        unlimit(Image); _ = patcher.go(); _ = runpy.run_path("script.py")
        mimetypes.guess_type("a.txt"); mimetypes.suffix_map.setdefault(".mine", ".txt")
        tool.SLOTTED.level = 2; tool.NUMBERS.update(dict.fromkeys(range(5000), 1))
        tool.set_level.__defaults__ = (4,); locale.setlocale(locale.LC_ALL, "C")
    """)
    show = """
        print(Image.MAX_IMAGE_PIXELS, tool.Backend.hello(), mimetypes.guess_type("a.mine")[0])
        print(tool.LIMITS, tool.SLOTTED.level, len(tool.NUMBERS), tool.set_level.__defaults__)
        print(locale.setlocale(locale.LC_ALL))
    """
    expected = "None patched text/plain\n{'rows': {'most': 7}} 2 5000 (4,)\nC\n"
    assert changing.quiet(show) == changing.quiet(show) == changing.run(show) == expected


def test_an_assignment_counts_whatever_its_form_and_its_owner(changing):
    changing.library("writers", "_by_name = {}\nclass Gif: pass\n_by_name['gif'] = Gif")
    changing.change("""
        import decimal, http, logging, multiprocessing, numpy as np, writers
        from json import dumps
        decimal.BasicContext.prec += 1; setattr(decimal.ExtendedContext, "prec", 4)
        np.load.__defaults__ = (None, True, True, "ASCII"); dumps.__kwdefaults__["sort_keys"] = True
        np.object, np.unicode_ = object, str
        http.HTTPStatus.OK.phrase = "fine"; logging.lastResort.level = 5
        multiprocessing.cpu_count = lambda: 99; writers.Gif._program = "mine"
    """)
    show = """
        print(decimal.BasicContext.prec, decimal.ExtendedContext.prec, np.load.__defaults__[1])
        print(dumps({"b": 1, "a": 2}), np.object is object, http.HTTPStatus.OK.phrase)
        print(logging.lastResort.level, multiprocessing.cpu_count(), writers.Gif._program)
    """
    expected = '10 4 True\n{"a": 2, "b": 1} True fine\n5 99 mine\n'
    assert changing.quiet(show) == changing.quiet(show) == changing.run(show) == expected


@pytest.mark.parametrize("owner", ["self", "cls"])
def test_a_methods_own_attribute_does_not_make_a_librarys_namesake_travel(changing, owner):
    getter = "def pid():\n global _pid\n _pid = _pid or os.getpid()\n return _pid"
    changing.library("lazy", f"import os\n_pid = None\n{getter}")
    changing.change(f"""
        import lazy, os
        class Job:
            def start({owner}): {owner}._pid = 1
        lazy.pid()
    """)
    show = "print(lazy.pid() == os.getpid())"
    assert changing.quiet(show) == changing.run(show) == "True\n"


def test_a_property_of_a_submodule_that_the_same_cell_imports(changing, tmp_path):
    (tmp_path / "site-packages" / "outer").mkdir()
    changing.library("outer/__init__", "")
    changing.library("outer/inner", "import decimal\ncontext = decimal.Context()")
    changing.change("import outer")
    changing.change("import outer.inner; outer.inner.context.prec = 5")
    show = "import outer.inner; print(outer.inner.context.prec)"
    assert changing.quiet(show) == changing.quiet(show) == changing.run(show) == "5\n"


LAZY = """
import os, threading
_ready, PLUGINS, _context, results_cache, monitor = False, [], None, {}, None
def work(x):
    global _ready, _context
    if not _ready:
        _ready, _context = True, os.getpid()
        PLUGINS.append("png")
    return _context == os.getpid(), PLUGINS, remembered(x) == os.getpid()
def remembered(x): return results_cache.setdefault(x, os.getpid())
def watch():
    global monitor
    monitor = threading.Thread(target=threading.Event().wait, daemon=True)
    monitor.start()
"""


def test_what_a_library_does_for_itself_stays_in_its_process(changing):
    changing.library("lazy", LAZY)
    changing.change("import lazy; lazy.work(1); lazy.watch(); lazy._ready, lazy.PLUGINS")
    show = "print(lazy._ready, lazy.monitor, lazy.work(1))"
    assert changing.quiet(show) == changing.quiet(show) == "False None (True, ['png'], True)\n"


def test_the_comparison_keeps_nothing_alive(changing):
    changing.library("keeper", "_last = None\ndef keep(x):\n    global _last\n    _last = x")
    changing.run("import keeper, numpy, weakref; big = numpy.ones(9); keeper.keep(big)")
    changing.quiet("pass")
    changing.run("gone = weakref.ref(big); keeper.keep(None); del big")
    assert changing.eval("gone() is None")


@pytest.mark.parametrize("where", ["run", "quiet"])
def test_an_object_that_is_put_into_a_standard_module_is_not_sent_by_its_name_there(nb, where):
    getattr(nb, where)("""
        import json, urllib.request
        json._default_encoder = encoder = json.JSONEncoder(separators=(";", "="))
        opener = urllib.request.OpenerDirector(); opener.addheaders = [("User-agent", "mine")]
        urllib.request.install_opener(opener)
    """)
    show = "print(json.dumps([1, 2]), encoder.item_separator, urllib.request._opener is opener)"
    assert nb.quiet(show) == nb.quiet(show) == nb.run(show) == "[1;2] ; True\n"
    assert nb.quiet("print(opener.addheaders)") == "[('User-agent', 'mine')]\n"


def test_an_inherited_setter_counts(nb):
    nb.quiet("import calendar; calendar.setfirstweekday(6)")
    show = "print(calendar.weekheader(2)[:2])"
    assert nb.quiet(show) == nb.run(show) == "Su\n"


def test_a_setter_whose_effect_cannot_be_found_is_named(nb, library):
    library("tool", TOOL)
    nb.run("import csv, io, sys, tool; sys.stderr = io.StringIO()")
    nb.run("tool.set_level(1); tool.set_native(b''); csv.register_dialect('mine')")
    nb.quiet("pass")
    named = sorted(line.split()[2] for line in nb.eval("sys.stderr.getvalue()").splitlines())
    assert named == ["csv.register_dialect(…)", "tool.set_native(…)"]


def test_a_patch_that_cannot_be_transferred_is_named_once(nb):
    nb.run("import io, json, sqlite3, sys; sys.stderr = io.StringIO()")
    nb.run("json.db = sqlite3.connect('')")
    assert nb.quiet("print(hasattr(json, 'db'))") == nb.quiet("print(False)")
    (notice,) = nb.eval("sys.stderr.getvalue()").splitlines()
    assert "json.db stays in its process" in notice and "%%tfalloc setup" in notice


def test_a_repeated_import_changes_no_state(nb, library):
    library(
        "noisy",
        "import logging, random\nprint('hello')\nrandom.random()\n"
        "logging.getLogger('noisy').setLevel(20)\n"
        "class Thing:\n    def __init__(self): self.a = 1\n"
        "    def __setstate__(self, state): random.random()",
    )
    nb.quiet("""
        import logging, random
        from noisy import Thing
        thing = Thing(); random.seed(0); logging.getLogger("noisy").setLevel(40)
    """)
    assert nb.quiet("thing; print(random.random())").startswith("0.8444")
    again = "import noisy; print(random.random(), logging.getLogger('noisy').level)"
    assert nb.quiet(again) == "0.7579544029403025 40\n"
    assert nb.run(again) == "0.420571580830845 40\n"


def test_what_an_import_does_to_another_library_is_done_once_wherever_that_is_used(changing):
    nb = changing
    nb.library("host", "FORMATS, LEVEL = [], 0")
    nb.library("addon", "import host\nhost.FORMATS.append('new')\nhost.LEVEL = 1\nN = 0")
    nb.library("unrelated", "")
    nb.change("import addon, unrelated; addon.N")
    loaded = "import sys; print(sorted({'addon', 'unrelated'} & set(sys.modules)))"
    assert nb.quiet(loaded) == "[]\n"
    assert nb.quiet(f"import host; print(host.FORMATS); {loaded}") == "['new']\n['addon']\n"
    nb.run("import host; host.FORMATS.append('mine'); host.LEVEL += 1")
    show = "import addon; print(host.FORMATS, host.LEVEL)"
    assert nb.quiet(show) == nb.run(show) == "['new', 'mine'] 2\n"


def test_handlers_of_any_class(nb, tmp_path):
    nb.run("""
        import logging, logging.handlers
        class Keeping(logging.Handler):
            def emit(self, record): kept.append(self.format(record))
        kept, log = [], logging.getLogger("run")
        rotating = logging.handlers.RotatingFileHandler("a.log", maxBytes=9, backupCount=1)
        log.addHandler(rotating); log.addHandler(Keeping()); log.setLevel("INFO")
        log.addHandler(logging.FileHandler("b.log", "w"))
        log.addFilter(lambda record: record.msg != "hidden")
        log.info("one")
    """)
    nb.quiet("logging.getLogger('run').info('two'); log.info('three'); log.info('hidden')")
    nb.run("log.info('4')")
    nb.quiet("log.removeHandler(rotating)")
    nb.quiet("log.info('five')")
    assert nb.eval("kept") == (tmp_path / "b.log").read_text().split()
    assert nb.eval("kept") == ["one", "two", "three", "4", "five"]
    assert (tmp_path / "a.log.1").read_text() == "one\ntwo\n"
    assert (tmp_path / "a.log").read_text() == "three\n4\n"
