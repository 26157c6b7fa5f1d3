"""An administrator's defaults, from files and the variable, and how a user takes them back."""

import sys

import pytest

from tests.support.kernels import WITHOUT_TENSORFLOW
from tests.support.scripts import command
from tfalloc_magic.shares import defaults


def write(prefix, content):
    (prefix / "etc").mkdir(parents=True, exist_ok=True)
    (prefix / "etc/tfalloc.conf").write_bytes(content)
    return prefix / "etc/tfalloc.conf"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads the defaults of a system and an environment under `tmp_path`."""
    monkeypatch.setattr(defaults, "SYSTEM_PREFIX", str(tmp_path / "system"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    yield lambda: defaults.read(afresh=True)
    monkeypatch.undo()
    defaults.read(afresh=True)


def test_the_nearer_source_wins_and_is_named(read, tmp_path, monkeypatch):
    system = write(tmp_path / "system", b"gpu=auto frac=0.25\nthreads=4\ntail=9\nsuspend=5m")
    own = write(tmp_path, b"mem=2GB threads=8")
    monkeypatch.setenv("TFALLOC_DEFAULTS", "threads=2 tail=off")
    assert read().settings.settled().words() == "gpu=auto mem=2GiB threads=2 suspend=5m"
    assert set(read().describe().split("; ")) == {
        f"gpu=auto suspend=5m ({system})",
        "threads=2 tail=off (TFALLOC_DEFAULTS)",
        f"mem=2GiB ({own})",
    }


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf# Bob's, caf\xe9 \\\r\n\r\nfrac = 2  # twice\r\n  \r\nunified\r\n",
        b"%tfalloc frac=2 \\\r\n  unified=on",
        b"frac=1\rfrac=2\runified=on",
    ],
)
def test_how_a_file_is_saved_changes_nothing(read, tmp_path, content):
    write(tmp_path, content)
    assert (read().settings.words(), read().faults) == ("frac=2 unified=on", [])


@pytest.mark.parametrize(
    "line", ["mem=8", "frac=1.5", "mem=1MB", "path=/no/such", "logfile=/", "tail='5", "\0"]
)
def test_a_fault_costs_only_its_line(read, tmp_path, line):
    file = write(tmp_path, f"# Ours\nmem=4GB\n\n{line}\nsuspend=5m".encode())
    [fault] = read().faults
    assert fault.startswith(f"In {file}, line 4: ")
    assert read().settings.words() == "mem=4GiB suspend=5m"


def test_a_file_that_cannot_be_read_is_named(read, tmp_path):
    (tmp_path / "etc/tfalloc.conf").mkdir(parents=True)
    assert read().faults == [f"In {tmp_path}/etc/tfalloc.conf: Is a directory. It is ignored."]


def test_a_kernel_follows_the_file_and_its_user_can_take_it_back(new_machine, new_kernel, tmp_path):
    write(tmp_path, b"gpu=0 mem=2GB\nsuspend=2 minuts\nlogfile=all.log tail=1")
    kernel = new_kernel(env=new_machine().env | WITHOUT_TENSORFLOW, load=False)
    start_up = f"import sys; sys.prefix = '{tmp_path}'\n%load_ext tfalloc_magic"
    kernel.finish(kernel.start(start_up, silent=True))
    told = [kernel.ok("pass").stderr.count("conf, line 2: suspend=2 minuts") for _ in range(2)]
    assert told == [1, 0]
    both = "print(1); print(2)"
    assert kernel.isolated(both, "logfile=off tail=none").stdout == "1\n2\n"
    kernel.ok("import tfalloc_magic; tfalloc_magic.isolated(logfile='off')(int)()")
    assert not list(tmp_path.glob("*.log")) and not (tmp_path / "off").exists()
    write(tmp_path, b"gpu=1 mem=3GB")  # A running kernel keeps what it started with.
    assert "GPU 0" in kernel.isolated(both).text and (tmp_path / "all.log").read_text() == "2\n"
    assert "no cap" in kernel.ok("%tfalloc mem=off tail=off threads=off").stdout
    assert "Settings: mem=off tail=off\n" in kernel.ok("%tfalloc").stdout
    assert kernel.isolated(both).stdout == "1\n2\n"
    assert "reset to gpu=1 mem=3GiB." in kernel.ok("%tfalloc reset").stdout


def test_a_command_takes_defaults_back_and_hides_their_gpu_from_its_own(new_machine, tmp_path):
    env = new_machine(TFALLOC_DEFAULTS="gpu=1 mem=2GB logfile=all.log").env
    off = ["mem=off", "logfile=off", "--"]
    inner = [sys.executable, "-m", "tfalloc_magic", "run", *off, "true"]
    output = command("run", *off, "env", *inner, env=env, cwd=tmp_path)
    assert output.stderr.count("tfalloc: GPU 1 (") == output.stderr.count("no cap") == 2
    assert not list(tmp_path.iterdir())
