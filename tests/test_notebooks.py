"""The example notebooks run from top to bottom, and show what they say they show."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.kernels import ROOT, environment


def execute(name, folder):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    client = NotebookClient(notebook, timeout=240, resources={"metadata": {"path": folder}})
    client.execute(env=environment({"IPYTHONDIR": folder}))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert "did not come back" not in text
    return text, sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.core
def test_the_tour(tmp_path):
    text, images = execute("tour", tmp_path)
    assert float(re.search(r"Validation accuracy: (.*)", text)[1]) > 0.9
    assert "TensorFlow loaded in this kernel: False" in text
    assert images == 1


def test_models(tmp_path):
    text, _ = execute("models", tmp_path)
    for line in ("Trainable weights: 4", "Gradient: 6.0", "Steps since unfreezing: 64"):
        assert line in text


def test_shared_server(tmp_path):
    text, _ = execute("shared-server", tmp_path)
    assert "step 499" in text and "step 494" not in text and "Lines in the log: 5" in text


def test_sweep(tmp_path):
    text, images = execute("sweep", tmp_path)
    assert "Best rate: 0.01" in text and "Epoch 8/8" in text
    assert images == 1
