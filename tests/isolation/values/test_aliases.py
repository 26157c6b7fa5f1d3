"""Two names for the same state stay so, even where they are not the same object."""

import pytest

pytestmark = pytest.mark.core

CASES = {
    "vars": ("import argparse; a = argparse.Namespace(lr=1); b = vars(a)", "a.lr += 1", "b['lr']"),
    "namespace": (
        "import types; a = types.SimpleNamespace(lr=1); b = a.__dict__",
        "b['lr'] += 1",
        "a.lr",
    ),
    "shared attributes": (
        "class A: pass\na, b = A(), A(); a.__dict__ = b.__dict__ = {'n': 1}",
        "a.n += 1",
        "b.n",
    ),
    "one of a batch": (
        "class A:\n    n = 1\na = [A() for _ in range(3000)]; a[7].n = 1; b = vars(a[7])",
        "b['n'] += 1",
        "a[7].n * a[8].n",
    ),
    "proxy": ("import types; a = {0: 1}; b = types.MappingProxyType(a)", "a[0] += 1", "b[0]"),
    "bytearray": ("a = bytearray(b'\\0\\1'); b = np.frombuffer(a, 'u1')[1:]", "b += 1", "a[1]"),
    "array.array": (
        "import array; a = array.array('i', [1]); b = np.asarray(a)",
        "a[0] += 1",
        "b[0]",
    ),
    "objects": ("a = np.ones((3, 4), object); b = a[::-1, 1:]", "b[0, 0] += 1", "a[2, 1]"),
    "overlapping objects": (
        "a = np.ones((3, 4), object, order='F'); a, b = a[:2], a[1:]",
        "a[1, 3] += 1",
        "b[0, 3]",
    ),
    "row": ("a = np.ones(5, 'i4, f8'); b = a[3]", "b['f0'] += 1", "a['f0'][3]"),
    "row's array": ("a = np.ones(5, 'i4, f8').view(np.recarray); b = a[3]", "a.f0 += 1", "b.f0"),
    "row alone": ("a = [np.ones(5, 'i4, f8')[3]]; b = a[0]", "b['f0'] += 1", "a[0]['f0']"),
    "arguments": (
        "import sys; b = sys.argv",
        "b.append('-v')",
        "1 + sys.argv.count('-v')",
    ),
    "decimal context": (
        "import decimal; b = decimal.getcontext(); b.prec = 1",
        "b.prec += 1",
        "len(str(decimal.Decimal(1) / 3)) - 2",
    ),
    "cell of a frame": (
        "import pandas as pd; a = [1]; b = pd.DataFrame({'c': [a, 'text']})",
        "a[0] += 1",
        "b.c[0][0]",
    ),
    "globals": ("a = 1; b = globals()", "b['a'] += 1", "b['a']"),
}


@pytest.mark.parametrize("made", ["run", "quiet"])
@pytest.mark.parametrize(("making", "change", "reading"), CASES.values(), ids=CASES)
def test_a_change_through_one_shows_through_the_other(nb, made, making, change, reading):
    getattr(nb, made)(f"import numpy as np\n{making}")
    assert nb.quiet(f"{change}; print({reading})") == "2\n"
    nb.quiet(change)
    nb.run(change)
    assert nb.run(f"print({reading})") == nb.quiet(f"print({reading})") == "4\n"


@pytest.mark.parametrize("source", ["dict.fromkeys(range(9))", "set(range(9))", "list(range(9))"])
def test_an_iterator_of_the_kernel_goes_on_from_where_a_worker_left_it(nb, source):
    nb.run(f"it = iter({source}); holder = [it]")
    steps = [nb.quiet, nb.run, nb.quiet, nb.quiet, nb.run]
    assert [step("print(next(it), next(holder[0], 9))") for step in steps] == [
        f"{n} {n + 1}\n" for n in range(0, 10, 2)
    ]


@pytest.mark.parametrize("saving", ["run", "quiet"])
@pytest.mark.parametrize("replacing", ["run", "quiet"])
def test_an_alias_keeps_the_object_that_a_library_has_had_replaced(nb, saving, replacing):
    nb.run("import decimal, sys; sys.argv[:] = ['old']")
    getattr(nb, saving)("saved = sys.argv, decimal.getcontext()")
    getattr(nb, replacing)("sys.argv = ['new']; decimal.setcontext(decimal.Context(prec=3))")
    show = "print(saved[0], saved[1].prec, sys.argv, decimal.getcontext().prec)"
    assert nb.quiet(show) == nb.run(show) == "['old'] 28 ['new'] 3\n"


def test_an_alias_that_a_worker_makes_is_of_the_kernels_own_object(nb):
    nb.run("""
        import argparse, numpy as np
        args, table = argparse.Namespace(lr=1), np.array([["a", "b"], ["c", "d"]], object)
    """)
    nb.quiet("config, column = vars(args), table[:, 1]")
    nb.run("config['lr'], column[1] = 2, 'e'")
    assert nb.eval("(args.lr, table.tolist())") == (2, [["a", "b"], ["c", "e"]])
