"""Machines that are short of something, and other users."""

import os
import shlex
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.kernels import CPU_ONLY, ROOT, WITHOUT_TENSORFLOW, isolated, wait_until
from tests.support.needs import need
from tests.support.processes import descriptors_like_ours, helpers

NOBODY = 65534
ROUND_TRIP = "import tensorflow as tf\nback = tf.constant(sent) * 2"


def check_round_trip(kernel):
    kernel.ok("import numpy as np\nsent = np.ones(4 << 20, 'float32')")
    kernel.isolated(ROUND_TRIP)
    assert kernel.eval("float(back.sum())") == 8 << 20


def in_own_mounts(folder, setup, then=""):
    """Returns an interpreter that first runs `setup` where mounts are its own."""
    probe = ["unshare", "--mount", "mount", "-t", "tmpfs", "none", folder]
    need(
        shutil.which("unshare") and subprocess.run(probe, capture_output=True).returncode == 0,
        "mounting needs root",
    )
    inner = f'set -e; {setup}; exec {then} {shlex.quote(sys.executable)} "$@"'
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nexec unshare --mount sh -c {shlex.quote(inner)} sh "$@"\n')
    python.chmod(0o755)
    return python


def test_a_full_and_long_tmpdir_a_tiny_shm_and_a_read_only_folder(new_kernel, tmp_path):
    full, read_only = tmp_path / ("t" * 200), tmp_path / "read-only"
    full.mkdir(), read_only.mkdir()
    python = in_own_mounts(
        tmp_path,
        f"mount -t tmpfs -o size=64k none /dev/shm; mount -t tmpfs -o size=64k none {full}; "
        f"mount -t tmpfs -o ro none {read_only}; cd {read_only}",
    )
    kernel = new_kernel(python=python, env={"TMPDIR": full, "XDG_CACHE_HOME": full}, load=False)
    error = kernel.fails(
        f"open({str(full / 'filler')!r}, 'wb', 0).writelines([bytes(1 << 16)] * 9)"
    )
    assert "No space left" in error.error
    kernel.ok("%load_ext tfalloc_magic")
    check_round_trip(kernel)
    result = kernel.isolated("print('x' * 9999); done = 1", f"logfile={full}/train.log")
    assert "train.log" in result.stderr and kernel.eval("done") == 1


def test_a_deleted_working_folder(kernel, tmp_path):
    before = kernel.eval("__import__('os').getcwd()")
    kernel.ok(f"import os; os.chdir({str(tmp_path)!r})")
    tmp_path.rmdir()
    try:
        check_round_trip(kernel)
        assert "FileNotFoundError" in kernel.fails(isolated("os.getcwd()")).error
    finally:
        kernel.ok(f"os.chdir({before!r})")


def test_too_few_descriptors_is_an_error_that_loses_nothing(kernel):
    check_round_trip(kernel)
    process = psutil.Process(kernel.pid)
    limits, in_use = process.rlimit(psutil.RLIMIT_NOFILE), process.num_fds()
    outcomes, ours = set(), descriptors_like_ours(kernel.pid)
    try:
        for room in range(1, 20):
            kernel.ok("back = None")
            process.rlimit(psutil.RLIMIT_NOFILE, (in_use + room - 4, limits[1]))
            result = kernel.run(isolated(ROUND_TRIP))
            process.rlimit(psutil.RLIMIT_NOFILE, limits)
            outcomes.add(result.reply["status"])
            assert not result.error or "ulimit -n" in result.error, result.error
            assert kernel.eval("back is None") == bool(result.error)
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert outcomes == {"ok", "error"}
    check_round_trip(kernel)
    wait_until(lambda: descriptors_like_ours(kernel.pid) <= ours)


def test_a_stalled_reader_slows_the_worker_and_loses_nothing(kernel):
    cell = kernel.start(isolated("for n in range(300_000): print(n)\ndisplay('end')"))
    kernel.read_until(cell, lambda r: r.stdout)
    os.kill(kernel.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: all(w.status() == "sleeping" for w in helpers(kernel.pid).workers))
    finally:
        os.kill(kernel.pid, signal.SIGCONT)
    assert kernel.finish(cell).stdout == "".join(f"{n}\n" for n in range(300_000))


def as_user(uid):
    """Returns the start of a command for a user who can read the interpreter and the checkout."""
    need(os.geteuid() == 0 and shutil.which("setpriv"), "changing user needs root and setpriv")
    may_read = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *may_read]


def test_a_user_other_than_root(tmp_path):
    """The user can write nowhere."""
    source = (
        "import os, numpy\nfrom tfalloc_magic import isolated\n"
        "def work(x):\n    import tensorflow as tf\n    return os.getuid(), int(tf.reduce_sum(x))\n"
        "print(isolated(nproc='max')(work)(numpy.ones(1 << 20)))"
    )
    env = {"PYTHONPATH": str(ROOT), "HOME": "/nonexistent", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([*as_user(NOBODY), sys.executable, "-c", source], env=env)
    assert output.decode() == f"({NOBODY}, {1 << 20})\n"


USE_UP_THREADS = """
import os, resource, signal, time
from IPython import InteractiveShell
resource.setrlimit(resource.RLIMIT_NPROC, (60, 60))
shell = InteractiveShell.instance()
def run(cell): shell.run_cell(cell).raise_error()
run("%load_ext tfalloc_magic")
run('''%%tf_isolated keep idle=0.1s
import contextlib, os, signal, threading
pid, started, go = os.getpid(), 0, threading.Event()
signal.signal(signal.SIGUSR2, lambda *_: go.set())
with contextlib.suppress(RuntimeError):
    while started < 100:
        threading.Thread(target=go.wait).start()
        started += 1
''')
pid = shell.user_ns["pid"]
os.kill(pid, signal.SIGUSR2)
while os.path.exists(f"/proc/{pid}"): time.sleep(0.02)
run("print('released after', 0 < started < 60)")
"""


def test_the_idle_release_comes_after_a_cell_has_used_up_the_threads(tmp_path):
    """Root ignores `ulimit -u`, and it counts all of a user's threads, so this user is unused."""
    tmp_path.chmod(0o777)
    env = {"HOME": str(tmp_path), **CPU_ONLY, **WITHOUT_TENSORFLOW}
    command = [*as_user(NOBODY - 1), sys.executable, "-c", USE_UP_THREADS]
    assert b"released after True" in subprocess.check_output(command, env=env, timeout=100)


def answer_to(user, address):
    """Returns what this user's process gets when it asks the kernel what a release would cost."""
    code = f"""if True:
        import contextlib, os, socket
        os.seteuid({user})
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect({address.replace("@", chr(0), 1)!r})
            with contextlib.suppress(ConnectionError):
                connection.sendall(b"release\\n")
                os.write(1, connection.recv(1000))
    """
    return subprocess.check_output([sys.executable, "-c", code])


def test_another_user_gets_no_answer_and_has_nothing_to_open(kernel):
    need(os.geteuid() == 0, "changing user needs root")
    kernel.ok("import numpy as np\nsecret = np.ones(1 << 20)")
    pid = int(kernel.isolated("secret.sum(); __import__('os').getpid()", "keep").value)
    for process in helpers(kernel.pid).all:
        assert process.net_connections("inet") == []
        assert all(c.laddr == "" or "tfalloc" in c.laddr for c in process.net_connections("unix"))
    # The registry's entries have names, but only the kernel's socket for the sidebar listens.
    with open("/proc/net/unix", errors="replace") as table:
        rows = [line.split() for line in table if "@tfalloc" in line]
    listening = [row[-1] for row in rows if row[3] != "00000000"]
    assert all("/Q/" in name for name in listening)
    (address,) = (name for name in listening if name.endswith(f"/Q/{kernel.pid}"))
    assert answer_to(os.geteuid(), address).startswith(b"[")
    assert answer_to(NOBODY, address) == b""
    for target in ("fd", "map_files", "mem"):
        reader = ["ls" if target != "mem" else "cat", f"/proc/{pid}/{target}"]
        refused = subprocess.run(reader, user=NOBODY, capture_output=True, env={"PATH": os.defpath})
        assert b"Permission denied" in refused.stderr


@pytest.mark.parametrize("mode", [0o700, 0o777])
def test_the_compilation_cache_is_used_only_if_it_is_private(kernel, tmp_path, mode):
    (tmp_path / "tfalloc" / "xla").mkdir(parents=True)
    (tmp_path / "tfalloc" / "xla").chmod(mode)
    kernel.ok(
        f"import os; e = os.environ\nhome, e['XDG_CACHE_HOME'] = e['XDG_CACHE_HOME'], '{tmp_path}'"
    )
    try:
        flags = kernel.isolated("print(os.environ.get('TF_XLA_FLAGS'))").stdout
    finally:
        kernel.ok("os.environ['XDG_CACHE_HOME'] = home")
    assert (str(tmp_path) in flags) == (mode == 0o700)
    assert not kernel.eval("'TF_XLA_FLAGS' in os.environ")
