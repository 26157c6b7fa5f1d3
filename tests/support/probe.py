"""Takes snapshots in a process of its own, which sees a simulated machine's driver."""

import pickle
import subprocess
import sys

from tests.support.kernels import environment

SOURCE = """
import os, pickle, sys
from tfalloc_magic.gpus.sampler import cards, memory_of, snapshot
while line := sys.stdin.readline():
    pickle.dump(eval(line), sys.stdout.buffer)
    sys.stdout.flush()
"""


class Probe(subprocess.Popen):
    """A process that has imported the sampler, and evaluates what it is sent."""

    def __init__(self, env, python=sys.executable):
        super().__init__(
            [python, "-c", SOURCE],
            env=environment(env),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def eval(self, expression):
        """Returns the value of a one-line expression."""
        self.stdin.write(f"{expression}\n".encode())
        self.stdin.flush()
        return pickle.load(self.stdout)

    def run(self, source):
        """Runs statements, whose names stay for later calls."""
        self.eval(f"exec({source!r}, globals())")

    def snapshot(self):
        return self.eval("snapshot()")
