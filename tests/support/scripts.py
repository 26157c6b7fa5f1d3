"""Scripts in real processes: fresh ones, and forks of one that has imported TensorFlow."""

import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.support.kernels import environment, wait_until

PRELUDE = """
import json, os, sys
from tfalloc_magic.shares import memory
from tfalloc_magic.settings import parse
from tfalloc_magic.shares.process import Layer, this_process

memory.register()

def tfalloc(line):
    return str(this_process.apply(Layer("user", parse(line)), lambda text: print(text, flush=True)))

def reset():
    return str(this_process.apply(Layer("reset")))

def apply_defaults():
    assert not this_process.apply(Layer("defaults")).notices

def start_as_worker(plan, settings):
    this_process.apply(Layer("kernel", settings, plan))

def tell(value):
    print("TOLD", json.dumps(value), flush=True)

def footprint(managed=False):
    "MiB by GPU, from the simulated driver's files."
    held, folder = {}, os.environ["GPUSIM_DIR"]
    for name in os.listdir(folder):
        if name.startswith(f"{os.getpid()}."):
            _, context, device, paged = map(int, open(f"{folder}/{name}").read().split())
            if context:
                held[name.split(".")[1]] = (paged if managed else context + device) >> 20
    return held

kept = []

def take(mib, device="GPU:0"):
    import tensorflow as tf
    with tf.device(device):
        kept.append(tf.raw_ops.Empty(shape=[mib, 1 << 20], dtype=tf.uint8, init=False))

def fill(device="GPU:0", step=64):
    import tensorflow as tf
    try:
        while True:
            take(step, device)
    except tf.errors.ResourceExhaustedError:
        return footprint()
"""

_FORKER = """
import json, os, signal, sys, traceback
import tensorflow as tf
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    folder, variables, source = json.loads(line)
    if os.fork():
        continue
    signal.alarm(200)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.chdir(folder)
    os.dup2(os.open("stdout", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
    if not (pid := os.fork()):
        signal.alarm(200)
        for name, value in variables.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        try:
            exec(source, {"tf": tf})
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        sys.stdout.flush()
        os._exit(0)
    with open("draft", "w") as file:
        file.write(str(os.waitpid(pid, 0)[1]))
    os.rename("draft", "status")
    os._exit(0)
"""


@dataclass
class Output:
    """What a finished script wrote."""

    stdout: str
    stderr: str

    @property
    def told(self):
        """The values that the script gave to `tell`."""
        lines = self.stdout.splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith("TOLD ")]

    @property
    def notices(self):
        """The lines that tfalloc_magic itself wrote to stderr."""
        return [line for line in self.stderr.splitlines() if line.startswith("tfalloc: ")]


def script(source):
    """Returns the source after PRELUDE, which has the helpers that scripts use."""
    return PRELUDE + textwrap.dedent(source)


def start(arguments, env=None, **options):
    """Starts Python with these arguments. Use it in a `with`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment({"TF_CPP_MIN_LOG_LEVEL": None, "PYTHONUNBUFFERED": None, **(env or {})}),
        text=True,
        **pipes | options,
    )


def complete(arguments, env=None, status=0, **options):
    """Runs Python to its end, checks the exit status, and returns the output."""
    with start(arguments, env, **options) as process:
        try:
            output = Output(*process.communicate(timeout=200))
        finally:
            process.kill()
    assert process.returncode == status, output
    return output


def run(source, env=None, **options):
    """Runs the source after PRELUDE in a new interpreter."""
    return complete(["-c", script(source)], env, **options)


def command(*arguments, env=None, **options):
    """Runs the tfalloc command."""
    return complete(["-m", "tfalloc_magic", *arguments], env, **options)


class Forker:
    """Runs each source after PRELUDE in a process where `tf` is imported and has done nothing."""

    def __init__(self, env, new_folder):
        self._new_folder = new_folder
        env = {**env, "TF_CPP_MIN_LOG_LEVEL": "1"}
        self._server = start(["-c", _FORKER], env, stdout=None, stderr=None)

    def start(self, source, env):
        """Starts the source, and returns what waits for the output."""
        folder = Path(self._new_folder())
        print(json.dumps([str(folder), env, script(source)]), file=self._server.stdin, flush=True)

        def finish():
            wait_until((folder / "status").exists, 220)
            output = Output((folder / "stdout").read_text(), (folder / "stderr").read_text())
            assert (folder / "status").read_text() == "0", output.stdout + output.stderr
            return output

        return finish

    def run(self, source, env):
        return self.start(source, env)()

    def close(self):
        self._server.stdin.close()
        self._server.wait()
