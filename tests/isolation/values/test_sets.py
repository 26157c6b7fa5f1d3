"""A set keeps its order, whether or not the two processes hash alike."""

import contextlib
import random

import pytest

from tests.isolation.notebook import Server
from tfalloc_magic.isolation.values import sets

pytestmark = pytest.mark.core

MAKE = """
    import pandas as pd
    class Node:
        def __init__(self, name): self.name = name
        def __repr__(self): return self.name
    def make():
        words = [f"w{i}" for i in range(300)]
        thinned = set(range(0, 6400, 64)); thinned -= set(range(0, 6400, 192))
        holder = Node("holder"); holder.tags = set(words[:9])
        return {
            "words": set(words), "frozen": frozenset(words), "thinned": thinned,
            "pairs": {(w, 1) for w in words}, "nodes": {Node(w) for w in words[:30]},
            "large": {f"v{i}" for i in range(3000)}, "holder": holder,
            "rows": [(set(words[i:i + 5]), frozenset(words[i:i + 7])) for i in range(200)],
            "frame": pd.DataFrame({"tags": [set(words[:8]), frozenset(words[:8])]}),
        }
    def orders(v):
        nested = [v["holder"].tags, *v["frame"].tags, *(s for row in v["rows"] for s in row)]
        every = [s for s in v.values() if isinstance(s, (set, frozenset))] + nested
        return [repr((list(s), s, type(s).__name__)) for s in every]
"""


@pytest.fixture(scope="module")
def other_server():
    with contextlib.closing(Server()) as server:
        yield server


@pytest.fixture(params=["one seed", "two seeds"])
def nb(request, new_notebook, bare_server, other_server):
    return new_notebook(bare_server, bare_server if request.param == "one seed" else other_server)


def test_every_kind_of_set_keeps_its_order_both_ways(nb):
    nb.run(MAKE + "    sent = make()")
    trip = nb.isolated("print(orders(sent))")
    assert (trip.stdout, trip.notices) == (nb.run("print(orders(sent))"), [])
    assert trip.returned < 50_000
    made = nb.quiet("returned = make(); print(orders(returned))")
    assert nb.run("print(orders(returned))") == made == nb.quiet("print(orders(returned))")


def test_a_set_that_has_arrived_is_a_set_like_any_other(nb):
    nb.run(
        "import pickle; labels = {f'w{i}' for i in range(300)}; alias, order = labels, [*labels]"
    )
    nb.quiet("""
        assert labels.copy() == labels == set(order) and 'w7' in labels
        assert b'tfalloc' not in pickle.dumps(labels) and type(labels | {1}) is set
        assert [labels.pop(), labels.pop()] == order[:2]
        labels.discard(order[5]); labels.add('new'); now = list(labels)
    """)
    assert nb.eval("(list(alias) == now, 'new' in alias, len(alias))") == (True, True, 298)


def test_a_subclass_that_cannot_keep_its_order_gets_a_notice(capsys):
    tags = type("Tags", (set,), {"__module__": "__main__"})()
    sets.fill(tags, ((3, 2, 1), b""))
    assert tags == {1, 2, 3} and "A Tags has another order" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(20))
def test_a_set_with_the_same_hashes_goes_on_as_the_original_would(seed):
    draw, original, twin = random.Random(seed), set(), set()

    def step(*groups):
        item, action = draw.randrange(200) * draw.choice([1, 8, 64]), draw.random()
        for group in groups:
            if action < 0.6:
                group.add(item)
            else:
                group.pop() if action > 0.9 and group else group.discard(item)

    for _ in range(draw.choice([6, 30, 400])):
        step(original)
    original |= {-1, -2}
    sets.fill(twin, sets.read(original))
    for _ in range(300):
        assert (type(twin), list(twin)) == (set, list(original)) and all(
            x in twin for x in original
        )
        step(original, twin)
