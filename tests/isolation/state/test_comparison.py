"""The comparison of libraries reports each change once, whatever its sieve has ruled out before."""

import random
import sys
import types
import weakref

import pytest

from tfalloc_magic.isolation.state import comparison
from tfalloc_magic.isolation.state.versions import ModulesWith, module_names, modules_since

pytestmark = pytest.mark.core

NAME = "a_watched_library"
SOURCE = """
class Plain: pass
class Slotted: __slots__ = ("value",)
first, second, members, table = [0], [1], {0}, {"key": 0}
plain, slotted = Plain(), Slotted()
plain.value = slotted.value = Plain.value = value = 0
"""
CHANGES = {
    "value = 1 - value": ["value"],
    "Plain.value = 1 - Plain.value": ["Plain.value"],
    "table['key'] = 1 - table['key']": ["table['key']"],
    "plain.value = 1 - plain.value": ["plain.value"],
    "slotted.value = 1 - slotted.value": ["slotted.value"],
    "members.add(1 - members.pop())": ["members[…]"],
    # All that the two hold together stays the same.
    "second.insert(0, first.pop()) if first else first.append(second.pop(0))": [
        "first[…]",
        "second[…]",
    ],
    "pass": [],
}


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType(NAME)
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, NAME, module)
    comparison.watch_module(NAME)
    yield vars(module)
    next(watch for watch in comparison.watches() if watch.owner is module).drop()


def changed():
    return sorted(str(c.place).removeprefix(f"{NAME}.") for c in comparison.changes([NAME]))


def test_each_change_and_each_change_back_is_reported_once(library):
    chance = random.Random(0)
    for _ in range(500):
        statements = chance.sample(list(CHANGES), chance.choice([1, 1, 2]))
        exec("\n".join(statements), library)
        assert changed() == sorted(place for one in statements for place in CHANGES[one])


def test_an_attribute_that_only_has_a_new_name(library):
    assert changed() == []
    exec("del plain.value; plain.other = 0", library)
    assert changed() == ["plain.other", "plain.value"]


def test_a_container_that_came_later_is_watched_too(library):
    assert changed() == []
    exec("later = []", library)
    assert changed() == ["later"]
    exec("later.append(0)", library)
    assert changed() == ["later[…]"]


def test_the_modules_with_a_global_are_found_however_they_came_by_it(library, monkeypatch):
    finder, later = ModulesWith("marker"), types.ModuleType("later")

    def found():
        return sorted(namespace["__name__"] for namespace in finder.namespaces())

    others = found()
    library["marker"] = later.marker = True
    assert found() == sorted([*others, NAME])
    monkeypatch.setitem(sys.modules, "later", later)
    assert found() == sorted([*others, NAME, "later"])
    monkeypatch.delitem(sys.modules, NAME)
    assert found() == sorted([*others, "later"])


def test_an_object_that_a_library_has_dropped_is_freed_by_the_next_comparison(library):
    exec("later = Plain()", library)
    assert changed() == ["later"] and changed() == []
    later = weakref.ref(library.pop("later"))
    assert changed() == ["later"] and later() is None


def test_a_new_module_is_listed_though_another_has_gone(monkeypatch):
    monkeypatch.setitem(sys.modules, "goes", types.ModuleType("goes"))
    earlier = module_names()
    assert modules_since(earlier) == []
    monkeypatch.delitem(sys.modules, "goes")
    monkeypatch.setitem(sys.modules, "comes", types.ModuleType("comes"))
    assert modules_since(earlier) == ["comes"]
