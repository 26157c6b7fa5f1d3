"""Notebooks that have only `suspend` take turns too, and never spoil each other's restore."""

from tests.gpusim.driver import hold
from tests.support.kernels import wait_until
from tests.suspension.notebooks import STATE, posted

GROW = "_cuda.cuCtxSetCurrent(_context) or _cuda.cuMemAlloc_v2(_c.byref(_c.c_void_p()), _c.c_size_t({} << 20))"  # noqa: E501
"""An expression that takes more memory, unseen, as compiled code does. It is 0 if that fits."""


def test_an_idle_holder_gives_way_to_gpu_work_and_not_to_other_cells(new_notebook):
    first, second = new_notebook("suspend=2m", mib=5000), new_notebook("suspend=2m", mib=0)
    assert second.ok("import time; time.sleep(1.5)").text.strip() == "" and not first.suspended
    assert "Waiting for idle notebooks to give back 5.4 GiB" in second.take(5000).text
    assert first.suspended
    assert first.eval("predict()") == STATE and second.suspended


def test_a_small_holder_is_not_waited_for_unless_the_memory_runs_out(new_notebook, driver):
    first, second = new_notebook("suspend=2m", mib=1000), new_notebook("suspend=2m", mib=0)
    assert "Waiting" not in second.take(1000).text
    first.await_suspension()
    first.ok("predict()")
    second.await_suspension()
    second.ok("predict()")
    first.await_suspension()
    first.ok("%tfalloc mem=2GB\npredict()")  # With a share, it asks nobody to give way.
    greedy = f"if {GROW.format(6000)}: raise MemoryError('CUDA out of memory')"
    assert "have now given back 1.5 GiB: run the cell again" in second.fails(greedy).text
    assert first.suspended
    second.ok(greedy)


def test_run_all_keeps_its_turn(new_notebook, driver):
    first, second = new_notebook("mem=6GB suspend=2m"), new_notebook(mib=0)
    cells = [first.start("import time; time.sleep(0.4); predict()") for _ in range(6)]
    waiter = second.start("%tfalloc mem=6GB wait=1m")
    assert not any("Resumed" in first.finish(cell).text for cell in cells)
    assert second.finish(waiter).reply["status"] == "ok"
    first.await_suspension()


def test_a_notebook_that_starts_gpu_work_lets_a_restore_finish(new_notebook, driver):
    first, second = new_notebook("suspend=now", mib=5000), new_notebook("suspend=2m", mib=0)
    with driver.pause("Restore", at_start=True) as reached:
        resuming = first.start("%tfalloc suspend=off\npredict()")
        reached()
        rival = second.start(hold(5000))
        wait_until(lambda: "unbounded" in posted(first.machine, "Reservation", "e.state"))
    assert first.finish(resuming).value == repr(STATE)
    assert second.finish(rival).reply["ename"] == "AssertionError"


def test_a_running_cell_holds_still_for_a_restore(new_notebook, driver, tmp_path):
    first, second = new_notebook("suspend=now", mib=5000), new_notebook("suspend=2m", mib=100)
    rival = second.start(f"""
        import os, time
        while not os.path.exists("go"): time.sleep(0.01)
        os.mkdir("going"); {GROW.format(5000)}
    """)
    wait_until(second.guardians)
    with driver.pause("Restore", at_start=True) as reached:
        resuming = first.start("%tfalloc suspend=off\npredict()")
        reached()
        wait_until(lambda: driver.steps(second.pid) == [("Lock", 0)])
        (tmp_path / "go").touch()
        wait_until((tmp_path / "going").exists)
    assert first.finish(resuming).value == repr(STATE)
    assert second.finish(rival).value == "2"
    assert second.eval("predict()") == STATE
