import contextlib

import pytest

from tests.isolation.notebook import Server

DRAW = "print(random.random(), np.random.rand())"


@pytest.fixture(scope="module")
def numpy_server():
    with contextlib.closing(Server("numpy.random")) as server:
        yield server


def test_seeded_streams_go_on_between_workers_and_the_kernel(nb):
    seed = "import random, numpy as np; random.seed(1); np.random.seed(1)\n"
    expected = nb.quiet(seed + f"{DRAW}\n" * 4)
    nb.quiet(seed)
    assert nb.quiet(DRAW) + nb.quiet(DRAW) + nb.run(DRAW) + nb.quiet(DRAW) == expected


@pytest.mark.core
def test_unseeded_workers_do_not_repeat_each_other(new_notebook, bare_server, numpy_server):
    drawn = []
    for _ in range(2):
        nb = new_notebook(bare_server, numpy_server)
        nb.run("__import__('sys').modules.pop('numpy.random', None)")  # NumPy 1 loads it eagerly.
        for _ in range(2):
            drawn += nb.quiet(f"import random, numpy as np; {DRAW}").split()
    assert len(set(drawn)) == 8


def test_calls_draw_fresh_numbers(nb):
    nb.run("""
        import random, numpy as np
        random.seed(1); np.random.seed(1)
        def draw():
            return random.random(), np.random.rand()
    """)
    drawn = []
    for _ in range(2):
        nb.call("(draw, (), {})")
        drawn += nb.eval("result")
    assert len(set(drawn)) == 4


def test_a_kept_worker_is_set_back_by_nothing_but_a_change_in_the_kernel(nb):
    nb.run("import os, random; random.seed(1)")
    first = nb.quiet("print(random.random()); os.environ['A'] = 'worker'", keep=True, park=False)
    nb.run("os.environ['B'] = 'kernel'")
    second = nb.quiet("print(random.random(), os.environ['A'], os.environ['B'])")
    assert second.split()[0] != first.strip()
    assert second.split()[1:] == ["worker", "kernel"]
    assert nb.eval("os.environ['A']") == "worker"


def test_options_pass_through_a_kernel_that_lacks_their_libraries(nb):
    nb.quiet("""
        __import__("matplotlib").rcParams["lines.linewidth"] = 7
        __import__("pandas").set_option("display.max_rows", None)
        __import__("pandas").set_option("display.float_format", lambda x: f"<{x}>")
        __import__("numpy").set_printoptions(precision=2)
    """)
    nb.quiet("pass")
    assert not nb.eval("{'matplotlib', 'pandas'} & set(__import__('sys').modules) or 0")
    read = """
        import matplotlib, numpy, pandas
        print(matplotlib.rcParams["lines.linewidth"], pandas.options.display.max_rows)
        print(pandas.options.display.float_format(1), numpy.array([1 / 3]))
    """
    assert nb.quiet(read) == nb.run(read) == "7.0 None\n<1> [0.33]\n"
    nb.run("matplotlib.rcdefaults()")
    assert nb.quiet("print(matplotlib.rcParams['lines.linewidth'])") == "1.5\n"


def test_folder_environment_and_path_go_both_ways_but_a_workers_gpu_stays_its_own(nb, tmp_path):
    nb.run("import os, sys; os.environ['GONE'] = '1'; os.environ['CUDA_VISIBLE_DEVICES'] = '5'")
    seen = nb.quiet("""
        print(os.environ.pop("GONE"), repr(os.environ["CUDA_VISIBLE_DEVICES"]))
        os.environ.update(NEW="2", CUDA_VISIBLE_DEVICES="7")
        os.mkdir("inner"); os.chdir("inner")
        sys.path.insert(0, "/first"); sys.path.append("/last")
    """)
    assert seen == "1 ''\n"
    read = "print(os.getenv('GONE'), os.getenv('NEW'), os.getcwd(), sys.path[0], sys.path[-1])"
    assert nb.run(read) == nb.quiet(read) == f"None 2 {tmp_path}/inner /first /last\n"
    assert nb.eval("os.environ['CUDA_VISIBLE_DEVICES']") == "5"


@pytest.mark.parametrize(
    ("setting", "reading"),
    [
        ("os.umask(0o077)", "os.umask(0o077)"),
        ("os.environ['TZ'] = 'JST-9'; time.tzset()", "time.tzname, time.localtime(0).tm_hour"),
        ("sys.setrecursionlimit(4321)", "sys.getrecursionlimit()"),
        ("sys.set_int_max_str_digits(0)", "sys.get_int_max_str_digits()"),
        ("socket.setdefaulttimeout(500)", "socket.getdefaulttimeout()"),
        ("csv.field_size_limit(10**9)", "csv.field_size_limit()"),
        ("decimal.getcontext().traps[decimal.DivisionByZero] = False", "decimal.getcontext()"),
        ("decimal.Decimal(1) / 3", "decimal.getcontext().flags[decimal.Inexact]"),
        ("multiprocessing.set_start_method('spawn')", "multiprocessing.get_start_method()"),
    ],
)
def test_a_setting_of_the_standard_library_goes_both_ways(
    new_notebook, bare_server, setting, reading
):
    imports = "import csv, decimal, multiprocessing, os, socket, sys, time\n"
    show = f"{imports}print({reading})"
    untouched, there, back = (new_notebook(bare_server, bare_server) for _ in range(3))
    there.run(imports + setting)
    back.quiet(imports + setting)
    assert there.quiet(show) == back.run(show) == there.run(show) != untouched.quiet(show)


def test_warning_filters_and_logging(nb, tmp_path):
    nb.quiet("""
        import logging, warnings
        warnings.filterwarnings("error", "loud")
        logging.basicConfig(filename="log", level=logging.INFO, format="<%(message)s>")
        logging.info("one")
    """)
    raised = nb.quiet("""
        logging.info("two")
        try:
            warnings.warn("loud")
        except UserWarning as warning:
            print(warning)
        warnings.resetwarnings()
    """)
    assert raised == "loud\n"
    nb.quiet("warnings.warn('loud')")
    assert (tmp_path / "log").read_text() == "<one>\n<two>\n"


def test_a_setting_that_cannot_be_applied_is_named(nb):
    nb.run("import io, os; __import__('sys').stderr = said = io.StringIO()")
    nb.isolated("os.mkdir('inner'); os.chdir('inner')", keep=True, park=False)
    nb.worker.call("send_outputs", "send_final", None)
    nb.run("os.rmdir('inner')")
    notices = nb.kernel.call("receive", payload=nb.worker.payload)
    assert "'working folder' could not be applied" in str(notices) + nb.eval("said.getvalue()")


def test_a_librarys_warning_is_shown_once(new_notebook, bare_server, numpy_server):
    nb = new_notebook(bare_server, numpy_server)
    cell = """
        __import__("sys").stderr = __import__("sys").stdout
        __import__("numpy").mean([])
    """
    assert [nb.quiet(cell).count("Mean of empty slice") for _ in range(3)] == [1, 0, 0]
