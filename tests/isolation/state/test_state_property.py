"""Seeded random programs print the same in one process as across a kernel and its workers.

`test_property.py` does this for variables. These programs keep their state in no variable.
"""

import random
import re

import pytest

MODULE = """
import random
random.random()
class Config:
    items, size, calls = [], 0, 0
    def total(self): return self.calls + len(self.items)
CFG, TABLE, OPTIONS, ITEMS, TAGS, N = Config(), {"a": 0}, {"inner": {}}, [0], set(), 0
def hook(): return 0
def bump(cfg=CFG):
    global N
    N += 1
    cfg.calls += 1
_ready, FORMATS = False, []
def formats():
    global _ready
    if not _ready:
        _ready = True
        FORMATS.append("plain")
    return FORMATS
"""
OPENING = """
import abc, json, logging, os, random, string, lib, mine, numpy as np
random.seed(1); np.random.seed(1)
class Local(abc.ABC): count = 0
class Keeping(logging.Handler):
    def emit(self, record): lines.append(record.msg)
lines, k, log = [], 0, logging.getLogger("run")
log.propagate = False; log.addHandler(Keeping())
masked = np.ma.array([0, 0, 0], mask=[0, 0, 0]); view = masked[1:]
def show(x): return x(None) if callable(x) else sorted(x) if type(x) is set else x
"""

# A statement is a way of applying a change to a target. `M` is the user's module or a library.
VALUES = ["{n}", "[{n}, k]", "random.random()", "lambda _: k * {n}"]
ON_NAMESPACES = [
    "o.size = {value}",
    "o.extra = {value}",
    "setattr(o, 'ex' + 'tra', {value})",
    "'extra' in vars(o) and delattr(o, 'ex' + 'tra')",
    "type(vars(o).get('extra')) is list and o.extra.append({n})",
]
ON_DICTS = [
    "o[{n}] = {value}",
    "o.setdefault('key{n}', {value})",
    "o.update(a={value})",
    "o.pop('a', None)",
    "o.clear()",
]
ON_LISTS = ["o.append({n})", "o += [{n}]", "o.reverse()", "o[:1] = []"]
TARGETS = {
    **dict.fromkeys(["M", "M.Config", "M.CFG", "string", "Local"], ON_NAMESPACES),
    **dict.fromkeys(["M.TABLE", "M.OPTIONS['inner']"], ON_DICTS),
    **dict.fromkeys(["M.ITEMS", "M.Config.items"], ON_LISTS),
    "M.TAGS": ["o.add({n})", "o ^= {{{n}, 2}}"],
}
WAYS = [
    "{direct}",
    "o = {target}; {change}",
    "def helper(o): {change}\n_ = helper({target})",
    "for o in [{target}]: {change}",
    "class Tool:\n    def use(self, o): {change}\n[*map(Tool().use, [{target}])]",
]
OTHERS = [
    "k = {n}",
    "M.bump()",
    "M.formats()",
    "M.TABLE = dict(M.TABLE)",
    "M.Config.total = lambda self: k - {n}",
    "M.hook = (lambda old: lambda: old() + {n})(M.hook)",
    "from M import TABLE as table",
    "table[{n}] = k",
    "Local.register([list, dict][{n} % 2])",
    "json.JSONEncoder.default = lambda self, o: k * {n}",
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
    "M.N, M.hook(), M.formats(), M.CFG.total(), M.ITEMS, M.Config.items, show(M.TAGS)",
    "[show(vars(o).get(a)) for o in (M, M.Config, M.CFG, string, Local) for a in NAMES]",
    "[sorted((str(a), show(b)) for a, b in o.items()) for o in (M.TABLE, M.OPTIONS['inner'])]",
    "sorted(map(str, table)), table is M.TABLE, isinstance([], Local), isinstance({}, Local)",
    "json.JSONEncoder.default.__name__ == 'default' or json.dumps(1j)",
    "string.capwords('a'), os.getenv('MINE'), lines, log.level, len(log.handlers)",
    "masked.tolist(), view.tolist(), random.random()",
]


def statement(draw):
    n = draw.randint(1, 4)
    if draw.random() < 0.35:
        return draw.choice(OTHERS).format(n=n)
    target = draw.choice(list(TARGETS))
    change = draw.choice(TARGETS[target]).format(n=n, value=draw.choice(VALUES).format(n=n))
    direct = re.sub(r"\bo\b", target, change)
    return draw.choice(WAYS).format(target=target, change=change, direct=direct)


def program(seed):
    """Returns cells, each with the place where it runs."""
    draw = random.Random(seed)

    def of(module, text):
        return re.sub(r"\bM\b", module, text).replace("NAMES", "('size', 'extra')")

    def either(text):
        return of(draw.choice(["lib", "lib", "mine"]), text)

    cells = [OPENING + "table = lib.TABLE"]
    for _ in range(7):
        lines = [either(statement(draw)) for _ in range(5)]
        cells.append("\n".join([*lines, either(f"print({draw.choice(READINGS)})")]))
    cells += [of(module, f"print({', '.join(READINGS)})") for module in ("lib", "mine")]
    places = draw.choices(["kernel", "new worker", "kept worker"], k=len(cells))
    # Every other program is well under way before its first use of isolation.
    places[: seed % 2 * 3] = ["kernel"] * (seed % 2 * 3)
    return list(zip(places, cells, strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_a_program_prints_the_same_wherever_its_cells_run(
    new_notebook, bare_server, unwatched_server, tmp_path, seed
):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "lib.py").write_text(MODULE)
    (tmp_path / "mine.py").write_text(MODULE)
    kernels = unwatched_server if seed % 2 else bare_server
    ordinary, mixed = (new_notebook(kernels, bare_server) for _ in range(2))
    for notebook in (ordinary, mixed):
        notebook.run(f"__import__('sys').path.append({str(folder)!r})")
    for number, (place, cell) in enumerate(cells := program(seed)):
        keep = place == "kept worker"
        printed = mixed.run(cell) if place == "kernel" else mixed.quiet(cell, keep=keep)
        story = "\n".join(f"# In the {place}:\n{cell}" for place, cell in cells[: number + 1])
        assert printed == ordinary.run(cell), story
