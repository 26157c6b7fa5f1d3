"""Running a user's script."""

import subprocess
import sys
import textwrap

from tests.support.kernels import environment


def start_script(folder, source, env=None, **options):
    (folder / "script.py").write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=folder,
        env=environment({"CUDA_VISIBLE_DEVICES": "", **(env or {})}),
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
    )


def run_script(folder, source, env=None, **options):
    """Expects success, and returns the standard output and error."""
    with start_script(folder, source, env, **options) as script:
        try:
            stdout, stderr = script.communicate(timeout=240)
        finally:
            script.kill()
    assert script.returncode == 0, stdout + stderr
    return stdout, stderr
