"""Seeded random programs print the same in one process as across a kernel and its workers.

`test_property.py` does this for variables. These programs keep their state in no variable.
"""

import random

import pytest

MODULE = """
import random
random.random()
class Config:
    items, size = [], 0
    def total(self): return self.size + len(self.items)
CFG, TABLE, N = Config(), {}, 0
def hook(): return 0
def bump(cfg=CFG):
    global N
    N += 1
    cfg.size += 1
"""
OPENING = """
import abc, json, logging, os, random, string, mine, numpy as np
from mine import TABLE
random.seed(1); np.random.seed(1)
class Local(abc.ABC): count = 0
class Keeping(logging.Handler):
    def emit(self, record): lines.append(record.msg)
lines, k, log = [], 0, logging.getLogger("run")
log.propagate = False; log.addHandler(Keeping())
masked = np.ma.array([0, 0, 0], mask=[0, 0, 0]); view = masked[1:]
"""
STATEMENTS = [
    "k = {n}",
    "mine.N = {n}",
    "mine.bump()",
    "mine.CFG.size = {n}",
    "mine.CFG = mine.Config()",
    "mine.Config.items.append({n})",
    "mine.Config.size = {n}",
    "mine.Config.total = lambda self: k - {n}",
    "mine.hook = (lambda old: lambda: old() + {n})(mine.hook)",
    "TABLE[{n}] = random.random()",
    "mine.TABLE = dict(TABLE)",
    "from mine import TABLE",
    "Local.count += {n}",
    "Local.register([list, dict][{n} % 2])",
    "json.JSONEncoder.default = lambda self, o: k * {n}",
    "string.extra = [{n}]",
    "getattr(string, 'extra', []).append(k)",
    "if hasattr(string, 'extra'): del string.extra",
    "string.capwords = (lambda old: lambda s: old(s) + '{n}')(string.capwords)",
    "os.environ['MINE'] = '{n}'",
    "log.addHandler(Keeping())",
    "log.handlers[1:] and log.removeHandler(log.handlers[-1])",
    "log.setLevel(10 * {n})",
    "log.warning({n})",
    "view[{n} % 2] = np.random.randint(9)",
    "masked[{n} % 3] = np.ma.masked",
]
READINGS = [
    "mine.N, mine.CFG.total(), mine.Config.items, mine.hook(), mine.bump.__defaults__[0].size",
    "TABLE, mine.TABLE, TABLE is mine.TABLE",
    "Local.count, isinstance([], Local), isinstance({}, Local)",
    "json.JSONEncoder.default.__name__ == 'default' or json.dumps(1j)",
    "getattr(string, 'extra', None), string.capwords('a'), os.getenv('MINE')",
    "lines, log.level, len(log.handlers)",
    "masked.tolist(), view.tolist(), random.random()",
]


def program(seed):
    """Returns cells, each with the place where it runs."""
    draw, cells = random.Random(seed), [OPENING]
    for _ in range(7):
        lines = [line.format(n=draw.randint(1, 4)) for line in draw.sample(STATEMENTS, 4)]
        cells.append("\n".join([*lines, f"print({draw.choice(READINGS)})"]))
    cells.append(f"print({', '.join(READINGS)})")
    return [(draw.choice(["kernel", "new worker", "kept worker"]), cell) for cell in cells]


@pytest.mark.parametrize("seed", range(22, 34))
def test_a_program_prints_the_same_wherever_its_cells_run(
    new_notebook, bare_server, tmp_path, seed
):
    (tmp_path / "mine.py").write_text(MODULE)
    ordinary, mixed = (new_notebook(bare_server, bare_server) for _ in range(2))
    for number, (place, cell) in enumerate(cells := program(seed)):
        keep = place == "kept worker"
        printed = mixed.run(cell) if place == "kernel" else mixed.quiet(cell, keep=keep)
        story = "\n".join(f"# In the {place}:\n{cell}" for place, cell in cells[: number + 1])
        assert printed == ordinary.run(cell), story
