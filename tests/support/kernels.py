"""A real Jupyter kernel, driven as a notebook drives it."""

import os
import re
import sys
import tempfile
import textwrap
import time
from ast import literal_eval
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

ROOT = Path(__file__).parents[2]
ANSI = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}
HIDDEN_TENSORFLOW = ROOT / "tests" / "support" / "without_tensorflow"
"""A folder whose `tensorflow` package refuses to be imported."""
_HIDDEN_EXTRAS = HIDDEN_TENSORFLOW.with_name("without_extras")
WITHOUT_TENSORFLOW = {
    "PYTHONPATH": os.pathsep.join([str(HIDDEN_TENSORFLOW), str(_HIDDEN_EXTRAS), _PATH])
}
"""Variables under which `import tensorflow` fails at once, in a process and in its workers.

The first use of isolation starts a template, which spends seconds on that import. Add these to
the `env` of a kernel, server or script unless TensorFlow could affect what the test checks.
They also hide matplotlib, which a template imports, and debugpy, which a kernel does.
"""


def environment(extra=None):
    """Returns this process's environment with `extra`, able to import the checkout.

    A value of None unsets its variable.
    """
    merged = {**os.environ, "PYTHONPATH": _PATH, **(extra or {})}
    return {key: str(value) for key, value in merged.items() if value is not None}


def wait_until(condition, timeout=60):
    """Polls the condition, and returns its first true value.

    The pauses grow, since a condition that runs a command would otherwise keep a core busy.
    """
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value


@dataclass
class Result:
    """Everything that one cell sent."""

    msg_id: str
    messages: list = field(default_factory=list)
    reply: dict | None = None

    def of(self, *kinds):
        """Returns the contents of the messages of these types."""
        return [m["content"] for m in self.messages if m["msg_type"] in kinds]

    def stream(self, name):
        return "".join(c["text"] for c in self.of("stream") if c["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def displays(self):
        """The MIME bundles on show when the cell has ended."""
        shown = {}
        for index, content in enumerate(self.of("display_data", "update_display_data")):
            shown[content.get("transient", {}).get("display_id", index)] = content["data"]
        return [data for data in shown.values() if any(data.values())]

    @property
    def value(self):
        """The text of the last expression, or None."""
        results = self.of("execute_result")
        return results[-1]["data"]["text/plain"] if results else None

    @property
    def error(self):
        """The traceback without colours; empty if the cell succeeded."""
        return ANSI.sub("", "\n".join(line for c in self.of("error") for line in c["traceback"]))

    @property
    def text(self):
        """All that a reader sees."""
        shown = [data.get("text/plain", "") for data in self.displays]
        return "\n".join([self.stdout, self.stderr, *shown, self.value or "", self.error])


class Kernel:
    """A new kernel in `cwd`, with the extension loaded unless `load` is false."""

    def __init__(self, cwd, env=None, python=sys.executable, load=True):
        # Socket paths are limited to 107 bytes, so they cannot live under pytest's folders.
        self._sockets = tempfile.TemporaryDirectory(dir="/tmp")
        self.manager = KernelManager(
            transport="ipc",
            ip=f"{self._sockets.name}/k",
            connection_file=f"{self._sockets.name}/kernel.json",
        )
        argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        env = environment({"IPYTHONDIR": f"{self._sockets.name}/ipython", **(env or {})})
        env.pop("PYTEST_CURRENT_TEST", None)  # ipykernel captures no native output under pytest.
        self.manager.start_kernel(cwd=str(cwd), env=env)
        self.pid = self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels(hb=False)
        self.client.wait_for_ready(timeout=120)
        if load:
            self.ok("%load_ext tfalloc_magic")

    def start(self, code, stop_on_error=False, **options):
        """Sends a cell. Follow it with `read_until` and `finish`.

        With `stop_on_error`, a failure also aborts the cells that are sent soon after it.
        """
        code = textwrap.dedent(code).lstrip("\n")
        return Result(self.client.execute(code, stop_on_error=stop_on_error, **options))

    def read_until(self, result, condition, timeout=120):
        """Adds the cell's messages to `result` until `condition(result)` holds."""
        deadline = time.monotonic() + timeout
        while not condition(result):
            message = self.client.get_iopub_msg(timeout=max(0.001, deadline - time.monotonic()))
            if message["parent_header"].get("msg_id") == result.msg_id:
                result.messages.append(message)
        return result

    def reply_to(self, msg_id, timeout=120):
        """Waits for the reply to a request, and returns its content."""
        while True:
            reply = self.client.get_shell_msg(timeout=timeout)
            if reply["parent_header"]["msg_id"] == msg_id:
                return reply["content"]

    def finish(self, result, timeout=120):
        """Reads the rest of a started cell's messages, and its reply."""

        def idle(result):
            last = result.messages[-1]["content"] if result.messages else {}
            return last.get("execution_state") == "idle"

        self.read_until(result, idle, timeout)
        result.reply = self.reply_to(result.msg_id, timeout)
        return result

    def run(self, code, timeout=120):
        """Runs a cell to its end, whatever its outcome."""
        return self.finish(self.start(code), timeout)

    def ok(self, code, timeout=120):
        """Runs a cell, and expects it to succeed."""
        result = self.run(code, timeout)
        assert result.reply["status"] == "ok", result.text
        return result

    def fails(self, code, timeout=120):
        """Runs a cell, and expects it to fail."""
        result = self.run(code, timeout)
        assert result.reply["status"] == "error", result.text
        return result

    def isolated(self, code, settings="", timeout=120):
        """Runs the code under %%tf_isolated, and expects it to succeed."""
        return self.ok(isolated(code, settings), timeout)

    def eval(self, expression):
        """Returns the value of an expression whose repr is a literal."""
        return literal_eval(self.ok(f"print(repr({expression}))").stdout)

    def interrupt(self):
        self.manager.interrupt_kernel()

    def reset(self):
        """Ends any kept worker, and forgets the settings and the variables."""
        self.ok("%tfalloc reset")
        self.ok("%reset -f")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)
        self._sockets.cleanup()


def isolated(code, settings=""):
    """Returns the source of an isolated cell."""
    return f"%%tf_isolated {settings}\n" + textwrap.dedent(code).lstrip("\n")
