import errno
import os
import subprocess
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.kernels import wait_until
from tests.support.scripts import run, start
from tfalloc_magic.errors import SettingsError
from tfalloc_magic.system import logs
from tfalloc_magic.system.logs import MAX_LINE, LogFile, Tail

pytestmark = pytest.mark.core


def numbered(first, end):
    return b"".join(b"%d\n" % number for number in range(first, end))


def log(path, tail, *chunks):
    """Returns the warnings."""
    warnings = []
    file = LogFile(path, tail, warnings.append)
    for chunk in chunks:
        file.write(chunk)
    file.close()
    return warnings


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.log"


@pytest.fixture
def unbatched(monkeypatch):
    monkeypatch.setattr(logs, "_BATCH", 0)
    monkeypatch.setattr(logs, "_REDRAW", 0)


def test_an_endless_line_is_bounded(path):
    chunks = [("é" * 10_000).encode()] * 500 + [b"end"]
    tracemalloc.start()
    try:
        log(path, 10, *chunks)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert path.stat().st_size <= MAX_LINE + 1
    assert path.read_text().startswith("[...] é") and path.read_text().endswith("éend\n")


def test_with_no_tail_nothing_is_cut(path):
    data = numbered(0, 50_000) + b"x" * 100_000 + b"\n"
    log(path, None, data[:777], data[777:])
    assert path.read_bytes() == data


def test_the_file_stays_within_its_slack_and_ends_exact(path, unbatched):
    file = LogFile(path, 100, pytest.fail)
    for number in range(500):
        file.write(b"\r10%")
        file.write(b"\r%d\n" % number)
        assert min(number + 1, 100) <= len(path.read_bytes().splitlines()) <= 110
    file.close()
    assert path.read_bytes() == numbered(400, 500)
    assert [entry.name for entry in path.parent.glob("[!.]*")] == ["train.log"]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab\n\r", max_size=12).map(str.encode)), st.integers(1, 25))
def test_the_file_agrees_with_tail(tmp_path_factory, chunks, lines):
    path, tail = tmp_path_factory.mktemp("log") / "log", Tail(lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "_BATCH", 0)
        patch.setattr(logs, "_REDRAW", 0)
        log(path, lines, *chunks)
    tail.write(b"".join(chunks))
    assert path.read_bytes().decode().split("\n")[:-1] == tail.text().splitlines()


def test_lines_and_bars_arrive_without_further_writes(path):
    file = LogFile(path, 10, pytest.fail)
    for chunk in (b"a\n", b"b\n", b"\r1%", b"\r2%"):
        file.write(chunk)
    wait_until(lambda: path.read_bytes().startswith(b"a\nb\n") and path.read_bytes()[-2:] == b"2%")
    file.close()
    assert path.read_bytes() == b"a\nb\n2%\n"


def test_tail_dash_f_follows_it(path):
    file = LogFile(path, 5, pytest.fail)
    command = ["timeout", "60", "tail", "-F", "-s", "0.05", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as follower:
        try:
            for number in range(0, 30, 3):
                file.write(numbered(number, number + 3))
                assert b"%d\n" % (number + 2) in follower.stdout
        finally:
            follower.terminate()
            file.close()


@pytest.mark.parametrize("burst", [99, 100, 101, 5000])
def test_a_burst_leaves_no_gap_below_older_lines(path, unbatched, burst):
    file = LogFile(path, 100, pytest.fail)
    file.write(numbered(0, 3))
    file.write(numbered(3, 3 + burst))
    content = path.read_bytes()
    file.close()
    first = int(content.split()[0])
    assert content == numbered(first, 3 + burst) and content.count(b"\n") >= 100


def test_a_pipe_gets_every_line_of_a_burst(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        log(pipe, 10, numbered(0, 500))
        assert reader.read() == numbered(0, 500)


def test_it_is_valid_at_any_moment_and_after_a_kill(path):
    source = f"""
import itertools
from tfalloc_magic.system.logs import LogFile
file = LogFile({str(path)!r}, 1000, print)
for number in itertools.count():
    file.write(b"%d\\n" % number)
"""
    with start(["-c", source]) as writer:
        try:
            wait_until(
                lambda: path.exists() and int(([b"0", *path.read_bytes().split()])[-1]) > 5000
            )
            seen = set()
            while len(seen) < 20 and writer.poll() is None:  # Read on while it is rewritten.
                seen.add(path.read_bytes())
            assert writer.poll() is None
        finally:
            writer.kill()
    for content in [*seen, path.read_bytes()]:
        first, count = int(content.split()[0]), content.count(b"\n")
        assert 1000 <= count <= 1100 and content.startswith(numbered(first, first + count))


@pytest.mark.parametrize("attributes", [True, False])
def test_our_own_log_is_continued(path, monkeypatch, attributes):
    def unsupported(*arguments):
        raise OSError(errno.ENOTSUP, "as on NFS")

    if not attributes:
        monkeypatch.setattr(os, "setxattr", unsupported)
    assert log(path, None, numbered(0, 500)) + log(path, 10, numbered(500, 504)) == []
    assert log(path, 10, numbered(504, 506)) == []
    assert path.read_bytes() == numbered(496, 506)


@pytest.mark.parametrize("once_ours", [False, True])
def test_another_file_is_kept_whole_before_it_is_cut(path, once_ours):
    if once_ours:
        log(path, 10, b"ours\n")
    path.write_bytes(numbered(0, 50))
    path.chmod(0o640)
    (warning,) = log(path, 10, b"50\n")
    assert "train.log.old" in warning
    assert path.with_name("train.log.old").read_bytes() == numbered(0, 50)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (numbered(41, 51), 0o640)


def test_a_last_line_without_a_newline_is_not_lost(path):
    path.write_bytes(b"notes")
    assert log(path, 10, b"a\n") == [] and path.read_bytes() == b"notes\na\n"


def test_two_writers_and_a_removal(path, unbatched):
    first, second = (LogFile(path, 10, pytest.fail) for _ in range(2))
    path.unlink()
    for number in range(40):
        (first, second)[number % 2].write(b"%d\n" % number)
    first.close()
    second.close()
    assert path.read_bytes() == numbered(30, 40)


def test_a_link_is_followed_and_a_folder_is_made(tmp_path):
    (tmp_path / "link").symlink_to("real")
    log(tmp_path / "link", 2, numbered(0, 5))
    log(tmp_path / "new" / "log", 2, numbered(0, 5))
    assert (tmp_path / "real").read_bytes() == (tmp_path / "new/log").read_bytes() == b"3\n4\n"


def test_what_cannot_be_a_log_is_refused(path):
    path.write_bytes(b"PK\0\0weights")
    for wrong in (path, path.parent, path / "below"):
        with pytest.raises(SettingsError, match="Choose another"):
            LogFile(wrong, 10, pytest.fail)
    assert path.read_bytes() == b"PK\0\0weights"


def test_a_full_disk_warns_once_and_the_log_resumes(path):
    (warning,) = log("/dev/full", 10, b"a\n", b"b\n")
    assert "No space left" in warning
    source = f"""
        import resource, threading
        from tfalloc_magic.system.logs import LogFile
        warned = threading.Event()
        file = LogFile({str(path)!r}, None, lambda text: (tell(text), warned.set()))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5, limits[1]))
        file.write(b"first line\\n")
        warned.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        file.write(b"second\\n")
        file.close()
    """
    assert len(run(source).told) == 1
    assert path.read_bytes() == b"first line\nsecond\n"
