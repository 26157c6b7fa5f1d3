"""A library's singletons stay themselves, and a notebook's class arrives wherever it is nested."""

import pytest


@pytest.mark.parametrize("rows", [1, 2000])
def test_a_blank_is_still_the_key_that_it_was(nb, rows):
    nb.run(f"""
        import math, numpy as np, pandas as pd
        df = pd.DataFrame({{"c": pd.Series(["a", np.nan, "b", np.nan] * {rows}, dtype=object)}})
        code = {{v: i for i, v in enumerate(df.c.unique())}}
        table = [{{"x": np.nan, "y": (math.inf, float("nan"))}} for _ in range({rows})]
        own = float("nan"); by_own = {{own: 1}}
        def check():
            x, (y, z) = table[-1].values()
            return [code.get(v) for v in df.c[:4]], x is np.nan, y is math.inf, z is x, by_own[own]
    """)
    assert nb.quiet("print(check())") == "([0, 1, 2, 1], True, True, False, 1)\n"
    nb.quiet("df, code, table = df.copy(), dict(code), [dict(row) for row in table]")
    assert nb.eval("check()") == ([0, 1, 2, 1], True, True, False, 1)


def test_the_instances_that_a_library_has_made_keep_their_identity(nb):
    nb.run("""
        import dataclasses, functools, numpy as np, pandas as pd, matplotlib as mpl
        def own():
            return [pd.NA, pd.NaT, np.ma.masked, np.dtype("f4"), dataclasses.MISSING,
                    functools._NOT_FOUND, mpl.colormaps, mpl.color_sequences]
        sent, mine = own(), object()
    """)
    same = "[a is b for a, b in zip({}, own())]"
    assert nb.quiet(f"print({same.format('sent')}); back = own()") == f"{[True] * 8}\n"
    assert nb.eval(same.format("back")) == [True] * 8


CLASSES = """
    import dataclasses, datetime as dt, enum, typing
    @dataclasses.dataclass{}
    class Spec:
        depth: int
        width: int = 8
    class Arch(Spec, enum.Enum):
        SMALL = 1, 2
        LARGE = 50
    class Pair(typing.NamedTuple):
        a: int
        b: int
    class Corner(Pair, enum.Enum):
        TOP = 0, 1
    class Zone(dt.tzinfo):
        def __init__(self, hours): self.hours = hours
        def utcoffset(self, when): return dt.timedelta(hours=self.hours)
        def dst(self, when): return None
    zone = Zone(2); when = dt.datetime(2020, 1, 1, tzinfo=zone)
    few, many, keyed = [when], [when + dt.timedelta(i) for i in range(1500)], {{when: Arch.LARGE}}
    def show():
        zones = [x.tzinfo is zone for x in (when, few[0], many[-1])]
        members = list(Arch), Arch(Arch.SMALL.value), keyed[when].depth, Corner.TOP.b
        return repr((members, zones, str(when)))
"""


@pytest.mark.core
@pytest.mark.parametrize("options", ["", "(frozen=True)"])
@pytest.mark.parametrize("made_in", ["run", "quiet"])
def test_a_class_of_the_notebook_arrives_within_an_enum_or_a_datetime(nb, made_in, options):
    if options and nb.eval("__import__('sys').version_info < (3, 11)"):
        options = "(unsafe_hash=True)"  # That Python cannot make an enum of a frozen class.
    expected = getattr(nb, made_in)(CLASSES.format(options) + "    print(show())")
    assert nb.quiet("print(show())") == nb.run("print(show())") == expected
