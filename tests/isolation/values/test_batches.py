"""Large graphs of plain objects go in batches, and are as exact as with a record for each."""

import pytest

pytestmark = pytest.mark.core

KINDS = """
import dataclasses, datetime as dt, enum, fractions, pathlib, types, numpy as np
from collections import *
class Colour(enum.Enum): RED = 1
@dataclasses.dataclass
class Row: n: int; colour: Colour; tags: list
@dataclasses.dataclass(frozen=True, slots=True)
class Key: n: int
class Slots:
    __slots__ = 'a', 'b'
    def __init__(self, a): self.a = a
    def __repr__(self): return repr([getattr(self, name, 'empty') for name in 'ab'])
class Tagged(list): pass
class Zone(dt.tzinfo):
    def utcoffset(self, _): return dt.timedelta(hours=1)
    def __repr__(self): return 'Zone'
class Summed:
    def __init__(self, items): self.total = sum(items); self.items = items
    def __reduce__(self): return Summed, (self.items,)
    def __repr__(self): return repr(self.total)
Pair = namedtuple('Pair', 'n held')
def row(i):
    items = [i, 1]
    return [
        {'n': i}, Row(i, Colour.RED, ['a']), {Key(i): {Key(1)}}, Slots(i), Tagged([i]),
        Pair(i, [Pair(0, 0)]), deque([i], 2), OrderedDict(a=1, b=2), defaultdict(Counter),
        types.SimpleNamespace(n=i), np.arange(4.).reshape(2, 2), np.array([i], 'M8[s]'),
        frozenset({Key(i)}), dt.datetime(2020, 1, 1, tzinfo=Zone()), fractions.Fraction(i, 7),
        pathlib.Path('a'), (i, [i]), items, Summed(items), np.float32(i),
    ]
def make(): return [row(i) for i in range(40)]
def change(rows):
    r = rows[7]
    r[0]['m'] = r[1]; r[1].tags.append('b'); r[2][Key(7)].add(Key(1)); r[3].b = 1; del r[3].a
    r[4].append(0); r[5].held.clear(); r[6].extend('ab'); r[7].move_to_end('a'); r[8][0]['x'] += 1
    del r[9].n; r[10][0, 1] = 9; r[11] += 1; r[16][1].append(2); del rows[30:]
"""


@pytest.fixture
def nb(nb):
    nb.run(KINDS)
    return nb


@pytest.mark.parametrize("made_in", ["run", "quiet"])
def test_every_kind_of_member_arrives_and_is_changed_in_place(nb, made_in):
    getattr(nb, made_in)("rows = make()")
    nb.run("twin = make(); held = [list(r) for r in rows]")
    assert nb.quiet("print(rows)") == nb.run("print(twin)")
    assert nb.isolated("len(rows)").returned < 20_000
    nb.quiet("change(rows)")
    assert nb.run("print(rows)") == nb.run("change(twin); print(twin)")
    assert nb.eval("all(a is b for r, h in zip(rows, held) for a, b in zip(r[:12], h))")
    assert nb.eval("rows[7][0]['m'] is rows[7][1]")


def test_a_batch_costs_about_what_pickle_does(nb):
    nb.run("import pickle; x = [{'n': i} for i in range(20000)]; train = x[:16000]")
    assert nb.isolated("len(train), len(x)").sent < 4 * nb.eval("len(pickle.dumps(x))")


def test_lists_that_share_rows_go_on_sharing_them(nb):
    nb.run("x = [Pair(i, {'n': i}) for i in range(3000)]; train = x[:2000]")
    nb.quiet("train[5].held['n'] = -1; print(x[5]); back = x[::-1]; first = x[0]", keep=True)
    assert nb.eval("(x[5].held, back[-6] is train[5], first is x[0])") == ({"n": -1}, True, True)
    nb.run("back[0].held['n'] = -2; some = [p.held for p in x[1000:]]")
    assert nb.quiet("print(x[-1].held, some[0] is train[1000].held)") == "{'n': -2} True\n"


def test_a_list_that_grows_large_keeps_its_identity(nb):
    nb.run("log = [[0]]; holder = {'log': log}; first = log[0]")
    nb.quiet("log += [{'n': i, 'log': log} for i in range(2000)]", keep=True)
    nb.quiet("log += [[i] for i in range(2000)]; log[9]['n'] = -1", keep=True)
    assert nb.eval("(holder['log'] is log is log[9]['log'], log[0] is first)") == (True, True)
    assert nb.eval("(len(log), log[9]['n'], log[-1])") == (4001, -1, [1999])


def test_changes_to_different_rows_at_the_two_ends_are_both_kept(nb):
    nb.run("rows = [[i] for i in range(2000)]")
    nb.quiet("rows[1].append('worker')", keep=True, park=False)
    nb.run("rows[2].append('kernel')")
    nb.quiet("len(rows)", keep=True, park=False)
    nb.run("rows[3].append('later')")
    nb.bring_back(keep=True)
    expected = "[[1, 'worker'], [2, 'kernel'], [3, 'later']]\n"
    assert nb.run("print(rows[1:4])") == nb.quiet("print(rows[1:4])") == expected


def test_views_stay_on_their_memory(nb):
    nb.run("table = np.zeros((3000, 8)); rows = list(table)")
    nb.run("small = [np.zeros(4).reshape(2, 2) for _ in range(2000)]; end = small[3][1]")
    nb.quiet("rows[5][0] = 1; end[0] = table[5, 0] + 1; top = small[4][0]; top += small[3][1]")
    nb.run("top[1] = 3")
    assert nb.eval("(float(table[5, 0]), small[4][0].tolist())") == (1, [2, 3])


def test_a_part_that_cannot_come_back_costs_no_other(nb):
    trip = nb.isolated("rows = [{'n': i} for i in range(2000)]; rows[3]['g'] = (i for i in 'a')")
    assert [text.split(":")[0] for text in trip.notices] == [
        "A generator in rows did not come back"
    ]
    assert nb.eval("[row['n'] for row in rows] == list(range(2000))")


def test_a_part_that_is_made_anew_is_replaced_in_its_row(nb):
    nb.run("big = np.zeros(2**15); rows = [Slots(i) for i in range(2000)]; rows[3].a = big")
    nb.isolated("big.resize(2**16, refcheck=False); len(rows)")
    assert nb.eval("(rows[3].a is big, len(big))") == (True, 2**16)


def test_a_parked_value_may_share_rows_with_a_variable(nb):
    nb.run("import os; KERNEL = os.getpid(); x = [[i] for i in range(2000)]")
    nb.isolated("""
        class Picky:
            def __reduce__(self): return remake, (self.rows,)
        def remake(rows):
            assert os.getpid() != KERNEL
            made = Picky(); made.rows = rows
            return made
        p = remake(x[::-1])
    """)
    assert nb.quiet("print(p.rows[0] is x[-1], len(p.rows))") == "True 2000\n"


def test_a_change_whose_check_was_put_off_still_arrives(nb):
    nb.run("rows = [[i] for i in range(20_000)]")
    nb.quiet("len(rows)", keep=True)
    nb.run("rows[1].append('kernel')")
    assert nb.isolated("z = 1", keep=True).sent < 20_000
    assert nb.quiet("print(rows[1])", keep=True, send="unchanged") == "[1, 'kernel']\n"


def test_a_batch_is_checked_after_a_cell_that_reaches_it_only_indirectly(nb):
    nb.run("rows = [[i] for i in range(2000)]")
    nb.quiet("marks = (row.append('marked') for row in rows)", keep=True)
    nb.quiet("next(marks)", keep=True)
    assert nb.eval("rows[0]") == [0, "marked"]
    nb.quiet(
        """
        import threading
        go = threading.Event()
        thread = threading.Thread(target=lambda: go.wait() and rows[5].clear()); thread.start()
        """,
        keep=True,
    )
    nb.worker.run("go.set(); thread.join()")
    nb.quiet("z = 1", keep=True)
    assert nb.eval("rows[5]") == []


def test_great_depth_within_a_batch(nb):
    nb.quiet("""
        chain = pairs = None
        for i in range(1500): chain, pairs = {'next': chain}, Pair(i, pairs)
        nodes = [Pair(0, None)]
        for i in range(1500): nodes.append(Pair(i, nodes[-1]))
    """)
    source = "n, a, b = 0, chain, pairs\nwhile a: n, a, b = n + 1, a['next'], b.held\nprint(n, b)"
    assert nb.quiet(source + "; print(nodes[-1].held is nodes[-2])") == "1500 None\nTrue\n"


@pytest.mark.parametrize("before", ["pass", "rows = []"])
def test_a_withheld_batch_comes_with_a_later_return(nb, before):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({}, -1))"
    nb.run(before)
    trip = nb.isolated(
        f"""
        import signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        {"rows = []" if before == "pass" else ""}
        rows += [[str(i) * 1000] for i in range(2000)]; small = [1]
        {limit.format(1 << 20)}
        """,
        keep=True,
    )
    assert (nb.eval("small"), trip.returned < 1 << 20) == ([1], True)
    nb.isolated(limit.format(-1) + "; last = rows[-1]")
    assert nb.eval("(len(rows), last is rows[-1], last[0][:4])") == (2000, True, "1999")


def test_instances_that_the_kernel_cannot_build_do_not_park_their_list(nb, tmp_path):
    nb.run("import os; open('kernel', 'w').write(str(os.getpid()))")
    (tmp_path / "picky.py").write_text(
        "import os\nassert open('kernel').read() != str(os.getpid())\nclass Item: pass"
    )
    nb.isolated("import picky; items = [picky.Item() for _ in range(1200)]")
    assert nb.eval("(type(items).__name__, len(items))") == ("list", 1200)


def test_what_spoils_a_batch_costs_only_itself(nb):
    trip = nb.isolated("""
        deep = ()
        for _ in range(30000): deep = (deep,)
        rows = [[i] for i in range(1200)]; rows[0].append(deep); del deep
        fine = 1
    """)
    assert all("cannot be pickled" in text for text in trip.notices)
    assert nb.eval("fine") == 1


@pytest.mark.parametrize("count", [2, 2000], ids=["records", "batch"])
def test_a_subclass_of_a_named_tuple_keeps_its_attributes(nb, count):
    nb.run(f"""
        class Fit(Pair):
            def __iter__(self): return iter('not its items')
        fits = [Fit(i, None) for i in range({count})]
        first = fits[0]; first.error = [0.5]
    """)
    assert nb.quiet("print(fits[0].error, fits[1].n); fits[1].df = 3") == "[0.5] 1\n"
    nb.quiet("fits[1].other = fits[0].error; del fits[0].error")
    assert nb.eval("(fits[0] is first, vars(first), vars(fits[1]))") == (
        (True, {}, {"df": 3, "other": [0.5]})
    )


def test_the_rows_of_a_named_tuple_can_refer_back_to_it(nb):
    nb.run("table = Pair(0, [[i] for i in range(2000)]); table.held[3].append(table)")
    assert nb.quiet("print(table.held[3][1] is table)") == "True\n"
