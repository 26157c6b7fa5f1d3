"""Times the transfer of many small objects, beside `pickle.loads(pickle.dumps(value))`.

Both ends of a link run in one process, and a new one for each figure. Times are CPU time.
`TFALLOC_BENCH_SCALE=0.1` makes the values a tenth of their size.
"""

import gc
import multiprocessing
import os
import pickle
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.parking import Exchange
from benchmarks.table import Row
from benchmarks.timing import median, notebook

SCALE = float(os.environ.get("TFALLOC_BENCH_SCALE", "1"))
RECORDS = "[{'id': i, 'text': f'row {i}', 'score': i / 7, 'label': i % 3} for i in range(n)]"
INSTANCES = """
import dataclasses
@dataclasses.dataclass
class Sample:
    id: int
    text: str
    score: float
x = [Sample(i, f'row {i}', i / 7) for i in range(n)]
"""
# For each: how many there are, the code that makes `x`, and a change of one item.
SHAPES = {
    "dicts, and a slice of them": (
        200_000,
        f"everything = {RECORDS}; x = everything[: n * 4 // 5]",
        "x[5]['label'] = 9",
    ),
    "dataclass instances": (100_000, INSTANCES, "x[5].id = -1"),
    "namedtuples": (
        50_000,
        "import collections; Point = collections.namedtuple('Point', 'a b c')\n"
        "x = [Point(i, i / 7, f'row {i}') for i in range(n)]",
        "x[5] = x[5]._replace(a=-1)",
    ),
    "Timestamps": (
        20_000,
        "import pandas as pd; x = list(pd.date_range('2020', periods=n, freq='min'))",
        "x[5] = x[6]",
    ),
    "small arrays": (
        20_000,
        "import numpy as np; x = [np.full(16, i / 7) for i in range(n)]",
        "x[5][0] = -1",
    ),
    "Counters in a defaultdict": (
        20_000,
        "from collections import Counter, defaultdict; x = defaultdict(Counter)\n"
        "for i in range(n): x[f'w{i}'].update(f'w{i + j}' for j in range(5))",
        "x['w5']['w6'] += 1",
    ),
}


def _status(field):
    line = next(row for row in Path("/proc/self/status").read_text().splitlines() if field in row)
    return int(line.split()[1]) / 1024


def _cost(making, count, cell, repeats=3):
    """Returns the CPU seconds and the peak MiB of a cell's transfers, or for None of pickle's."""
    namespace = vars(sys.modules["__main__"])
    namespace["n"] = count
    exec(making, namespace)

    def act():
        if cell is None:
            return pickle.loads(pickle.dumps(namespace["x"], 5))
        exchange = Exchange(namespace, cell)
        exchange.go()
        exchange.run()
        exchange.come_back()
        return exchange  # A worker ends without freeing its objects one by one.

    Exchange({}, "pass").cost()  # So that all has been imported.
    times, peak = [], 0.0
    for _ in range(repeats):
        if times and cell and "=" in cell:  # So that the change is one again.
            exec(making, namespace)
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before, began = _status("VmRSS"), time.process_time()
        result = act()
        times.append(time.process_time() - began)
        peak = peak or _status("VmHWM") - before
        del result
    return min(times), peak


def cost(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_cost, *arguments).result()


def _at_most(limit, what, ours, baseline, name, unit="s"):
    return Row(what, ours, baseline, name, unit, f"at most {limit}x", ours <= limit * baseline)


def shapes():
    for name, (count, making, change) in SHAPES.items():
        count = int(count * SCALE)
        (floor, room), (reading, memory) = cost(making, count, None), cost(making, count, "len(x)")
        yield _at_most(3, f"Reading {count:,} {name}", reading, floor, "pickle")
        yield _at_most(5, "Changing one", cost(making, count, change)[0], floor, "pickle")
        yield _at_most(2, "Memory for reading", memory, room, "pickle", "MiB")


def tenfold():
    """Shows that our time grows as pickle's does. Both lose something to the caches."""
    for name, (count, making, _) in SHAPES.items():
        count = int(count * SCALE) * 10
        floor, reading = (cost(making, count, cell, 1)[0] for cell in (None, "len(x)"))
        yield _at_most(3, f"Reading {count:,} {name}", reading, floor, "pickle")


def _untouched(setting, making):
    """Returns the time of a cell in a kept worker, after a request such as an inspector's."""
    with notebook() as kernel:
        kernel.ok(f"n = {int(30_000 * SCALE)}\n{making}\n%tfalloc gpu=none {setting}")
        run = kernel.ok if setting else lambda code: kernel.isolated(code, "keep")
        run("len(x)")

        def cell():
            kernel.client.execute_interactive("len(x)", silent=True)
            run("z = 1")

        return median(cell, 15)


def kept_workers():
    many = f"{INSTANCES}rows = {RECORDS.replace('(n)', '(n * 7)')}; x = x, rows"
    for setting in ("", "isolate=all"):
        ours, empty = _untouched(setting, many), _untouched(setting, "x = []")
        what = f"`z = 1` beside 240,000 objects, with `{setting or 'keep'}`"
        yield Row(what, ours, empty, "an empty namespace", goal="+20 ms", met=ours - empty <= 0.02)


def measure():
    yield from shapes()
    yield from tenfold()
    yield from kept_workers()
