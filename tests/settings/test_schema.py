"""The schema agrees with the record, the parser and the reference page."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from tfalloc_magic.settings import KEYS, Scope, Settings, parse
from tfalloc_magic.settings.schema import FIELDS

pytestmark = pytest.mark.core
SHARE = "gpu frac mem headroom growth unified cap"
PROCESS = f"{SHARE} wait quota threads nproc loglevel path"


def test_every_offered_value_parses():
    for name, key in KEYS.items():
        for value in key.offers:
            assert parse(f"{name}={value}").given() == [name]


def test_the_record_has_a_field_for_each_setting():
    assert [field.name for field in fields(Settings)] == [*FIELDS.values(), "taken_back"]


def test_the_reference_page_has_a_row_for_each_setting():
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    assert set(KEYS) <= set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))


@pytest.mark.parametrize(
    ("scope", "names"),
    [
        (Scope.KERNEL, f"{PROCESS} isolate idle suspend timeout logfile tail python on srun"),
        (Scope.CELL, f"{PROCESS} idle suspend in out timeout keep logfile tail python on srun"),
        (Scope.FUNCTION, f"{PROCESS} timeout logfile tail python on srun"),
        (Scope.RUN, f"{PROCESS} timeout logfile tail python"),
        (Scope.DOCTOR, "path timeout python"),
        (Scope.PROCESS, PROCESS),
        (Scope.SHARE, SHARE),
        (Scope.WORKER, f"{SHARE} threads nproc loglevel path python on srun"),
    ],
)
def test_where_each_setting_applies(scope, names):
    assert scope.keys == tuple(names.split())
