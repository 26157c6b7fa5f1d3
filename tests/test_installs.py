"""Outside the checkout and with no Node, each way to install runs the tour and shows the sidebar.

These download packages and install what is committed, so they run only with `pytest -m install`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab, chromium
from tests.support.jupyter import Server
from tests.support.kernels import ROOT, environment

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

UV = [sys.executable, "-m", "uv"]
NODE = {"node", "nodejs", "npm", "npx", "yarn", "jlpm", "corepack"}
# The other tests' private cache would make uv download TensorFlow anew.
CACHE = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME")}


class Environment:
    """A new virtual environment, on a PATH of the system's programs less Node's."""

    def __init__(self, folder):
        self.folder = folder
        self.prefix = folder / "venv"
        self.python = self.prefix / "bin" / "python"
        programs = folder / "bin"
        programs.mkdir()
        for program in Path("/usr/bin").iterdir():
            if program.name not in NODE:
                (programs / program.name).symlink_to(program)
        path = f"{self.python.parent}{os.pathsep}{programs}"
        assert not shutil.which("node", path=path)
        self.env = {**CACHE, "PATH": path, "PYTHONPATH": None, "VIRTUAL_ENV": None}
        self.run(*UV, "venv", "--seed", "--python", sys.executable, self.prefix)

    def run(self, *command):
        done = subprocess.run(
            command, cwd=self.folder, env=environment(self.env), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def uv_install(self, *requirements):
        self.run(*UV, "pip", "install", "--python", self.python, *requirements)

    def clone(self):
        self.run("git", "clone", ROOT, self.folder / "clone")
        return self.folder / "clone"


def from_wheel(new):
    """Built from the source distribution, as a release is."""
    new.run(*UV, "build", "--python", new.python, "--out-dir", "dist", new.clone())
    (wheel,) = (new.folder / "dist").glob("*.whl")
    shutil.rmtree(new.folder / "clone")
    new.uv_install(f"tfalloc_magic[demo] @ {wheel.as_uri()}")


def from_git(new):
    """uv brings the dependencies first, which is much quicker than pip."""
    new.uv_install("--requirements", ROOT / "pyproject.toml", "--extra", "demo")
    new.run(new.python, "-m", "pip", "install", f"git+{ROOT.as_uri()}")


@pytest.mark.parametrize("install", [from_wheel, from_git])
def test_an_install_runs_the_tour_and_shows_the_sidebar(install, tmp_path):
    new = Environment(tmp_path)
    install(new)
    home = new.run(new.python, "-c", "import tfalloc_magic; print(tfalloc_magic.__file__)")
    assert home.startswith(str(new.prefix))
    assert " of " in new.run("tfalloc", "status")

    server = Server(tmp_path / "server", new.env, python=new.python, installed=True)
    try:
        shutil.copy(ROOT / "notebooks" / "tour.ipynb", server.root)
        with chromium() as browser:
            lab = Tab(browser, server)
            lab.show_sidebar()
            expect(lab.sidebar.locator(".tfa-place").first).to_contain_text("free")
            lab.open("tour.ipynb")
            lab.command("notebook:run-all-cells")
            outputs = lab.page.evaluate(
                "jupyterapp.shell.currentWidget.model.toJSON().cells.flatMap(c => c.outputs ?? [])"
            )
    finally:
        server.stop()
    assert not [output for output in outputs if output["output_type"] == "error"]
    assert any("image/png" in output.get("data", {}) for output in outputs)
