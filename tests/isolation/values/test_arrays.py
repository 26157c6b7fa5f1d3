"""Arrays and frames: exact, out of band, updated in place, and freed."""

import pytest

MEMFD_MIB = """
def held():
    '''MiB of payload files that this process keeps alive, and its open descriptors.'''
    import gc, os
    gc.collect()
    rows = [line.split() for line in open('/proc/self/maps') if 'memfd:tfalloc' in line]
    sizes = {row[4]: int(row[0].split('-')[1], 16) - int(row[0].split('-')[0], 16) for row in rows}
    return sum(sizes.values()) >> 20, len(os.listdir('/proc/self/fd'))
"""

ARRAYS = """{
    'plain': np.arange(n), 'fortran': np.asfortranarray(np.arange(n).reshape(4, -1)),
    'strided': np.arange(2 * n)[::-2], 'dates': np.arange(n).astype('M8[s]'),
    'text': np.arange(n).astype('U7'), 'big-endian': np.arange(n, dtype='>i4'),
    'records': np.ones(n, [('a', 'i1'), ('b', 'f8', 2)]), 'scalar': np.array(1.5),
    'empty': np.zeros((0, 2)), 'objects': np.array([[1], 'a', None], object),
    'masked': np.ma.masked_less(np.arange(n), 2), 'matrix': np.eye(2).view(np.matrix),
    'broadcast': np.broadcast_to(np.arange(3), (2, 3)), 'number': np.float32(2),
    'axes': np.arange(n).reshape(2, 2, -1).transpose(1, 2, 0), 'reversed': np.arange(n)[::-1],
    'inner': np.asfortranarray(np.arange(n).reshape(-1, 4))[1:, 1:3],
    'windows': np.lib.stride_tricks.sliding_window_view(np.arange(n), 3),
    'fortran objects': np.array([[1, 'a'], [None, 2]], object).T,
}"""


@pytest.fixture
def nb(nb):
    nb.run("import numpy as np")
    return nb


@pytest.mark.core
@pytest.mark.parametrize("n", [8, 400_000])
def test_every_kind_of_array_is_exact_in_both_directions(nb, n):
    nb.run(f"""
        n = {n}
        def make(): return {ARRAYS.replace(chr(10), " ")}
        def traits(a):
            return type(a), a.dtype, a.shape, a.size and a.strides, a.flags.writeable, repr(a)
        def wrong(arrays):
            return [k for k, a in make().items()
                    if traits(a) != traits(arrays[k]) or not np.array_equal(a, arrays[k])]
        sent = make()
    """)
    trip = nb.isolated("print(wrong(sent))")
    assert (trip.stdout, trip.notices) == ("[]\n", [])
    assert trip.returned < 50_000
    nb.quiet("returned = make()")
    assert nb.eval("wrong(returned)") == []


@pytest.mark.parametrize("size", [10, 2**20])
def test_an_array_is_updated_in_place_and_through_its_views(nb, size):
    nb.run(f"a = np.zeros({size}); b = a; d = {{'k': a}}; tail = a[-2:]; odd = a[1::2]")
    nb.quiet("a[-1] = 7")
    assert nb.eval("(b is a, float(d['k'][-1]), tail.tolist())") == (True, 7, [0, 7])
    nb.quiet("odd[0] = 1")
    assert nb.quiet("tail[0] = 2; print(a[1], a[-2]); head = a[:2]") == "1.0 2.0\n"
    nb.run("head[0] = 3")
    assert nb.eval("a[[0, 1, -2, -1]].tolist()") == [3, 1, 2, 7]


def test_views_made_in_a_worker_share_their_memory(nb):
    nb.quiet(
        "a = np.arange(12).reshape(3, 4); t = a.T; b = np.arange(6); p, q = b[:4], b[2:]; del b"
    )
    nb.run("t[0, 1] = -1; p[3] = -2")
    assert nb.eval("(int(a[1, 0]), int(q[1]))") == (-1, -2)


def test_a_view_of_a_strided_input_stays_a_view(nb):
    nb.run("odd = np.arange(20)[::-2]; column = np.ones((5000, 100))[:, 3]")
    assert nb.quiet("part = odd[1:4]; print(column.flags.contiguous, column.sum())") == (
        "False 5000.0\n"
    )
    nb.run("part[0] = -1")
    assert nb.eval("odd[:3].tolist()") == [19, -1, 15]


def test_a_slice_is_transferred_without_its_base(nb):
    nb.run("big = np.zeros((10**6, 4)); few = big[:10]")
    assert nb.isolated("few.sum()").sent < 100_000
    assert nb.isolated("part = np.ones(10**7)[:10]").returned < 100_000


@pytest.mark.parametrize("pagemap", [True, False])
def test_an_input_comes_back_only_if_it_has_changed(nb, pagemap):
    nb.run("a = np.ones(2**20)")
    source = (
        ""
        if pagemap
        else "import tfalloc_magic.isolation.values.buffers as _; _._pagemap_tells = bool\n"
    )
    assert nb.isolated(source + "a.sum(); a[5] = 1").returned < 50_000
    assert nb.isolated(source + "a[5] = 2").returned > 8 << 20
    assert nb.eval("float(a.sum())") == 2**20 + 1


def test_a_kept_worker_sees_an_array_that_the_kernel_changed(nb):
    nb.run("a = np.zeros(2**20)")
    nb.quiet("b = a + 1", keep=True)
    assert nb.isolated("a, b", keep=True).sent < 50_000
    nb.run("a[0] = 5; b[0] = 6")
    trip = nb.isolated("print(a[0], b[0])", keep=True)
    assert (trip.stdout, trip.returned < 50_000) == ("5.0 6.0\n", True)


def test_arrays_hold_no_descriptor_and_are_freed_one_by_one(nb):
    nb.run(MEMFD_MIB)
    _, descriptors = nb.eval("held()")
    nb.quiet("huge, small = np.ones(2**26, 'u1'), np.ones(2**21, 'u1')")
    assert nb.eval("held()") == (66, descriptors)
    nb.run("small[0] = 2; del huge")
    assert nb.eval("held()") == (2, descriptors)
    nb.quiet("many = [np.full(2**20, i, 'u1') for i in range(40)]")
    assert nb.eval("[int(a[-1]) for a in many]") == list(range(40))
    nb.run("del many, small")
    assert nb.eval("held()") == (0, descriptors)


def test_a_file_backed_array_is_opened_again_and_not_copied(nb):
    nb.run("m = np.memmap('data', 'u1', 'w+', shape=2**24); end = m[-4:]")
    trip = nb.isolated("m[0] = 1; end[-1] = 2")
    assert max(trip.sent, trip.returned) < 100_000
    assert nb.eval("(int(m[0]), int(m[-1]))") == (1, 2)


@pytest.mark.core
def test_a_frame_is_updated_in_place_and_its_copies_are_not(nb):
    nb.run("""
        import pandas as pd
        n = 300_000
        df = pd.DataFrame({'x': np.arange(n) * 1., 'day': np.arange(n).astype('M8[s]'),
                           'kind': pd.Categorical(['a', 'b'] * (n // 2))})
        alias, copy, names = df, df.copy(), pd.Series(['a', 'b'])
    """)
    assert nb.isolated("df.describe(); names.str.upper(); df.loc[3]").returned < 100_000
    nb.quiet(
        "df['y'] = df.x * 2; df.loc[0, 'x'] = 5; names[1] = 'c'; top = df.query('x < @n').head(2)"
    )
    assert nb.eval("(alias is df, list(alias), list(names))") == (
        True,
        ["x", "day", "kind", "y"],
        ["a", "c"],
    )
    assert nb.eval("(float(df.x[0]), float(copy.x[0]), top.y.tolist())") == (5, 0, [0, 2])


def test_the_kernel_holds_a_changed_array_once(nb):
    nb.run("""
        from tfalloc_magic.isolation.values import buffers
        def mapped():
            "MiB of payload files that are mapped, and how many of them are private copies."
            rows = open('/proc/self/smaps').read().split('memfd:tfalloc')[1:]
            sizes = [[int(row.split(key)[1].split()[0]) for row in rows]
                     for key in ('Size:', 'Anonymous:')]
            return [sum(column) >> 10 for column in sizes]
    """)
    nb.quiet("a = np.ones(2**26 + 5, 'u1'); tail = a[-2:]")
    assert nb.eval("mapped()") == [64, 0]
    nb.quiet("a += 1")
    assert nb.eval("(mapped()[0], tail.tolist(), buffers.overwritten())") == (64, [2, 2], [])
    nb.run("a[:-9] *= 2; list(map(buffers.detach, buffers.overwritten()))")
    assert nb.eval("(mapped(), int(a.sum()))") == ([0, 0], 4 * (2**26 + 5) - 18)
    nb.quiet("a[-1] = 7")
    assert nb.eval("tail.tolist()") == [2, 7]
