"""`python -m benchmarks [NAME...]` measures, and prints one Markdown table."""

import argparse
import compileall
import importlib
from pathlib import Path

from benchmarks.table import HEADER, markdown

names = sorted(
    path.stem
    for path in Path(__file__).parent.glob("[a-z]*.py")
    if "\ndef measure(" in path.read_text()
)
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(names)}")

if __name__ == "__main__":
    chosen = parser.parse_args().names or names
    if unknown := set(chosen) - set(names):
        parser.error(f"no benchmark is named {unknown.pop()}; choose from {', '.join(names)}")
    # As an install does. A checkout may have been told to write no bytecode.
    compileall.compile_dir(Path(__file__).parents[1] / "tfalloc_magic", quiet=1)
    print(HEADER, flush=True)
    for name in chosen:
        for row in importlib.import_module(f"benchmarks.{name}").measure():
            print(markdown(row), flush=True)
