"""What the terminal, the static view and the JSON make of a crowded machine."""

import io
import re

import pytest
from rich.console import Console

from tests.monitor.crowded import NOW, SNAPSHOT
from tfalloc_magic.monitor import terminal, view_model, wording
from tfalloc_magic.monitor.html import bundle
from tfalloc_magic.monitor.view_model import View
from tfalloc_magic.system.units import GIB


def test_a_process_has_one_line_with_its_user_and_a_name_cut_in_the_middle():
    shown = bundle(SNAPSHOT)
    lines = shown["text/plain"].splitlines()
    (wide,) = (line for line in lines if "everywhere" in line)
    assert re.search("GPUs 0-7 .* 16 GiB .* ann .* 3 h", wide)
    assert any(re.search(r"a_compar\S*…\S*_v2.ipynb .* ann", line) for line in lines)
    assert any(re.search(r"python.*….*17 .* beatrice .* 2 d\+", line) for line in lines)
    for view in shown.values():
        assert "run_12/…/train.ipynb" in view and "job 42 is queued (Resources)" in view
        assert "suspends in 1:20" in view and "waiting 3 min" in view
        assert "1st in line for 8 x 40 GiB; waits for another container (carol)" in view
    assert len([line for line in lines if re.match("GPU 2 +sweep.ipynb", line)]) == 1
    assert "3 GiB live, 1 GiB cached, 1 GiB other, 3 GiB reserved" in shown["text/html"]


def test_each_user_has_totals_and_the_holder_that_has_been_idle_longest():
    ann, _, beatrice = view_model.by_user(SNAPSHOT)["users"]
    assert [ann[name] / GIB for name in ("held", "reserved", "idle")] == [44, 5, 16]
    assert (ann["idle_owner"], ann["idle_since"]) == ("everywhere.ipynb", NOW - 3 * 3600)
    assert (beatrice["idle"], beatrice["idle_at_least"]) == (12 * GIB, True)
    Console(file=(out := io.StringIO()), width=100).print(terminal.render_users(View(SNAPSHOT)))
    assert re.search(r"ann +44 GiB +5 GiB +16 GiB +3 h +everywhere.ipynb", out.getvalue())


@pytest.mark.parametrize(
    "names",
    [
        {"x/a.ipynb": "a.ipynb", "x/b.ipynb": "b.ipynb"},
        {"a.ipynb": "a.ipynb", "x/a.ipynb": "x/a.ipynb", "y/x/a.ipynb": "y/x/a.ipynb"},
        {"/home/ann/n/a.ipynb": "ann/…/a.ipynb", "/home/bo/n/a.ipynb": "bo/…/a.ipynb"},
        {"p/x/a": "p/x/a", "q/x/a": "q/x/a", "p/y/a": "y/a"},
    ],
)
def test_a_name_has_just_enough_of_its_path(names):
    assert wording.distinct_names(names) == names


def test_gpus_in_a_row_are_a_range():
    labels = [f"GPU {number}" for number in (0, 1, 2, 4, 5, "6:0", "6:1")]
    assert wording.places(labels) == "GPUs 0-2, 4, 5, 6:0, 6:1"
