import os
import re
from contextlib import contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from uuid import uuid4

import pytest

from tfalloc_magic.gpus import sockets
from tfalloc_magic.gpus.registry import (
    Bound,
    Entry,
    Label,
    Note,
    Posting,
    SlurmJob,
    read,
)

PID = 4_194_304
MIG_UUID = "MIG-GPU-01234567-89ab-cdef-0123-456789abcdef/13/0"
"""The longest form, which drivers before 470 give."""


@pytest.fixture(autouse=True)
def prefix(monkeypatch):
    """Gives the test a registry of its own, and returns the start of its names."""
    monkeypatch.setenv("_TFALLOC_REGISTRY", uuid4().hex[:3])  # The suffix takes room from the name.
    return sockets.address("")[1:]


@contextmanager
def posted(*entries):
    postings = [Posting(entry) for entry in entries]
    yield postings
    for posting in postings:
        posting.withdraw()


@pytest.mark.parametrize(
    "entry",
    [
        Label(os.getpid(), "template", PID - 1, 10**6, 2 * 10**9, "thread {fit} | 50%"),
        Note(PID, "stopped", 2_000_000_000.125),
        Bound(PID, PID - 1, MIG_UUID, 2**40, 10**8, True),
        SlurmJob(PID, "running", 10**9, "gpu-node-017.cluster", "kept", 10**6, 2 * 10**9, 2**40),
    ],
    ids=lambda entry: type(entry).__name__,
)
def test_the_largest_entry_of_each_kind_reads_back_whole_and_as_no_other_kind(entry):
    with posted(entry):
        found = [each for kind in Entry.__subclasses__() for each in read(kind)]
    assert [(type(each), astuple(each)) for each in found] == [(type(entry), astuple(entry))]
    assert read(type(entry)) == []


def test_an_entry_stays_up_while_any_equal_posting_does():
    entry = Bound(100, 100, "GPU-ab", 2**30)
    with posted(entry, entry) as (first, _):
        assert read(Bound) == [entry]
        first.withdraw()
        assert read(Bound) == [entry]


@pytest.mark.parametrize("order", [1, -1])
def test_during_a_change_only_the_entry_that_says_more_is_read(order):
    worker = Label(100, "worker", 99, 3)
    with posted(*[Label(100, "spare", 99), worker][::order]):
        assert read(Label) == [worker]


def test_a_name_of_the_wrong_shape_is_skipped():
    good = "B0|1|3|GPU-ab|2|5|0"
    bad = ["B0|1", good + "|6", good.replace("|5|0", "|5|9"), good.replace("|2|", "|-2|")]
    assert read(Bound, [*bad, good]) == [Bound(1, 3, "GPU-ab", 2, 5)]


@pytest.mark.parametrize(
    ("work", "shown"),
    [
        ("thread 'a+b' (50%)", "thread 'a+b' (50%)"),
        ("two\nlines\0 caf\udce9", "two\nlines\0 caf?"),
        ("thread " + "x" * 10**6, r"thread x{30,}\.\.\."),
        ("模型" * 40, r"(模型)+模?\.\.\."),
        (" @PREFIX/L0|1|2|1|1|1|", r" @\w+/L0\|1.*"),
    ],
    ids=["punctuation", "not text", "long", "wide", "like a name"],
)
def test_what_a_worker_waits_for_fits_and_leaves_the_label_readable(prefix, work, shown):
    with posted(Label(os.getpid(), "kept", PID, waiting_for=work.replace("PREFIX/", prefix))):
        (label,) = read(Label)
    assert label.waiting_for == shown or re.fullmatch(shown, label.waiting_for)
    assert replace(label, waiting_for="") == Label(os.getpid(), "kept", PID)


def test_what_a_worker_waits_for_is_not_in_the_names_that_all_users_can_read():
    with posted(Label(os.getpid(), "kept", PID, waiting_for="salaries to be saved")):
        assert sockets.names() and "salaries" not in Path("/proc/net/unix").read_text("latin-1")
