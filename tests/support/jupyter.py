"""A real Jupyter server on loopback, under a base URL, with folders of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import nbformat
from jupyter_client import BlockingKernelClient

from tests.support.kernels import ROOT, Kernel, environment, wait_until
from tests.support.processes import PID

BUNDLE = ROOT / "tfalloc_magic" / "labextension"

# Nothing here may reach beyond this machine.
CONFIG = """
c.LabApp.news_url = None
c.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
c.LabApp.extension_manager = "readonly"
c.LabApp.expose_app_in_browser = c.JupyterNotebookApp.expose_app_in_browser = True
c.ServerApp.update(dict(ip="127.0.0.1", base_url="/user/alice/", allow_root=True, port_retries=0))
c.ServerApp.open_browser = c.LabApp.open_browser = False

# A request for files that is under way when Jupyter stops leaves AnyIO's thread waiting for good,
# and Python's exit with it. That happens without our extension too. Any other hang still shows.
import threading
def start(thread, start=threading.Thread.start):
    thread.daemon |= thread.name == "AnyIO worker thread"
    start(thread)
threading.Thread.start = start
"""


class ServedKernel(Kernel):
    """A server's kernel, reached beside the server."""

    def __init__(self, server, session):
        self.session, self.id = session["id"], session["kernel"]["id"]
        self.client = BlockingKernelClient()
        self.client.load_connection_file(server.runtime / f"kernel-{self.id}.json")
        self.client.start_channels(hb=False)
        self.client.wait_for_ready(timeout=120)
        self.pid = self.eval(PID)

    @contextlib.contextmanager
    def stopped(self):
        """Keeps the kernel's process from running for the block."""
        os.kill(self.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.pid, signal.SIGCONT)

    def close(self):
        self.client.stop_channels()


class Server:
    """A JupyterLab server with the checkout's extensions, or with `installed`, `python`'s own."""

    def __init__(self, folder, env=None, config="", python=sys.executable, installed=False):
        self.folder = Path(folder)
        self.root, self.runtime = self.folder / "root", self.folder / "runtime"
        self.log = self.folder / "server.log"
        self.token = uuid.uuid4().hex
        self.port = 0
        self._python = python
        self._kernels = []
        for name in ("root", "config", "data/labextensions"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        (self.folder / "config" / "jupyter_server_config.py").write_text(CONFIG + config)
        notices = "config/lab/user-settings/@jupyterlab/apputils-extension"
        (self.folder / notices).mkdir(parents=True)
        (self.folder / notices / "notification.jupyterlab-settings").write_text(
            '{"fetchNews": "false"}'
        )
        self._env = environment(
            {
                "JUPYTER_CONFIG_DIR": self.folder / "config",
                "JUPYTER_DATA_DIR": self.folder / "data",
                "JUPYTER_RUNTIME_DIR": self.runtime,
                "JUPYTER_TOKEN": self.token,
                "IPYTHONDIR": self.folder / "ipython",
                "PYTEST_CURRENT_TEST": None,
                **(env or {}),
            }
        )
        if not installed:
            self._env["JUPYTER_CONFIG_PATH"] = str(ROOT / "jupyter-config")
            self._env["JUPYTER_PATH"] = str(self.folder / "data")
            if BUNDLE.exists():
                # A copy, since jupyter_server 2.20 serves nothing through a link.
                shutil.copytree(BUNDLE, self.folder / "data/labextensions/tfalloc-magic")
        self.start()

    def start(self):
        """Starts the server. After `stop`, it comes back at the same address."""
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [self._python, "-X", "faulthandler", "-m", "jupyterlab", f"--port={self.port}"],
                cwd=self.root,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(self._is_up, 120)

    def _is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            info = json.loads((self.runtime / f"jpserver-{self.process.pid}.json").read_text())
            self.port = info["port"]
            self.url = f"http://127.0.0.1:{self.port}/user/alice/"
            return self.request("GET", "api")[0] == 200
        except (OSError, ValueError):
            return False

    def request(self, method, route, body=None, headers=None):
        """Returns the status and the decoded answer. `headers` replace the token."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = headers or {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(self.url + route, data, headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = direct.open(request, timeout=60)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            text = response.read()
            is_json = text and "json" in response.headers.get("Content-Type", "")
            return response.status, json.loads(text) if is_json else text

    def snapshot(self):
        status, data = self.request("GET", "tfalloc/snapshot")
        assert status == 200, data
        return data

    def write_notebook(self, path, *cells):
        notebook = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(cell) for cell in cells],
            metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        )
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, self.root / path)

    def notebook(self, path, *cells):
        """Writes a notebook, and starts its kernel."""
        self.write_notebook(path, *cells)
        model = {"path": path, "name": Path(path).name, "type": "notebook", "kernel": {}}
        status, session = self.request("POST", "api/sessions", model)
        assert status == 201, session
        self._kernels.append(ServedKernel(self, session))
        return self._kernels[-1]

    def _disconnect(self):
        while self._kernels:
            self._kernels.pop().close()

    def close_notebooks(self):
        self._disconnect()
        for session in self.request("GET", "api/sessions")[1]:
            self.request("DELETE", f"api/sessions/{session['id']}")

    def stop(self):
        self._disconnect()
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.send_signal(signal.SIGABRT)  # It logs the stack of each thread.
            self.process.wait(30)
            raise AssertionError(f"The server hung:\n{self.log.read_text()[-8000:]}") from None
        finally:
            self.process.kill()
