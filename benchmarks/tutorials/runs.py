"""Executes a notebook's cells in a real kernel, in one of the ways that are compared."""

import contextlib
import os
import re
import runpy
import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError

WAYS = {
    "cells": "a new worker for every cell",
    "all": "isolate=all",
    "suspend": "suspend=now",
    "again": "a second ordinary run",
}
SEED = """\
__import__("tensorflow").keras.utils.set_random_seed(1)
__import__("tensorflow").config.experimental.enable_op_determinism()"""
_OPENING = {
    "cells": ["%load_ext tfalloc_magic"],
    "all": ["%load_ext tfalloc_magic", "%tfalloc isolate=all idle=1h"],
    "suspend": ["%load_ext tfalloc_magic", "%tfalloc suspend=now"],
}
_INSTALL = re.compile(r"^(\s*)[!%]\s*(\S*python\S* -m )?(pip3?|conda|apt(-get)?) .*$", re.MULTILINE)


class Runner:
    def __init__(self, folder, setup):
        self._folder = folder
        defined = runpy.run_path(str(setup)) if setup else {}
        self._rewrite = defined.get("rewrite", str)
        self._seed = defined.get("SEED", SEED)
        search = [Path(__file__).parents[2], setup and setup.resolve().parent]
        search.append(os.environ.get("PYTHONPATH"))
        self._path = os.pathsep.join(map(str, filter(None, search)))

    def sources(self, path):
        cells = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        return [self._rewrite(_INSTALL.sub(r"\1pass", cell)) for cell in cells if cell.strip()]

    def ordinary(self, name, sources):
        with contextlib.suppress(FileNotFoundError):
            cells = nbformat.read(self._folder / f"{name}.ordinary.ipynb", 4).cells
            if [cell.source for cell in cells] == [self._seed, *sources]:
                return [cell.outputs for cell in cells[1:]]
        return self.run(name, sources, "ordinary")

    def run(self, name, sources, way):
        """The outputs of each cell. Every way runs in the same empty folder, as cells print it."""
        heading = "%%tf_isolated\n" if way == "cells" else ""
        cells = [*_OPENING.get(way, []), *(heading + code for code in [self._seed, *sources])]
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        folder = self._folder / f"{name}.work"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        client = NotebookClient(notebook, kernel_name="python3", allow_errors=True, timeout=None)
        log = (self._folder / f"{name}.{way}.log").open("w")
        environment = {**os.environ, "PYTHONPATH": self._path}
        try:
            with log:
                client.execute(cwd=str(folder), env=environment, stdout=log, stderr=log)
        except DeadKernelError:
            print(f"{name}: the kernel died in the way named {way}")
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        nbformat.write(notebook, self._folder / f"{name}.{way}.ipynb")
        return [cell.outputs for cell in notebook.cells[len(cells) - len(sources) :]]
