"""A kernel with state on a simulated GPU."""

import psutil

from tests.gpusim.driver import blocking_call, faulting_call, hold, read, write
from tests.support.kernels import Kernel, Result, wait_until
from tests.support.probe import Probe
from tests.support.simulator import CHECKPOINTED

STATE = b"weights"
READ = read(len(STATE))
"""Reads the state through the driver alone, as compiled code does."""
CALLBACKS = """
import gc, os
def _xla_gc_callback(*_): pass
def _at_fork(): pass
gc.callbacks.append(_xla_gc_callback); os.register_at_fork(before=_at_fork)
"""
"""What JAX leaves in a process, and TensorFlow too if JAX is installed."""
# A function counts as a framework's if its module has a framework's name.
FRAMEWORK = f"""
framework = {{**globals(), "__name__": "keras.stand_in"}}
exec({f"def predict(): return {READ}"!r}, framework)
exec({CALLBACKS!r}, framework)
predict = framework.pop("predict"); del framework
"""
"""Defines `predict()`, which reads the state from within a framework's Python."""


COMPILED = {
    f"{name} call{', with the GIL' * gil}": f"{call(holding_gil=gil)} or {READ}"
    for name, call in {"blocking": blocking_call, "faulting": faulting_call}.items()
    for gil in (False, True)
}
"""Expressions for the state, in each way in which compiled code can get stuck in the driver."""


def posted(machine, kind, fields):
    """Returns these fields of each entry of a kind in the registry, which is named `e` there."""
    with Probe(machine.env) as probe:
        probe.run("from tfalloc_magic.gpus import registry")
        return sorted(probe.eval(f"[{fields} for e in registry.read(registry.{kind})]"))


def taking(mib):
    """Returns a cell that takes GPU memory, writes the state there, and defines `predict`."""
    return f"{hold(mib)}\n{write(STATE)}\n{FRAMEWORK}"


class Notebook(Kernel):
    def __init__(self, machine, cwd, env, **options):
        self.machine, self._comm_ids = machine, {}
        super().__init__(cwd, env={**machine.env, **env}, **options)

    def take(self, mib):
        return self.ok(taking(mib))

    @property
    def suspended(self):
        return self.machine.state(self.pid) == CHECKPOINTED

    def await_suspension(self):
        wait_until(lambda: self.suspended)

    def send_to_widget(self, widget, content):
        """Sends what a browser would to the widget in this variable. Returns the request."""
        content = {"comm_id": self._comm_ids[widget], "data": content}
        message = self.client.session.msg("comm_msg", content)
        self.client.shell_channel.send(message)
        return Result(message["msg_id"])

    def add_widget(self, name, source):
        self.ok(f"import ipywidgets; {name} = ipywidgets.{source}")
        self._comm_ids[name] = self.eval(f"{name}.model_id")

    def guardians(self):
        """Returns the guardian's script, and the guardian."""
        found = [
            process
            for process in psutil.process_iter(["cmdline", "ppid"])
            if "suspension.guardian" in (words := process.info["cmdline"] or [])
            and f'"pid": {self.pid},' in words[-1]
        ]
        return sorted(found, key=lambda process: process.info["ppid"] != self.pid)
