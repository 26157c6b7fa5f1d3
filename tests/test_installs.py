"""Outside the checkout and with no Node, an install runs the README's example and the tour.

The install from git is tried in full. A wheel must then install the very same files.
These download packages and install what is committed, so they run only with `pytest -m install`.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.gpusim.driver import CAN_SUSPEND
from tests.support.browser import Tab, chromium
from tests.support.jupyter import Server
from tests.support.kernels import ROOT, environment, wait_until
from tests.support.notebooks import check_the_tour

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

UV = [sys.executable, "-m", "uv"]
INSTALLED_BUNDLE = "share/jupyter/labextensions/tfalloc-magic"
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

    def run(self, *command, **variables):
        """Runs a command that must succeed, and returns its output."""
        env = environment(self.env | variables)
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def uv_install(self, *requirements):
        self.run(*UV, "pip", "install", "--python", self.python, *requirements)

    def check_the_package(self):
        home = self.run(self.python, "-c", "import tfalloc_magic; print(tfalloc_magic.__file__)")
        assert home.startswith(str(self.prefix))
        assert " of " in self.run("tfalloc", "status")

    def installed_files(self):
        """Returns a digest of each of the package's files, less those that installers make."""
        patterns = [
            "lib/*/site-packages/tfalloc_magic/**/*",
            "lib/*/site-packages/tfalloc_magic-*/METADATA",
            "etc/jupyter/*/tfalloc_magic.json",
            f"{INSTALLED_BUNDLE}/**/*",
        ]
        return {
            path.relative_to(self.prefix): hashlib.sha256(path.read_bytes()).hexdigest()
            for pattern in patterns
            for path in self.prefix.glob(pattern)
            if path.is_file() and path.suffix != ".pyc"
        }


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """An install by pip, which builds the bundle. uv brings the dependencies, since it is quick."""
    new = Environment(tmp_path_factory.mktemp("git"))
    new.uv_install("--requirements", ROOT / "pyproject.toml", "--extra", "demo")
    new.run(new.python, "-m", "pip", "install", f"git+{ROOT.as_uri()}")
    return new


def test_a_wheel_from_the_source_distribution_installs_the_same_files(from_git, tmp_path):
    new, clone, dist = Environment(tmp_path), tmp_path / "clone", tmp_path / "dist"
    build = [*UV, "build", "--python", new.python, "--out-dir", dist]
    new.run("git", "clone", ROOT, clone)
    new.run(*build, "--sdist", clone)
    (archive,) = dist.glob("*.tar.gz")
    new.run("tar", "--extract", "--file", archive)
    source = tmp_path / archive.name.removesuffix(".tar.gz")

    # The archive has every source of the bundle, so building it again would give the same one.
    for name in new.run("git", "-C", clone, "ls-files", "labextension").splitlines():
        assert (source / name).read_bytes() == (clone / name).read_bytes()
    shutil.rmtree(clone)
    shutil.copytree(
        from_git.prefix / INSTALLED_BUNDLE,
        source / "tfalloc_magic" / "labextension",
        ignore=shutil.ignore_patterns("install.json"),
    )
    new.run(*build, "--wheel", source, SKIP_JUPYTER_BUILDER=1)
    shutil.rmtree(source)

    (wheel,) = dist.glob("*.whl")
    new.uv_install(f"tfalloc_magic[demo] @ {wheel.as_uri()}")
    new.check_the_package()
    assert new.installed_files() == from_git.installed_files() != {}


def test_an_install_runs_the_readmes_example(from_git, new_machine, new_kernel):
    machine = new_machine("16384", **CAN_SUSPEND)
    kernel = new_kernel(env=from_git.env | machine.env, python=from_git.python, load=False)
    (example,) = re.findall("```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "8 GiB of" in kernel.ok(example).stdout
    assert kernel.eval("__import__('tfalloc_magic').__file__").startswith(str(from_git.prefix))

    take = "tf.raw_ops.Empty(shape=[{}, 1 << 28], dtype=tf.float32, init=False)"
    kernel.ok(f"import tensorflow as tf; kept = tf.Variable([1.5]); big = {take.format(6)}")
    assert "%tfalloc mem=" in kernel.fails(take.format(2)).stderr
    kernel.ok("del big")
    wait_until(lambda: machine.usage(0)[kernel.pid] < 1024)
    kernel.ok("%tfalloc suspend")
    assert machine.usage(0) == {}
    assert kernel.eval("kept.numpy().tolist()") == [1.5]


def test_an_install_runs_the_tour_and_shows_the_sidebar(from_git, tmp_path):
    from_git.check_the_package()
    server = Server(tmp_path / "server", from_git.env, python=from_git.python, installed=True)
    try:
        shutil.copy(ROOT / "notebooks" / "tour.ipynb", server.root)
        with chromium() as browser:
            lab = Tab(browser, server)
            lab.show_sidebar()
            expect(lab.sidebar.locator(".tfa-place").first).to_contain_text("iB")
            lab.open("tour.ipynb")
            lab.command("notebook:run-all-cells")
            outputs = lab.page.evaluate(
                "jupyterapp.shell.currentWidget.model.toJSON().cells.flatMap(c => c.outputs ?? [])"
            )
    finally:
        server.stop()
    check_the_tour(outputs)
