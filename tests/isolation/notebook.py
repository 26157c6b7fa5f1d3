"""A kernel and its workers as bare processes, so that tests of values need no Jupyter.

One server imports the modules that it is given, and forks each process from itself. The kernel
comes from a server without TensorFlow, unless a test wants it to have TensorFlow loaded.
"""

import ast
import contextlib
import gc
import io
import itertools
import linecache
import os
import signal
import socket
import subprocess
import sys
import textwrap
import traceback
import types
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from tests.support.kernels import environment
from tfalloc_magic.isolation.values.payload import Payload


class Channel:
    """Carries (message, payload), with the payload's descriptors."""

    def __init__(self, fd):
        self.connection = Connection(fd)
        self.socket = socket.socket(fileno=os.dup(fd))

    def put(self, message, payload=None):
        self.connection.send((message, payload and payload.header))
        socket.send_fds(self.socket, [b"."], payload.fds if payload else [])
        if payload:
            payload.close()

    def get(self):
        message, header = self.connection.recv()
        fds = socket.recv_fds(self.socket, 1, 64)[1]
        return message, None if header is None else Payload(header, fds)

    def close(self):
        self.connection.close()
        self.socket.close()


class Server:
    """A process that imports some modules once, and forks kernels and workers from itself.

    Unless it `is_watched`, its kernels are as real ones are before their first use of isolation.
    """

    def __init__(self, *imports, python=sys.executable, is_watched=True):
        self.socket, theirs = socket.socketpair()
        arguments = theirs.fileno(), imports, is_watched
        source = f"__import__('importlib').import_module({__name__!r}).serve{arguments}"
        quiet = {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3", "MPLBACKEND": "agg"}
        self.process = subprocess.Popen(
            [python, "-c", source], pass_fds=[theirs.fileno()], env=environment(quiet)
        )
        theirs.close()

    def fork(self):
        ours, theirs = socket.socketpair()
        socket.send_fds(self.socket, [b"."], [theirs.fileno()])
        theirs.close()
        return Process(Channel(ours.detach()))

    def close(self):
        self.socket.close()
        self.process.wait()


def serve(fd, imports, is_watched):
    """Runs a server: forks an agent for each socket that arrives."""
    gc.disable()  # As in a template, since collections would only slow the imports.
    for name in (
        *imports,
        "tfalloc_magic.isolation.transfer.link",
        "tfalloc_magic.isolation.transfer.calls",
    ):
        __import__(name)
    from tfalloc_magic.isolation.frameworks import lifecycle
    from tfalloc_magic.isolation.state import baseline

    lifecycle.prepare_template()
    if is_watched:
        baseline.begin_as_imported()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = socket.socket(fileno=fd)
    while fds := socket.recv_fds(server, 1, 1)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            server.close()
            with contextlib.suppress(EOFError, OSError):
                Agent().serve(Channel(fds[0]))
            os._exit(0)
        os.close(fds[0])


class Agent:
    """The inside of a kernel or of a worker."""

    def __init__(self):
        self.former_main = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        self.namespace = vars(sys.modules["__main__"])
        self.cells = itertools.count()

    def serve(self, channel):
        while True:
            (method, arguments), self.payload = channel.get()
            self.reply = None
            try:
                answer = True, getattr(self, method)(*arguments)
            except BaseException:
                answer = False, traceback.format_exc()
            channel.put(answer, self.reply)

    def run(self, source):
        name = f"<cell {os.getpid()}-{next(self.cells)}>"
        linecache.cache[name] = len(source), None, source.splitlines(True), name
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(source, name, "exec"), self.namespace)
        return output.getvalue()

    def enter(self, folder):
        os.chdir(folder)
        sys.path.insert(0, folder)

    def open_link(self, in_worker):
        from tfalloc_magic.isolation.transfer.link import KernelLink
        from tfalloc_magic.isolation.transfer.worker_link import WorkerLink

        self.link = (WorkerLink if in_worker else KernelLink)(self.namespace)

    def send_inputs(self, method, source, extra):
        self.reply, notices = getattr(self.link, method)(source, extra)
        return notices

    def send_outputs(self, method, only):
        self.reply = getattr(self.link, method)(only)

    def losses(self, sources):
        return self.link.losses(sources)

    def receive(self):
        return self.link.receive(self.payload)

    def pack_call(self, expression):
        from tfalloc_magic.isolation.transfer import calls

        self.function, args, kwargs = eval(expression, self.namespace)
        self.reply, notices = calls.pack_call(self.function, args, kwargs)
        return notices

    def answer_call(self):
        from tfalloc_magic.isolation.transfer import calls

        function, args, kwargs = calls.unpack_call(self.payload)
        try:
            self.reply = calls.Outcome(function(*args, **kwargs)).pack()
        except Exception as error:
            self.reply = calls.Outcome(calls.describe_error(error)).pack()
            return False
        return True

    def take_answer(self, succeeded):
        from tfalloc_magic.isolation.transfer import calls
        from tfalloc_magic.isolation.values.buffers import unpack

        if not succeeded:
            self.namespace["error"] = calls.unpack_error(unpack(self.payload), self.function)
            return []
        self.namespace["result"], notices = calls.unpack_result(unpack(self.payload), self.function)
        return notices


class Failed(AssertionError):
    """The code raised. The message is its traceback."""


class Process:
    """The test's handle on an agent. `payload` is what its last call sent back."""

    def __init__(self, channel):
        self.channel = channel

    def call(self, method, *arguments, payload=None):
        self.channel.put((method, arguments), payload)
        (succeeded, answer), self.payload = self.channel.get()
        if not succeeded:
            raise Failed(answer)
        return answer

    def run(self, source):
        return self.call("run", textwrap.dedent(source))

    def close(self):
        self.channel.close()


@dataclass
class Trip:
    """One isolated cell: what it printed, its notices, and the bytes that went each way."""

    stdout: str = ""
    notices: list = field(default_factory=list)
    sent: int = 0
    returned: int = 0


class Notebook:
    """A kernel, and the worker that its isolated cells run in."""

    def __init__(self, kernels, workers, folder):
        self.workers, self.folder = workers, str(folder)
        self.kernel = kernels.fork()
        self.kernel.call("enter", self.folder)
        self.worker = None

    def run(self, source):
        """An ordinary cell. Returns what it printed."""
        return self.kernel.run(source)

    def eval(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))"))

    def isolated(self, source, keep=False, only=None, park=True, extra=(), send="inputs"):
        """Runs a cell in a worker. `send` names the link's method; `park` brings values back."""
        source, trip = textwrap.dedent(source), Trip()
        if self.worker is None:
            self.worker = self.workers.fork()
            self.worker.call("enter", self.folder)
            self.worker.call("open_link", True)
            self.kernel.call("open_link", False)
        trip.notices += self.kernel.call("send_inputs", f"send_{send}", source, extra)
        trip.sent = self.kernel.payload.size
        trip.notices += self.worker.call("receive", payload=self.kernel.payload)
        try:
            trip.stdout = self.worker.run(source)
        finally:
            if park:
                self.bring_back(trip, keep, only)
        return trip

    def bring_back(self, trip=None, keep=False, only=None):
        """Brings the worker's values to the kernel, and ends the worker unless `keep`."""
        trip = trip or Trip()
        self.worker.call("send_outputs", "send_changes" if keep else "send_final", only)
        trip.returned = self.worker.payload.size
        trip.notices += self.kernel.call("receive", payload=self.worker.payload)
        if not keep:
            self.worker.close()
            self.worker = None
        return trip

    def quiet(self, source, **options):
        """An isolated cell that gives no notice. Returns what it printed."""
        trip = self.isolated(source, **options)
        assert trip.notices == [], trip.notices
        return trip.stdout

    def call(self, expression):
        """Runs `(function, args, kwargs)` in a worker. Binds `result` or `error`."""
        notices = self.kernel.call("pack_call", expression)
        with contextlib.closing(self.workers.fork()) as worker:
            worker.call("enter", self.folder)
            succeeded = worker.call("answer_call", payload=self.kernel.payload)
            return notices + self.kernel.call("take_answer", succeeded, payload=worker.payload)

    def close(self):
        self.kernel.close()
        if self.worker:
            self.worker.close()
