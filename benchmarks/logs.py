"""Ten million lines with `logfile= tail=1000`, in a script and a cell, beside `tail -n 1000`."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.table import Row
from benchmarks.timing import notebook, seconds

LINES = 10_000_000

# Writes lines in blocks, so that the log is the bottleneck, then notes its parent's peak memory.
WRITER = """
import os, sys
lines, peak = int(sys.argv[1]), sys.argv[2]
block = b"".join(b"step %4d - loss: 0.6931 - accuracy: 0.5012\\n" % n for n in range(1000))
for _ in range(lines // 1000):
    sys.stdout.buffer.write(block)
sys.stdout.flush()
status = open(f"/proc/{os.getppid()}/status").read()
open(peak, "w").write(status.split("VmHWM:" if "VmHWM:" in status else "VmRSS:")[1].split()[0])
"""


def _ours(lines: int, folder: Path) -> tuple[float, float]:
    """Lines a second, start-up included, and the peak MiB of the process that keeps the log."""
    log, peak = folder / f"{lines}.log", folder / "peak"
    run = ["-m", "tfalloc_magic", "run", "gpu=none", "loglevel=off", f"logfile={log}", "tail=1000"]
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, *run, "--", "-c", WRITER, str(lines), peak],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        check=True,
    )
    rate = lines / (time.perf_counter() - began)
    assert len(log.read_bytes().splitlines()) == 1000
    return rate, int(peak.read_text()) / 1024


def _coreutils(folder: Path) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-c", WRITER, str(LINES), folder / "peak"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        subprocess.run(
            ["tail", "-n1000"], stdin=writer.stdout, stdout=subprocess.DEVNULL, check=True
        )
    return LINES / (time.perf_counter() - began)


def _in_a_cell(folder: Path) -> float:
    """Unlike the script, this calls `print` for each line."""
    loop = f"for n in range({LINES}): print(f'step {{n}} - loss: 0.6931 - accuracy: 0.5012')"
    with notebook() as kernel:
        kernel.isolated("pass", "gpu=none")
        settings = f"gpu=none logfile={folder}/cell.log tail=1000"
        return LINES / seconds(lambda: kernel.isolated(loop, settings, timeout=600))


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _, small = _ours(LINES // 10, folder)
        rate, large = _ours(LINES, folder)
        printed, baseline = _in_a_cell(folder), _coreutils(folder)
    tail = baseline, "`tail -n 1000`", "lines/s", "500,000 lines/s"
    before = small, "at 1 million lines", "MiB", "flat"
    return [
        Row("Bounded log of a script", rate, *tail, rate >= 500_000),
        Row("Bounded log of a cell", printed, *tail, printed >= 500_000),
        Row("Bounded log, peak memory at 10 million lines", large, *before, large <= 1.1 * small),
    ]
