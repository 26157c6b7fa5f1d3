"""What `lru_cache` remembers is state like any other."""

import pytest

pytestmark = pytest.mark.core

CALLS = "[f(), f(1), f('a'), f(2.5), f((1, 2)), f(1, 2), f(k=1), f(1, None, k=[].__class__, j=2)]"


@pytest.mark.parametrize("options", ["None", "64", "None, typed=True", "64, typed=True"])
def test_no_call_is_made_twice(nb, options):
    nb.run(f"""
        import functools, os
        @functools.lru_cache({options})
        def f(*args, **named): return [os.urandom(8).hex()]
        first = {CALLS}
    """)
    assert nb.quiet(f"print(all(a is b for a, b in zip(first, {CALLS}))); new = f(9)") == "True\n"
    assert nb.eval(f"(f(9) is new, first == {CALLS}, f.cache_info().currsize)") == (True, True, 9)
    nb.quiet("f.cache_clear()")
    assert nb.eval("f(9) != new")


def test_plain_results_are_the_same(nb):
    nb.run("import functools, os; f = functools.cache(lambda *_, **__: os.urandom(8))")
    show = "print(f(1), f('a', k=(2.5, None)))"
    assert nb.quiet(show) == nb.run(show) == nb.quiet(show)


def test_the_oldest_entry_goes_first(nb):
    nb.run("""
        import functools
        calls = []
        f = functools.lru_cache(2)(lambda n: calls.append(n))
        f(1), f(2); f.note = ["mine"]
    """)
    nb.quiet("f(1)")
    assert nb.quiet("f(3); print(f.note)") == "['mine']\n"
    assert nb.eval("(f(1), f(2)) and calls") == [1, 2, 3, 2]


def test_a_method_finds_its_instance_by_the_users_hash(nb):
    nb.quiet("""
        import dataclasses, functools
        @dataclasses.dataclass(frozen=True)
        class Split:
            name: str
            @functools.cache
            def rows(self): return []
        train = Split("train"); train.rows().append(1)
    """)
    assert nb.quiet("print(Split('train').rows())") == nb.run("print(train.rows())") == "[1]\n"


def test_a_users_module_keeps_its_results_and_each_process_its_connection(nb, tmp_path):
    (tmp_path / "store.py").write_text(
        "import functools, sqlite3\n"
        "@functools.cache\n"
        "def settings(): return {'lr': 1}\n"
        "@functools.cache\n"
        "def connect(): return sqlite3.connect(':memory:')\n"
        "class Data:\n"
        "    @staticmethod\n"
        "    @functools.lru_cache\n"
        "    def rows(): return []\n"
    )
    nb.run("import store; store.settings()['lr'] += 1; mine = id(store.connect())")
    nb.quiet("store.settings()['lr'] *= 5; store.Data.rows().append(store.connect().total_changes)")
    show = "print(store.settings(), store.Data.rows())"
    assert nb.run(show) == nb.quiet(show) == "{'lr': 10} [0]\n"
    assert nb.eval("(store.connect.cache_info().currsize, id(store.connect()) == mine)") == (
        1,
        True,
    )
