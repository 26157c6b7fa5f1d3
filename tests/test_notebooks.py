"""The example notebooks run from top to bottom, and show what they say they show."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.kernels import ROOT, environment
from tests.support.notebooks import check_the_tour, text_and_images


def execute(name, folder):
    """Runs an example notebook in the folder, and returns the outputs of all its cells."""
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    client = NotebookClient(notebook, timeout=240, resources={"metadata": {"path": folder}})
    client.execute(env=environment({"IPYTHONDIR": folder}))
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.core
def test_the_tour(tmp_path):
    check_the_tour(execute("tour", tmp_path))


def test_shared_server(tmp_path):
    text, _ = text_and_images(execute("shared-server", tmp_path))
    assert "step 99" in text and "step 94" not in text and "Lines in the log: 5" in text
    assert "loss 0.000000" not in text


def test_sweep(tmp_path):
    text, images = text_and_images(execute("sweep", tmp_path))
    assert "Best rate: 0.01" in text and "Epoch 8/8" in text
    assert images == 1
