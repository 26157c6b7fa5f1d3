"""The ways in which people type `suspend`."""

import pytest

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import parse


@pytest.mark.parametrize(
    ("value", "lines"),
    [
        (
            120,
            ["suspend=2m", "Suspend = 2 min", "--suspend 120", "suspend: '2M'", "suspend=0:02:00"],
        ),
        ("demand", ["suspend=demand", "suspend=On-Demand", "suspend='on demand'"]),
        ("now", ["suspend=NOW", "suspend now", "suspend=0s", "suspend=always"]),
        ("off", ["suspend=off", "suspend=never", "suspend=False", "suspend=disabled"]),
    ],
)
def test_spellings(value, lines):
    for line in lines:
        assert parse(line).suspend == parse(parse(line).words()).suspend == value, line


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("suspend=on", "such as 2m"),
        ("suspend=demnad", "suspend=demand"),
        ("suspend=0", "suspend=off"),
        ("suspend=2x", "90s, 5m"),
        ("supsend=2m", "Did you mean suspend"),
    ],
)
def test_refusals(line, advice):
    with pytest.raises(SettingsError, match=advice):
        parse(line)
