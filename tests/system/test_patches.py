"""The registry of patches, on a small library of the tests' own."""

import inspect
import os
import pickle
import sys
import types

import pytest

from tfalloc_magic.system import notices, patches
from tfalloc_magic.system.patches import Feature, around
from tfalloc_magic.system.private_names import Member

SOURCE = """
def double(x): return 2 * x
class Base:
    def size(self): return 1
class Derived(Base): pass
number = 3
"""
DOUBLE = Member("library", "double")


@pytest.fixture(autouse=True)
def library(monkeypatch):
    module = types.ModuleType("library")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setattr(patches, "_installed", {})
    monkeypatch.setattr(patches, "_failed", {})
    monkeypatch.setattr(notices, "_said", set())
    return module


def plus_one(target, *parameters):
    return around(target, lambda original, *args: original(*args) + 1, *parameters)


def test_a_feature_is_installed_once_and_again_after_it_was_removed(library):
    original, feature = library.double, Feature("it is lost", [plus_one(DOUBLE, "x")])
    for _ in range(2):
        patches.install(feature)
        patches.install(feature)
        assert library.double(1) == 3
        patches.uninstall()
        assert library.double is original


def test_a_patched_function_keeps_its_signature_and_its_aliases(library, monkeypatch):
    original, api = library.double, types.ModuleType("library.api")
    api.double = original
    monkeypatch.setitem(sys.modules, "library.api", api)
    patches.install(Feature("it is lost", [plus_one(Member("library.api", "double"))]))
    assert api.double(1) == 3
    assert pickle.loads(pickle.dumps(api.double)) is library.double
    assert inspect.getfullargspec(api.double) == inspect.getfullargspec(original)
    patches.uninstall()
    assert api.double is library.double is original


def test_an_inherited_method_stays_inherited(library):
    patches.install(Feature("it is lost", [plus_one(Member("library", "Derived.size"))]))
    assert (library.Derived().size(), library.Base().size()) == (2, 2)
    assert library.Derived.size is library.Base.size
    patches.uninstall()
    assert "size" not in vars(library.Derived)


@pytest.mark.parametrize(
    "misfit",
    [
        plus_one(Member("library", "gone")),
        plus_one(Member("library.gone", "double")),
        plus_one(Member("library", "Base.size"), "renamed_parameter"),
        plus_one(Member("library", "number"), "x"),
    ],
)
def test_a_patch_that_does_not_fit_costs_its_whole_feature_and_no_other(library, capsys, misfit):
    other = Feature("the other is lost", [plus_one(Member("library", "Derived.size"))])
    patches.install(Feature("it is lost", [plus_one(DOUBLE), misfit]), other)
    assert (library.double(1), library.Derived().size()) == (2, 2)
    assert capsys.readouterr().err == (
        f"tfalloc: {misfit.target} is missing or has changed in the installed version, "
        "so it is lost.\n"
    )


def test_a_failed_feature_is_checked_once_and_announced_once_in_each_process(capsys, monkeypatch):
    checks = []
    feature = Feature("it is lost", [], lambda: checks.append(1) or Member("library", "gone")())
    for _ in range(2):
        patches.install(feature)
        patches.uninstall()
    assert (checks, capsys.readouterr().err.count("it is lost")) == ([1], 1)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    patches.report_failures()
    assert "it is lost" in capsys.readouterr().err


def test_features_on_one_target_are_removed_from_the_top(library):
    patches.install(*(Feature("it is lost", [plus_one(DOUBLE)]) for _ in range(2)))
    assert library.double(1) == 4
    patches.uninstall()
    assert library.double(1) == 2


def test_a_patch_stays_under_somebody_elses_and_is_not_doubled(library):
    feature = Feature("it is lost", [plus_one(DOUBLE)])
    patches.install(feature)
    ours = library.double
    library.double = lambda x: ours(x) * 10
    patches.uninstall()
    patches.install(feature)
    assert library.double(1) == 30


def test_a_feature_stays_while_it_is_not_removable(library):
    patches.install(Feature("it is lost", [plus_one(DOUBLE)], removable=lambda: False))
    patches.uninstall()
    assert library.double(1) == 3
