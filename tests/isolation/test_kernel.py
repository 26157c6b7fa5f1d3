"""A notebook pays for isolation only once it uses isolation."""

import psutil
import pytest

from tests.support.kernels import CPU_ONLY, WITHOUT_TENSORFLOW, wait_until
from tests.support.processes import helpers
from tfalloc_magic.monitor.questions import ask

WATCH_STANDARD_LIBRARY = """
import asyncio, multiprocessing.process, os, subprocess, sys, threading
owners = [os, threading.Thread, subprocess.Popen, asyncio.BaseEventLoop]
owners.append(multiprocessing.process.BaseProcess)
before = [dict(vars(owner)) for owner in owners]
def patched():
    pairs = zip(owners, before)
    return [n for owner, old in pairs for n in old if vars(owner)[n] is not old[n]]
"""


def test_a_notebook_that_only_suspends_is_left_alone(new_kernel):
    kernel = new_kernel(env=CPU_ONLY, load=False)
    kernel.ok(WATCH_STANDARD_LIBRARY)
    kernel.ok("%load_ext tfalloc_magic")
    kernel.ok("%tfalloc suspend=2m")
    assert kernel.ok("%tfalloc release").stdout == "No worker is kept.\n"
    assert kernel.ok("%tfalloc release --dry-run").stdout == "No worker is kept.\n"
    assert kernel.eval("patched()") == []
    assert kernel.eval("{'tensorflow', 'tfalloc_magic.isolation.workers'}.isdisjoint(sys.modules)")
    assert "tfalloc-warm" not in kernel.eval("[t.name for t in threading.enumerate()]")
    assert psutil.Process(kernel.pid).children() == []


def test_isolate_all_starts_the_template(new_kernel):
    kernel = new_kernel(env=CPU_ONLY | WITHOUT_TENSORFLOW)
    kernel.ok("%tfalloc isolate=all")
    assert len(wait_until(lambda: helpers(kernel.pid).templates)) == 1


@pytest.mark.core
def test_only_a_worker_of_cells_is_patched(new_kernel):
    kernel = new_kernel(env=CPU_ONLY | WITHOUT_TENSORFLOW, load=False)
    kernel.ok(WATCH_STANDARD_LIBRARY)
    kernel.ok("%load_ext tfalloc_magic")
    is_patched = "hasattr(__import__('os').fork, '__wrapped__')"
    assert kernel.isolated(is_patched, "keep").value == "True"
    assert not kernel.eval(f"__import__('tfalloc_magic').isolated(lambda: {is_patched})()")
    assert kernel.eval("patched()") == []


def test_the_sidebar_learns_what_is_at_stake_before_and_after_isolation(new_kernel):
    kernel = new_kernel(env=CPU_ONLY | WITHOUT_TENSORFLOW)
    kernel.ok("import threading; timer = threading.Timer(300, print); timer.name = 'late'")
    kernel.ok("timer.start()")
    assert ask(kernel.pid, "kernel") == {"variables": ["timer"], "work": ["thread late"]}
    assert (ask(kernel.pid, "worker"), ask(kernel.pid, "held")) == (None, [])
    kernel.ok("timer.cancel(); del timer\n%tfalloc isolate=all")
    kernel.ok("numbers = (n for n in range(3))")
    assert ask(kernel.pid, "worker")["lost"] == ["numbers"]
    assert "numbers" in " ".join(ask(kernel.pid, "release"))
