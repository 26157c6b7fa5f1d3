"""Isolated cells in IPython at a terminal, where there is no Jupyter kernel."""

import re
import sys

import pexpect

from tests.support.kernels import CPU_ONLY, WITHOUT_TENSORFLOW, environment, isolated


def test_terminal_ipython(tmp_path):
    arguments = ["-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"]
    env = environment({**CPU_ONLY, **WITHOUT_TENSORFLOW, "IPYTHONDIR": tmp_path})
    ipython = pexpect.spawn(sys.executable, arguments, env=env, encoding="utf-8", timeout=120)

    def run(code):
        ipython.expect(r"In \[\d+\]: ")
        first, _, body = code.partition("\n")
        if body:
            code = f"get_ipython().run_cell_magic('tf_isolated', {first[13:]!r}, {body!r})"
        ipython.sendline(code)

    try:
        run("%load_ext tfalloc_magic")
        run(isolated("name = input('who' + '? ')\nname.upper()"))
        ipython.expect_exact("who? ")
        ipython.sendline("ada")
        ipython.expect(r"Out\[2\]: 'ADA'")
        ipython.expect("released")
        run(isolated("import time\nx = 6 * 7\nprint('sl' + 'eeping')\ntime.sleep(300)"))
        ipython.expect("sleeping")
        ipython.sendintr()
        ipython.expect("KeyboardInterrupt")
        run("print(name + '!', x)")
        ipython.expect(re.escape("ada! 42"))
    finally:
        ipython.close(force=True)
