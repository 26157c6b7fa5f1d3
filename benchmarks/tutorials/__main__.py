"""Runs notebooks seeded: ordinarily, with a new worker for each cell, and in the other ways.

Prints how many cells give the ordinary output, and for each other one whether tfalloc said why.
The exit status is 1 if a cell differs under isolate=all or suspend=now, if one differs without a
word, or if fewer than 95% match with a new worker for every cell.

The notebooks run as they are, in an empty folder, except that `pip install` lines are dropped.
To replace downloads, give --setup a Python file that defines `rewrite(source) -> str`. It is
applied to every cell, and cells can import the file by its name. A string `SEED` in it replaces
the seeding cell, which calls `set_random_seed(1)` and `enable_op_determinism()`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.tutorials import compare, runs

parser = argparse.ArgumentParser(
    prog="python -m benchmarks.tutorials",
    description=__doc__,
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("notebooks", nargs="+", type=Path, metavar="NOTEBOOK")
parser.add_argument("--setup", type=Path, metavar="FILE", help="rewrites cells: see above")
parser.add_argument(
    "--way",
    action="append",
    choices=list(runs.WAYS),
    help="by default, cells and all; `suspend` needs a GPU; `again` is a second ordinary run",
)
parser.add_argument(
    "--keep",
    type=Path,
    metavar="FOLDER",
    help="save the executed notebooks here, and reuse an ordinary run of the same cells",
)
parser.add_argument("--diff", action="store_true", help="show how each cell differs")


def report(path, way, verdicts, with_diff):
    different = [verdict for verdict in verdicts if verdict.diff]
    print(f"{path.stem}, {runs.WAYS[way]}: {len(verdicts) - len(different)} of {len(verdicts)}")
    for verdict in different:
        print(f"  cell {verdict.number}: {verdict.reason or 'differs, and nothing said why'}")
        if with_diff:
            print("".join(f"    {line[:200]}\n" for line in verdict.diff[:20]), end="")
    sys.stdout.flush()


def main(argv=None):
    options = parser.parse_args(argv)
    for path in filter(None, [*options.notebooks, options.setup]):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    totals = {way: [] for way in options.way or ("cells", "all")}
    with tempfile.TemporaryDirectory() as temporary:
        runner = runs.Runner((options.keep or Path(temporary)).resolve(), options.setup)
        for path in options.notebooks:
            sources = runner.sources(path)
            ordinary = runner.ordinary(path.stem, sources)
            if failed := compare.failed(ordinary):
                print(f"{path.stem}: in the ordinary run, these cells raise: {failed}")
            for way, verdicts in totals.items():
                found = compare.cells(sources, ordinary, runner.run(path.stem, sources, way))
                report(path, way, found, options.diff)
                verdicts += found
    met = True
    print(
        "\n| Way | Cells | Match | Differ, and say why | Differ silently |\n|---|---|---|---|---|"
    )
    for way, verdicts in totals.items():
        different = sum(bool(verdict.diff) for verdict in verdicts)
        silent = sum(bool(verdict.diff) and not verdict.reason for verdict in verdicts)
        counts = len(verdicts), len(verdicts) - different, different - silent, silent
        print(f"| {runs.WAYS[way]} | {' | '.join(map(str, counts))} |")
        if way != "again":
            met &= not silent and different <= (0.05 * len(verdicts) if way == "cells" else 0)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
