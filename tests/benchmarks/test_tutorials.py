"""The tool that compares a tutorial's ordinary run with its isolated runs."""

import base64
import io
import subprocess
import sys

import nbformat
from nbformat.v4 import new_code_cell, new_notebook, new_output
from PIL import Image

from benchmarks.tutorials import compare
from tests.support.kernels import CPU_ONLY, ROOT, WITHOUT_TENSORFLOW, environment


def printed(text, name="stdout"):
    return [new_output("stream", name=name, text=text)]


def drawn(shade):
    Image.new("L", (2, 2), shade).save(file := io.BytesIO(), "png")
    content = base64.b64encode(file.getvalue()).decode()
    return [new_output("display_data", data={"image/png": content})]


def test_only_what_is_incidental_is_ignored():
    first = printed("1/2 - 3s 12ms/step\r2/2 - 4s 9ms/step - loss: 0.5\n<A at 0x7f0012345678>")
    again = printed("2/2 - 0s 800us/step - loss: 0.5\n<A at 0x7f00abcdef01>")
    other = printed("2/2 - 0s 800us/step - loss: 0.6\n<A at 0x7f00abcdef01>")
    assert compare.shown(first, []) == compare.shown(again, []) != compare.shown(other, [])
    seen = []
    black, nearly, grey = (compare.shown(drawn(shade), seen) for shade in (0, 3, 20))
    assert black == nearly != grey


def test_an_explanation_covers_its_cell_and_those_that_use_its_names():
    sources = ["a = f()", "print(a)", "print(b)"]
    other = [printed("2") + printed("tfalloc: f differs.\n", "stderr"), printed("2"), printed("2")]
    reasons = [verdict.reason for verdict in compare.cells(sources, [printed("1")] * 3, other)]
    assert reasons == ["said why: f differs.", "follows from cell 1, which said why", None]


def test_a_notebook_is_run_in_three_ways(tmp_path):
    cells = [
        "!pip install nothing\nimport random\nnumbers = (random.random() for _ in range(SIZE))",
        "print(random.random())",
        "next(numbers)",
    ]
    nbformat.write(new_notebook(cells=list(map(new_code_cell, cells))), tmp_path / "n.ipynb")
    (tmp_path / "setup.py").write_text(
        "SEED = '__import__(\"random\").seed(1)'\n"
        "def rewrite(source): return source.replace('SIZE', '2')\n"
    )
    command = [sys.executable, "-m", "benchmarks.tutorials", tmp_path / "n.ipynb"]
    done = subprocess.run(
        [*command, "--setup", tmp_path / "setup.py"],
        cwd=ROOT,
        env=environment({**CPU_ONLY, **WITHOUT_TENSORFLOW, "IPYTHONDIR": tmp_path}),
        capture_output=True,
        text=True,
    )
    assert "n, a new worker for every cell: 2 of 3\n  cell 3: said why" in done.stdout, done.stderr
    assert "n, isolate=all: 3 of 3" in done.stdout
    assert done.returncode == 1
