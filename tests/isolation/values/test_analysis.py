"""Source in, names out."""

import builtins

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from tfalloc_magic.isolation.values.analysis import ANY_NAME, ANY_VALUE, of_source

pytestmark = pytest.mark.core


def reads(cell):
    found = of_source(TransformerManager().transform_cell(cell)).reads
    return found - {"get_ipython", "__annotations__", *dir(builtins)}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("a = b", "b"),
        ("a += 1", "a"),
        ("a = a + 1", "a"),
        ("a = 1; print(a)", ""),
        ("a: T", "T"),
        ("a: int\nprint(a)", "a"),
        ("a.b[c] = d", "a c d"),
        ("a = 1; del a", "a"),
        ("if c: a = 1\nprint(a)", "a c"),
        ("for i in r: print(i)", "r"),
        ("for i in r: pass\nprint(i)", "i r"),
        ("while c:\n  print(a)\n  a = 1", "a c"),
        ("with m as f: a = f\nprint(a)", "a m"),
        ("try: a = f()\nexcept E as e: print(a)", "E a e f"),
        ("c and (a := 1)\nprint(a)", "a c"),
        ("[x + y for x in x]", "x y"),
        ("[x for x in r]; print(x)", "r x"),
        ("f = lambda x, y=d: x + y + z", "d z"),
        ("@deco\ndef f(x: T):\n  y = x\n  return y + z", "T deco z"),
        ("def f():\n  global n\n  n += 1", "n"),
        ("def f():\n  x = 1\n  return lambda: x + y", "y"),
        ("class C(B):\n  x = x\n  def f(self): return y", "B x y"),
        ("match v:\n  case P(x) if g: a = 1\nprint(a)", "P a g v"),
        ("import a.b; print(a)", ""),
        ("await f(x)", "f x"),
        ("f'{a!r:{b}}'", "a b"),
        ("df.query('a > @limit')", "df limit"),
        ("%time f(x)", "f x"),
        ("%%time\ny = f(x)", "f x y"),
        ("!echo word {x} $y", "x y"),
        ("x?", "x"),
        ("def f():\n  !echo {x}", "echo x"),
        ("def broken(:", ""),
    ],
)
def test_reads(cell, expected):
    assert reads(cell) == set(expected.split())


@pytest.mark.parametrize(
    "cell",
    [
        *("eval(s)", "exec(s)", "globals()[k]", "vars()", "%run -i x.py"),
        "def f(): return eval(s)",
        *("getattr(sys.modules[__name__], k)", "def f(): return vars(sys.modules['__main__'])"),
        *("import unittest; unittest.main(exit=False)", "doctest.testmod()", "A.__subclasses__()"),
    ],
)
def test_code_that_may_read_any_value(cell):
    assert ANY_VALUE in reads(cell)


@pytest.mark.parametrize("cell", ["%who", "%whos", "dir()", "%reset -f"])
def test_code_that_lists_the_names(cell):
    assert ANY_NAME in reads(cell)
    assert ANY_VALUE not in reads(cell)


def test_binds():
    source = "a = 1\nimport b.c\nfor d in e: del f\ndef g(): h = 1\nclass I: j = 1\n[k for k in e]"
    assert of_source(source).binds == {"a", "b", "d", "f", "g", "I"}
