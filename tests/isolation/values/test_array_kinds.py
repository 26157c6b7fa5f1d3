"""Subclasses of ndarray, and arrays that are in a file."""

import pytest

pytestmark = pytest.mark.core


def test_subclasses_keep_their_views(nb):
    nb.run("""
        import numpy as np
        class Tagged(np.ndarray): pass
        x = np.ma.array([1, 2, 3], mask=[0, 0, 0]); head = x[:2]
        plain = np.arange(4); tagged = plain[1:].view(Tagged); tagged.tag = "a"
        records = np.rec.array([(1, 2), (3, 4)], names="a,b"); column = records.a
    """)
    nb.quiet("""
        x[0] = 7; head[1] = 8; x[2] = np.ma.masked; tail = x[1:]
        tagged[0] = 9; plain[2] = 5; tagged.tag += "b"; column[0] = 6; records[1].a = 0
    """)
    nb.quiet("tail[0] += 1; x[0] += 1")
    show = "print(x, head, tail, plain, tagged, tagged.tag, records.a, column)"
    expected = "[8 9 --] [8 9] [9 --] [0 9 5 3] [9 5 3] ab [6 0] [6 0]\n"
    assert nb.run(show) == nb.quiet(show) == expected


def test_a_subclass_may_be_empty_or_have_objects_in_its_fields(nb):
    nb.run("""
        import numpy as np
        class Tagged(np.ndarray): pass
        empty = np.zeros((0, 2)).view(Tagged); empty.tag = "a"
        rows = np.array([(1, [2])], "i4,O").view(Tagged); alias = [empty, rows]
    """)
    assert nb.isolated("empty.shape, rows.shape").returned < 20_000
    nb.quiet("empty.tag += 'b'; rows['f0'] = 5; rows['f1'][0].append(3)")
    assert nb.eval("(empty.tag, empty.shape, rows.tolist())") == ("ab", (0, 2), [(5, [2, 3])])
    assert nb.eval("alias[0] is empty and alias[1] is rows and type(rows) is Tagged")


def test_a_subclass_keeps_its_own_pickling(nb):
    nb.run("""
        import numpy as np, sqlite3
        class Measured(np.ndarray):
            __slots__ = ("unit",)
            def __reduce__(self):
                make, args, state = super().__reduce__()
                return make, args, (state, self.unit)
            def __setstate__(self, state):
                super().__setstate__(state[0]); self.unit = state[1]
        m = np.arange(2).view(Measured); m.unit = "s"; alias = [m]
    """)
    nb.quiet("m[0] = 4; m.unit += 'ec'")
    assert nb.eval("(m.tolist(), m.unit, alias[0] is m)") == ([4, 1], "sec", True)


def test_an_hdf5_file_is_opened_again_unless_it_is_open_for_writing(nb):
    nb.run("""
        import h5py
        with h5py.File("d.h5", "w") as written: written["g/x"] = [1, 2]
        x = h5py.File("d.h5", "r")["g/x"]
        out = h5py.File("out.h5", "w")
    """)
    assert nb.quiet("print(x[:]); f = h5py.File('d.h5'); g = f['g']") == "[1 2]\n"
    assert nb.quiet("print(list(g), f.mode); f.close(); del x") == "['x'] r\n"
    nb.run("__import__('gc').collect()")
    nb.quiet("h5py.File('d.h5', 'w').close()")  # The kernel has let go of it.
    assert "open for writing" in nb.isolated("out").notices[0]
