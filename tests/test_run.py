import os
import signal
import subprocess
import sys
import venv
from contextlib import ExitStack

import pexpect
import psutil
import pytest

from tests.gpusim.driver import hold, holder, uuid
from tests.support.kernels import environment, wait_until
from tests.support.scripts import command, run, script, start

RUN = ["-m", "tfalloc_magic", "run"]
MODES = pytest.mark.parametrize("mode", ["threads=1", "tail=5"], ids=["exec", "watched"])
CAP = "from tfalloc_magic.shares.process import this_process as p; print(p.plan.share >> 20)"


def reservations(machine):
    source = """
        from tfalloc_magic.gpus import registry
        tell([(r.pid, r.size >> 20) for r in registry.read(registry.Reservation)])
    """
    return run(source, machine.env).told[0]


@pytest.mark.core
def test_an_unmodified_script_is_capped(new_machine, tmp_path):
    (tmp_path / "train.py").write_text(
        script("""
        import tensorflow as tf
        tell(footprint())
        tf.test.gpu_device_name()
        take(2)
        tell([footprint(), __name__, sys.argv])
        sys.exit(3)
        """)
    )
    words = ["--gpu", "1", "growth=off", "--", "train.py", "--", "a b", "-h"]
    machine = new_machine(TFALLOC_DEFAULTS="mem=2GB keep")
    output = command("run", *words, env=machine.env, cwd=tmp_path, status=3)
    assert output.told == [{}, [{"1": 500 + 1280}, "__main__", ["train.py", "--", "a b", "-h"]]]
    assert output.stderr.startswith("tfalloc: GPU 1 ") and output.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "words",
    [["--", "-m", "job"], ["job.py"], ["--", "python", "-u", "job.py"], ["--", "./tool"]],
    ids=" ".join,
)
def test_the_ways_to_name_python_code(new_machine, tmp_path, words):
    (tmp_path / "job.py").write_text(CAP)
    (tmp_path / "tool").write_text(f"#!{sys.executable}\n{CAP}")
    (tmp_path / "tool").chmod(0o755)
    assert command("run", "mem=2GB", *words, env=new_machine().env, cwd=tmp_path).stdout == "2048\n"


@MODES
def test_allocate_inside_a_script_adds_to_the_settings(new_machine, mode):
    source = f"from tfalloc_magic import allocate\nallocate(0)\n{CAP}"
    env = new_machine(TFALLOC_DEFAULTS="gpu=1").env
    assert command("run", "frac=0.75", mode, "--", "-c", source, env=env).stdout == "18432\n"


def test_another_environment_needs_nothing_installed(new_machine, tmp_path):
    venv.create(tmp_path / "env")
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (tmp_path / "site/tensorflow").mkdir(parents=True)
    (tmp_path / "site/tensorflow/__init__.py").touch()
    (tmp_path / "site/sitecustomize.py").write_text("print('customized')")
    found = "importlib.util.find_spec('tensorflow').origin"
    source = f"import sys, importlib.util; print(sys.prefix, {found})\n{CAP}"
    words = ["python=env", "path=site", "mem=2GB", "threads=2", "--", "-c", source]
    output = command("run", *words, env=new_machine().env, cwd=tmp_path)
    assert output.stdout.split() == [
        *(
            "customized",
            str(tmp_path / "env"),
            str(tmp_path / "site/tensorflow/__init__.py"),
            "2048",
        )
    ]
    assert not list(site.iterdir())


def test_another_command_gets_the_gpu_and_limits_but_no_cap(new_machine):
    env = new_machine().env
    show = 'echo "$CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS $(ulimit -u)"; yes | head -0'
    words = ["gpu=auto", "threads=3", "nproc=3999", "loglevel=off", "--", "bash", "-c", show]
    output = command("run", *words, env=env)
    assert (output.stdout, output.stderr) == (f"{uuid(1)} 3 3999\n", "")
    for words in (["echo", "ran"], ["python", "-I", "-c", "print('ran')"]):
        output = command("run", "frac=0.5", "--", *words, env=env, status=2)
        assert "frac=0.5 cannot be enforced" in output.stderr and not output.stdout


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["frac=50", "--", "true"], "frac=50%"),
        (["keep", "--", "true"], "does not take keep"),
        (["gpu=0"], "Name what to run"),
        (["--gpu", "0", "true"], "Put --"),
        (["--", "nothing.py"], "nothing.py was not found"),
        (["python=/nowhere", "--", "-V"], "no such file"),
    ],
)
def test_refusals(words, advice):
    stderr = command("run", *words, status=2).stderr
    assert advice in stderr and "Traceback" not in stderr


def test_help_lists_the_settings():
    assert "logfile" in command("run", "--help").stdout
    assert "doctor" in command().stdout


HANDLER = """
import os, signal, time
for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
    signal.signal(getattr(signal, name), lambda number, _: os.write(1, b"got %d\\n" % number))
print(os.getpid(), flush=True)
time.sleep(200)
"""


@MODES
def test_signals_are_passed_on_and_the_share_dies_with_the_job(new_machine, mode):
    machine = new_machine()
    with start([*RUN, "gpu=0", "mem=2GB", mode, "--", "-c", HANDLER], machine.env) as job:
        try:
            child = psutil.Process(int(job.stdout.readline()))
            for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):
                job.send_signal(number)
                assert job.stdout.readline() == f"got {number:d}\n"
            assert reservations(machine) == [[child.pid, 2048]]
        finally:
            job.kill()
        assert job.stdout.read() == ""
    assert reservations(machine) == []


def test_ctrl_c_reaches_a_watched_command_once():
    arguments = [*RUN, "tail=5", "--", "-c", HANDLER]
    with pexpect.spawn(sys.executable, arguments, env=environment(), timeout=60) as terminal:
        terminal.expect(r"\n\d+\r\n")
        terminal.sendintr()
        terminal.expect("got 2")
        terminal.kill(signal.SIGTERM)
        terminal.expect("got 15")
        assert b"got" not in terminal.before


@MODES
def test_a_death_by_signal_is_passed_on(mode):
    command("run", mode, "--", "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)


def test_timeout():
    assert "timeout" in command("run", "timeout=0.2", "--", "sleep", "100", status=124).stderr


def test_the_log_has_the_last_lines_of_a_killed_script(tmp_path):
    source = "import os\nfor n in range(5000): print(n)\nos.kill(os.getpid(), 9)"
    words = ["logfile=a.log", "tail=3", "--", "-c", source]
    output = command("run", *words, cwd=tmp_path, status=-9)
    assert (tmp_path / "a.log").read_text() == "4997\n4998\n4999\n"
    assert len(output.stdout.splitlines()) == 5000


def test_tail_bounds_output_that_goes_to_a_file(tmp_path):
    with open(tmp_path / "job.out", "w") as out:
        words = [
            "loglevel=off",
            "gpu=none",
            "tail=2",
            "--",
            "sh",
            "-c",
            "seq 9999; echo failed >&2",
        ]
        command("run", *words, stdout=out, stderr=subprocess.STDOUT)
    assert (tmp_path / "job.out").read_text().splitlines()[1:] == ["9999", "failed"]


def test_a_process_left_behind_does_not_hold_up_the_end():
    output = command("run", "tail=5", "--", "sh", "-c", "sleep 250 & echo $!")
    os.kill(int(output.stdout), signal.SIGKILL)


def test_a_job_waits_for_its_share(new_machine):
    machine = new_machine("16384")
    with (
        holder(machine, 12000) as other,
        start([*RUN, "frac=0.5", "wait=2m", "--", "-c", CAP], machine.env) as job,
    ):
        try:
            assert "Waiting up to 2 min for 8 GiB" in job.stderr.readline()
        finally:
            other.kill()
        wait_until(lambda: job.poll() is not None)
        assert (job.returncode, job.stdout.read()) == (0, "8192\n")


def test_six_jobs_of_three_tenths_all_finish_three_at_a_time(new_machine):
    machine = new_machine("16384")
    words = [*RUN, "frac=0.3", "wait=5m", "--", "-c", f"{hold(4000)}; input()"]
    with ExitStack() as stack:
        jobs = {
            job.pid: job
            for job in (stack.enter_context(start(words, machine.env)) for _ in range(6))
        }
        for job in jobs.values():
            stack.callback(job.kill)
        firsts = sorted(job.stderr.readline().split()[1] for job in jobs.values())
        assert firsts == ["GPU"] * 3 + ["Waiting"] * 3
        while jobs:
            wait_until(lambda: len(machine.usage(0)) == min(3, len(jobs)))
            job = jobs.pop(min(machine.usage(0)))
            print(file=job.stdin, flush=True)
            assert job.wait() == 0


@MODES
def test_a_failure_to_create_a_thread_gets_advice(mode):
    source = "import threading as t; t.stack_size(1 << 60); t.Thread().start()"
    stderr = command("run", mode, "--", "-c", source, status=1).stderr
    assert stderr.count("A thread could not be created") == 1
