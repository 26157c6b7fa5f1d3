"""Set-up cells, missed names, widgets and the debugger, in a real kernel."""

import pytest

from tests.support.kernels import Result, isolated


@pytest.fixture
def kernel(bare_kernel):
    bare_kernel.isolated("pass")  # The first says that there is no GPU.
    return bare_kernel


def in_cell(kernel, cell_id, code):
    """Runs code as JupyterLab does, which says which cell of the notebook it is in."""
    content = {"code": code, "silent": False, "store_history": True}
    message = kernel.client.session.msg("execute_request", content, metadata={"cellId": cell_id})
    kernel.client.shell_channel.send(message)
    return kernel.finish(Result(message["header"]["msg_id"]))


def test_a_setup_cell_runs_in_every_worker_and_yields_to_later_changes(kernel):
    kernel.ok("from tfalloc_magic import Executor; start = 5")
    added = kernel.ok("""
        %%tfalloc setup
        import random, sqlite3
        db = sqlite3.connect("", check_same_thread=False)
        def scaled(x): return x * rate + start
        db.create_function("scaled", 1, scaled)
        class Options: depth = 1
        rate, results = 2, []
        random.seed(0)
        print("connected")
    """)
    assert added.stdout.startswith("connected\nAdded set-up cell 1.")
    kernel.ok("holder = {'db': db}; rate = 3; Options.depth = 2; random.random()")
    kernel.ok("def ask(): return holder['db'].execute('select scaled(1)').fetchone()[0]")
    for drawn in ("0.75", "0.42"):
        result = kernel.isolated("results.append(ask()); print(Options.depth, random.random())")
        assert result.stdout.startswith(f"2 {drawn}") and not result.stderr
    assert kernel.eval("(results, rate, ask(), holder['db'] is db)") == ([8, 8], 3, 8, True)
    assert kernel.eval("Executor().submit(ask).result()") == 8
    assert "1. db = sqlite3.connect" in kernel.ok("%tfalloc").stdout
    kernel.ok("%tfalloc reset")
    assert "Set-up" not in kernel.ok("%tfalloc").stdout
    assert "could not go to the worker" in kernel.isolated("db").stderr


def test_an_edited_setup_cell_replaces_the_old_one(kernel):
    def says(code, cell_id=None):
        result = in_cell(kernel, cell_id, f"%%tfalloc {code}")
        return result.stdout.partition(".")[0] or result.error

    assert says("setup mask\nimport os\nos.umask(0o22)") == "Added set-up cell 1"
    assert says("Set-Up\nimport os\nos.nice(0)") == "Added set-up cell 2"
    assert says("setup\nimport os\nos.nice(0)") == "Replaced set-up cell 2"
    assert says("setup mask\nimport os\nos.umask(0o27)") == "Replaced set-up cell 1"
    assert says("setup\na = 1", "x") == "Added set-up cell 3"
    assert says("setup\na = 2", "y") == "Added set-up cell 4"
    assert says("setup\nb = 1", "x") == "Replaced set-up cell 3"
    assert says("setup io\nc = 1") == "Added set-up cell 5"
    assert says("setup IO\npass") == "Removed set-up cell 5"
    assert "ZeroDivisionError" in says("setup\n1 / 0")
    assert "one percent sign" in says("gpu=1\npass")
    assert "two percent signs" in kernel.fails("%tfalloc setup").text
    assert kernel.ok("%tfalloc").stdout.count("\n  ") >= 4
    kernel.ok("os.umask(0o22); import os; pid = os.getpid()")
    kernel.ok("%%tfalloc setup\nassert os.getpid() == pid, 'elsewhere'")
    assert "Set-up cell 5 failed in this worker" in kernel.isolated("pass").stderr


def test_under_isolate_all_a_setup_cell_reaches_the_kept_worker_and_the_next(kernel):
    kernel.ok("%tfalloc isolate=all\nname = ':memory:'")
    kernel.ok("%%tfalloc setup\nimport sqlite3\ndb = sqlite3.connect(name)")
    for _ in range(2):
        assert kernel.eval("db.execute('select 1').fetchone()") == (1,)
        assert not kernel.ok("%tfalloc release").stderr
    assert "Choose the GPU" in str(kernel.ok("%tfalloc?").reply["payload"])
    kernel.ok("earlier = 1")
    assert "earlier = 1" in kernel.ok("%history -l 2").stdout


def test_a_name_that_analysis_missed_is_fetched_or_the_error_names_in(kernel):
    kernel.ok("""
        import pickle, sys
        class Saved:
            def get(self): return offset
        offset, hidden, data = 4, 1, pickle.dumps(Saved())
        def load(): return pickle.loads(data).get()
    """)
    kernel.isolated("loaded = pickle.loads(data); print(hasattr(sys.modules['__main__'], 'no'))")
    assert kernel.eval("type(loaded) is Saved")
    assert kernel.isolated("print(load())").stdout == "4\n"
    assert kernel.eval("__import__('tfalloc_magic').isolated(load)()") == 4
    peek = "sys._getframe().f_globals['hid' + 'den']"
    assert "%%tf_isolated in=hidden" in kernel.fails(isolated(peek)).error
    assert "tfalloc:" not in kernel.fails(isolated("{}['hidden']")).error
    assert "tfalloc:" not in kernel.fails(isolated("never_bound")).error


def test_what_only_the_kernel_has_is_named_when_a_worker_fails(kernel, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "service.py").write_text(
        "_token = None\ndef login():\n    global _token\n    _token = 'a'\n"
        "def fetch(): return _token.upper()"
    )
    kernel.ok(f"import fractions, sys; sys.path.append({str(folder)!r})")
    kernel.ok("import service; service.login()")
    error = kernel.fails(isolated("service.fetch()")).error
    assert "service._token" in error and "%%tfalloc setup" in error
    assert "tfalloc:" not in kernel.fails(isolated("fractions.typo")).error
    kernel.ok("%%tfalloc setup\nservice.login()")
    assert kernel.isolated("service.fetch()").value == "'A'"
    kernel.ok("import sys; sys.modules['alias'] = fractions")
    assert "%%tfalloc setup" in kernel.fails(isolated("import alias")).error


def test_a_change_under_another_magic_and_before_any_isolation_is_seen(bare_kernel):
    kernel = bare_kernel
    kernel.ok("%%time\nimport colorsys; vars(colorsys).update(first=1)")
    kernel.isolated("%time colorsys.second = colorsys.first + 1")
    assert kernel.eval("colorsys.second") == 2


@pytest.mark.core
def test_in_and_out_are_variables_once_they_are_bound(kernel):
    kernel.isolated("In = [1]; Out = {'a': In}")
    kernel.isolated("In.append(2); same = Out['a'] is In")
    assert kernel.eval("(Out, same)") == ({"a": [1, 2]}, True)


def move(kernel, model_id, **state):
    """Changes a widget as the browser does."""
    content = {"comm_id": model_id, "data": {"method": "update", "state": state}}
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", content))


@pytest.mark.core
def test_a_widget_outlives_its_worker_or_shows_that_it_has_not(kernel):
    kernel.ok("""
        %tfalloc isolate=all
        import ipywidgets as w
        slider, menu = w.FloatSlider(4), w.Dropdown(options=[("a", 1j), ("b", 2j)])
        live = w.interactive(lambda x: None, x=3)
    """)
    slider, menu, control = kernel.eval("[x.model_id for x in (slider, menu, live.children[0])]")
    released = kernel.ok("%tfalloc release")
    updates = [(m["comm_id"], m["data"].get("state")) for m in released.of("comm_msg")]
    assert [model for model, state in updates if state == {"disabled": True}] == [control]
    assert "disabled" in released.stderr
    move(kernel, slider, value=8)
    move(kernel, menu, index=1)
    assert kernel.ok("print(slider.value, menu.value)").stdout == "8.0 2j\n"
    move(kernel, slider, value=9)
    assert kernel.eval("slider.value") == 9
    for use in ("w.HBox([slider])", "w.interact(lambda v: v, v=slider)", "slider.observe(print)"):
        result = kernel.fails(use)
        assert result.reply["ename"] == "TravelError"
        assert "Run the cell that makes slider again" in result.error
    kernel.ok("slider = w.FloatSlider(4)")
    kernel.ok("w.HBox([slider])")


def test_a_cell_moves_the_kernels_progress_bar(kernel):
    kernel.ok("import ipywidgets; bar = ipywidgets.IntProgress(max=5); seen = []")
    kernel.ok("bar.observe(lambda change: seen.append(change.new), 'value')")
    result = kernel.isolated("for _ in range(7): bar.value += 1")
    shown = [m["data"]["state"]["value"] for m in result.of("comm_msg")]
    assert shown[:5] == [1, 2, 3, 4, 5] and not result.stderr
    assert kernel.eval("(bar.value, seen)") == (5, [5])


@pytest.mark.core
def test_debug_enters_a_kept_worker_and_says_when_that_has_gone(kernel):
    kernel.fails(isolated("def f(inner): 1 / 0\nf(41)", "keep"))
    result = kernel.start("%debug", allow_stdin=True)
    for answer in ("p inner + 1", "q"):
        kernel.client.get_stdin_msg(timeout=60)
        kernel.client.input(answer)
    assert "42" in kernel.finish(result).stdout
    kernel.fails(isolated("f(1)"))
    assert "has ended" in kernel.ok("%debug").stderr
