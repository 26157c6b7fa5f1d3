import re
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.scripts import run
from tfalloc_magic.gpus.registry import Label, Posting, Reservation, read, turn


def test_the_largest_entries_fit_in_a_name_and_read_back():
    source = """
        from dataclasses import astuple
        from tfalloc_magic.gpus import registry
        uuid = "MIG-" + "0123456789abcdef0123-" + "f" * 15
        entries = [
            registry.Reservation(4_194_304, uuid, 2**40, "waiting", 4_194_303, 2**58, 10**8),
            registry.Label(4_194_304, "template", 4_194_303, 10**6, 2 * 10**9),
        ]
        postings = [registry.Posting(entry) for entry in entries]
        labels, reservations = registry.read()
        tell([astuple(e) for e in reservations + labels] == [astuple(e) for e in entries])
        for posting in postings:
            posting.withdraw()
        tell(registry.read())
    """
    assert run(source, {"_TFALLOC_REGISTRY": uuid4().hex[:6]}).told == [True, [[], []]]


def test_the_names_are_those_that_other_releases_read(monkeypatch):
    suffix = uuid4().hex[:6]
    monkeypatch.setenv("_TFALLOC_REGISTRY", suffix)
    states = ("held", "waiting", "chosen", "suspended", "yielding")
    entries = [Reservation(100, "GPU-ab", 2**30, state, 99, 1295, 37) for state in states]
    postings = [Posting(entry) for entry in (*entries, Label(100, "kept", 99, 3, 1234))]
    with turn():
        names = re.findall(rf"@tfalloc1{suffix}/(\S+)", Path("/proc/net/unix").read_text("latin-1"))
    for posting in postings:
        posting.withdraw()
    label, *others = sorted(set(names))
    assert re.fullmatch("L/100/kept/99/3/1234/[0-9a-z]+", label)
    assert others == [*(f"R{state}/2s/hra0hs/2r/zz/11/GPU-ab" for state in "chswy"), "turn"]


@pytest.mark.parametrize(
    ("work", "shown"),
    [
        ("thread 'a+b' (50%)", "thread 'a+b' (50%)"),
        ("two\nlines\0 caf\udce9", "two\nlines\0 caf?"),
        ("thread " + "x" * 10**6, r"thread x{30,}\.\.\."),
        ("模型" * 40, r"(模型)+模?\.\.\."),
        (" @PREFIX/L/1/kept/1/1/1/", r" @\w+/L/1/kept.*"),
    ],
    ids=["punctuation", "not text", "long", "wide", "like a name"],
)
def test_what_a_worker_waits_for_fits_and_leaves_the_label_readable(monkeypatch, work, shown):
    suffix = uuid4().hex[:6]
    monkeypatch.setenv("_TFALLOC_REGISTRY", suffix)
    text = work.replace("PREFIX", f"tfalloc1{suffix}")
    posting = Posting(Label(4_194_304, "kept", 4_194_303, waiting_for=text))
    (label,), _ = read()
    table = Path("/proc/net/unix").read_text("latin-1")
    posting.withdraw()
    assert label.waiting_for == shown or re.fullmatch(shown, label.waiting_for)
    # This is how the first release reads labels.
    older = re.findall(rf" @tfalloc1{suffix}/L/(\d+)/(\w+)/(\d+)/(\d+)/(\d+)/", table)
    assert older == [("4194304", "kept", "4194303", "0", "0")]
