"""What goes to a worker and what comes back, for ordinary values."""

import pytest

from tests.isolation.notebook import Failed

pytestmark = pytest.mark.core


def test_bindings_deletions_and_changes_come_back(nb):
    nb.run("a, gone, results, table = 1, 2, [0], {'k': 1}")
    nb.quiet("b = a + 1; del gone; results.append(b); table['n'] = None; del table['k']")
    assert nb.eval("(b, results, table, 'gone' in dir())") == (2, [0, 2], {"n": None}, False)


def test_only_what_is_read_goes_in(nb):
    nb.run("big = bytes(10**6); small = 1")
    assert nb.isolated("print(small)").sent < 100_000
    assert nb.isolated("big = 1; print(big)").sent < 100_000


def test_what_was_done_before_an_error_is_kept(nb):
    nb.run("x = 0; log = []")
    with pytest.raises(Failed, match="ZeroDivisionError"):
        nb.isolated("log.append(1); y = 2; x = 1 / 0")
    assert nb.eval("(x, y, log)") == (0, 2, [1])


def test_out_restricts_what_comes_back(nb):
    nb.run("log = []; other = []; gone = 1")
    nb.quiet("a = b = 1; log.append(1); other.append(1); del gone", only=["a", "log"])
    assert nb.eval("(a, log, other, gone, 'b' in dir())") == (1, [1], [], 1, False)


def test_in_adds_what_analysis_cannot_see(nb):
    nb.run("hidden = 5")
    source = "import sys; print(sys._getframe().f_globals['hid' + 'den'])"
    assert nb.quiet(source, extra=["hidden"]) == "5\n"


def test_dynamic_code_sees_every_variable(nb):
    nb.run("m1, m2, lines = 1, 2, (line for line in 'ab')")
    assert nb.quiet("print([eval(f'm{i}') for i in (1, 2)], globals()['m1'])") == "[1, 2] 1\n"


@pytest.mark.parametrize(
    ("make", "change", "expected"),
    [
        ("[1]", "a.append(2)", "[1, 2]"),
        ("{1}", "a.add(2)", "{1, 2}"),
        ("bytearray(b'a')", "a.extend(b'b')", "bytearray(b'ab')"),
        ("array.array('i', [1])", "a.append(2)", "array.array('i', [1, 2])"),
        ("deque([1], 2)", "a.extend([2, 3])", "deque([2, 3], 2)"),
        ("Counter('a')", "a.update('ab')", "Counter('aab')"),
        ("defaultdict(list)", "a[1].append(2)", "{1: [2]}"),
        ("OrderedDict(x=1, y=2)", "a.move_to_end('x')", "OrderedDict(y=2, x=1)"),
        ("SimpleNamespace(x=1)", "a.y = 2; del a.x", "SimpleNamespace(y=2)"),
        ("([1], 2)", "a[0].append(3)", "([1, 3], 2)"),
        (
            "[[i] for i in range(5000)]",
            "a[9].clear(); del a[10:]",
            "[[i] for i in range(9)] + [[]]",
        ),
    ],
)
def test_a_change_in_place_shows_through_every_alias(nb, make, change, expected):
    nb.run("import array; from collections import *; from types import SimpleNamespace")
    nb.run(f"a = {make}; b = a; d = {{'k': a}}")
    nb.quiet(change)
    assert nb.eval(f"(a == {expected}, b is a, d['k'] is a)") == (True, True, True)


def test_identity_is_kept_and_new_aliases_are_aliases(nb):
    nb.run("d = {'k': [1], 'j': [2]}; before = id(d), id(d['k']), id(d['j'])")
    nb.quiet("inner = d['k']; d['j'].append(3); x = y = [inner]")
    assert nb.eval("before == (id(d), id(d['k']), id(d['j']))")
    assert nb.eval("(inner is d['k'], x is y, x[0] is inner)") == (True, True, True)


def test_a_change_to_an_object_that_the_cell_then_drops_is_kept(nb):
    nb.run("a = []; b = a")
    nb.quiet("a.append(1); a = None")
    assert nb.eval("(a, b)") == (None, [1])


def test_a_row_of_bulk_data_with_an_alias_stays_aliased(nb):
    nb.run("rows = [[i] for i in range(5000)]; row = rows[7]")
    nb.quiet("rows[7].append(1); rows[8].append(2)")
    assert nb.eval("(row, rows[7] is row, rows[8])") == ([7, 1], True, [8, 2])


def test_objects_with_state_of_their_own_go_on_where_they_were(nb):
    nb.run("""
        import io, itertools, random, numpy as np
        def fresh():
            return random.Random(1), np.random.default_rng(1), iter([1, 2, 3]), io.StringIO("abc")
        def draw(s): return s[0].random(), float(s[1].random()), next(s[2]), s[3].read(1)
        state, twin = fresh(), fresh()
        alias = list(state)
    """)
    nb.quiet("first = draw(state)")
    assert nb.eval("[first, draw(alias)] == [draw(twin), draw(twin)]")


def test_an_object_that_must_be_rebuilt_is_replaced_wherever_it_is_held(nb):
    nb.run("import numpy as np; a = np.zeros(4); b = a; d = {'k': (a, 1)}")
    nb.quiet("a.resize(6, refcheck=False)")
    assert nb.eval("(b.shape, b is a, d['k'][0] is a)") == ((6,), True, True)


def test_cycles_and_great_depth(nb):
    nb.quiet("""
        loop = []; loop.append((loop,))
        chain = None
        for i in range(20000): chain = {'next': chain}
    """)
    assert nb.eval("loop[0][0] is loop")
    assert nb.quiet("n, at = 0, chain\nwhile at: n, at = n + 1, at['next']\nprint(n)") == "20000\n"


def test_a_value_that_cannot_come_back_costs_no_other(nb):
    trip = nb.isolated("g = (i for i in range(3)); d = {'g': (i for i in 'a'), 'x': 1}; y = 2")
    assert [notice.split(":")[0] for notice in sorted(trip.notices)] == [
        "A generator in d did not come back",
        "g (generator) did not come back",
    ]
    assert nb.eval("(d['x'], y)") == (1, 2)
    for cell in (nb.run, nb.isolated):
        with pytest.raises(Failed, match=r"generator stayed in another process.*keep"):
            cell("next(g)")


def test_a_value_that_cannot_go_in_is_never_overwritten(nb):
    nb.run("g = (i for i in range(3)); d = {'g': g}")
    trip = nb.isolated("d['x'] = 1; h = g")
    assert trip.notices == [
        "g (generator) could not go to the worker: a running generator cannot be saved."
    ]
    assert nb.eval("(next(g), d['g'] is g, h is g, d['x'])") == (0, True, True, 1)


def test_harmless_leftovers_make_no_noise(nb):
    nb.quiet("""
        import threading
        with open('f.txt', 'w') as f: f.write('x')
        import concurrent.futures, csv, sys
        with open('f.txt') as g: reader = csv.DictReader(g)
        with concurrent.futures.ThreadPoolExecutor() as pool: pool.submit(int)
        try: 1 / 0
        except Exception: info = sys.exc_info()
        lock = threading.Lock()
        spent = (i for i in 'a'); list(spent)
        thread = threading.Thread(target=print); thread.start(); thread.join()
    """)
    assert nb.eval("(f.closed, f.name, lock.acquire(), list(spent))") == (True, "f.txt", True, [])


def test_an_object_with_state_in_c_is_refused_and_not_emptied(nb):
    trip = nb.isolated("import hashlib; digest = hashlib.md5(b'a')")
    assert trip.notices[0].startswith("digest (HASH) did not come back: it cannot be pickled")


def test_closed_connections_and_pictures_make_no_noise(nb):
    trip = nb.isolated("""
        import os, socket, sqlite3
        from PIL import Image
        Image.new('L', (1, 1), 7).save('a.png')
        with Image.open('a.png') as unread, socket.socket() as s, os.scandir() as entries: pass
        with Image.open('a.png') as picture: picture.load()
        closed, live = sqlite3.connect(':memory:'), sqlite3.connect(':memory:')
        cursor = closed.cursor(); closed.close()
    """)
    assert [notice.split()[0] for notice in trip.notices] == ["live"]
    assert nb.eval("picture.getpixel((0, 0))") == 7


def test_an_archive_of_arrays_is_opened_again(nb):
    nb.quiet("import numpy as np; np.savez('a', x=[1]); archive = np.load('a.npz')")
    assert nb.quiet("print(archive['x'])") == "[1]\n"


def test_a_library_object_with_a_missing_part_is_named_as_a_whole(nb):
    trip = nb.isolated("import logging; handler = logging.StreamHandler(open('x.log', 'w'))")
    assert len(trip.notices) == 1
    assert trip.notices[0].startswith("handler (StreamHandler) did not come back: it holds a")


def test_a_value_that_cannot_be_rebuilt_in_the_kernel_waits_for_the_next_worker(nb):
    nb.run("import os; KERNEL = os.getpid()")
    trip = nb.isolated("""
        class Picky:
            def __getstate__(self): return {'n': 3}
            def __setstate__(self, state):
                assert os.getpid() != KERNEL, 'not here'
                self.n = state['n']
        p = Picky()
    """)
    assert trip.notices == ["p stays parked: it could not be rebuilt: AssertionError: not here."]
    assert nb.quiet("print(p.n)") == "3\n"


def test_a_kept_worker_gets_only_what_the_kernel_changed(nb):
    nb.run("big = list(range(100_000)); log = []; rate = 1; gone = 0")
    nb.quiet("def f(): return rate, len(big), log\ngone", keep=True)
    nb.run("rate = 2; log.append(1); del gone")
    trip = nb.isolated("print(f(), 'gone' in globals())", keep=True)
    assert trip.stdout == "(2, 100000, [1]) False\n"
    assert max(trip.sent, trip.returned) < 50_000


def test_a_kept_worker_keeps_what_cannot_be_transferred_and_names_it_at_the_end(nb):
    nb.quiet("g = (i for i in range(3)); next(g)", keep=True)
    assert nb.quiet("print(next(g))", keep=True) == "1\n"
    assert nb.bring_back().notices[0].startswith("g (generator) did not come back")


def test_unreturned_values_are_newer_than_the_kernels_unless_it_rebinds_them(nb):
    nb.run("a = b = c = 0; log = []")
    nb.quiet("a = b = c = 1; log.append(1)", keep=True, park=False)
    nb.run("b = 2")
    assert nb.quiet("print(a, b, log)", keep=True, park=False) == "1 2 [1]\n"
    nb.run("c = 3")
    nb.bring_back()
    assert nb.eval("(a, b, c, log)") == (1, 2, 3, [1])


def test_everything_goes_in_once(nb):
    nb.run("a = [1]; b = 2")
    nb.quiet("import sys", send="namespace", park=False)
    source = "print(sorted({'a', 'b'} & set(sys._getframe().f_globals))); a.append(2)"
    assert nb.quiet(source, send="unchanged", park=False) == "['a', 'b']\n"
    nb.bring_back()
    assert nb.eval("a") == [1, 2]


def test_what_a_dead_worker_took_with_it(nb):
    nb.run("old = 1; log = []; read = []")
    nb.quiet("lines = (line for line in 'a')", keep=True)
    sources = ["new = 1; old = 2", "log.append(len(read))"]
    assert nb.kernel.call("losses", sources) == (["lines", "new"], ["log", "old"])


@pytest.mark.parametrize(
    ("made", "changed", "read", "expected"),
    [
        ("d = {'a': 1}; view = d.items()", "d['b'] = 2", "list(view)", [("a", 1), ("b", 2)]),
        (
            "import collections; d = collections.OrderedDict(a=1, b=2); view = d.keys()",
            "d.move_to_end('a')",
            "list(view)",
            ["b", "a"],
        ),
        ("data = bytearray(b'ab'); view = memoryview(data)", "data[0] = 65", "bytes(view)", b"Ab"),
        (
            "import re; found = [*re.finditer('(.)b', 'ab cb'), re.fullmatch('a+?', 'aa')]",
            "found.reverse()",
            "[match[0] for match in found]",
            ["aa", "cb", "ab"],
        ),
        (
            "import pandas as pd; df = pd.DataFrame({'k': 0, 'n': [1, 2]}); g = df.groupby('k')",
            "df.loc[0, 'n'] = 10",
            "g.n.sum().tolist()",
            [12],
        ),
        ("from decimal import *", "getcontext().prec = 3", "str(Decimal(1) / 3)", "0.333"),
    ],
    ids=["dict", "OrderedDict", "memoryview", "match", "groupby", "decimal"],
)
def test_a_value_stays_tied_to_its_source(nb, made, changed, read, expected):
    nb.quiet(made)
    nb.quiet(changed)
    assert nb.quiet(f"print({read})") == f"{expected}\n"
    assert nb.eval(read) == expected


@pytest.mark.parametrize(
    "definition",
    [
        "class Model(Exception): pass",
        "class Model(int): pass",
        """class Model:
            def __getstate__(self): return {k: v for k, v in vars(self).items() if k != 'socket'}
            def __setstate__(self, state): vars(self).update(state)""",
    ],
    ids=["error", "int", "getstate"],
)
def test_an_attribute_that_a_worker_deletes_is_gone_however_its_object_is_pickled(nb, definition):
    nb.run(definition)
    nb.run("model = Model(); model.names, model.weights, model.socket = ['a'], [1], 3")
    before = nb.eval("id(model)")
    nb.quiet("del model.names; model.weights = [2]")
    assert nb.eval("(id(model), vars(model))") == (before, {"weights": [2], "socket": 3})
    nb.quiet("del model.weights")
    assert nb.eval("vars(model)") == {"socket": 3}
