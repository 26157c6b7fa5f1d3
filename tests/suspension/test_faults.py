"""Whatever the driver answers, and whatever dies, nothing hangs and the user is told the truth."""

import random
from contextlib import suppress

import psutil
import pytest

from tests.gpusim.driver import CUDA_OPERATING_SYSTEM, CUDA_OUT_OF_MEMORY, holder
from tests.support.kernels import wait_until
from tests.support.probe import Probe
from tests.support.simulator import RUNNING
from tests.suspension.notebooks import COMPILED, STATE, posted

WHOLE = repr(STATE)


def lose_race(notebook, driver, code):
    """Runs the code, and has a program take the memory just as the restore begins."""
    with driver.pause("Restore", at_start=True) as reached:
        cell = notebook.start(code)
        reached()
        driver.others(0, {1_000_000: 6000})
    result = notebook.finish(cell, timeout=30)
    driver.recover()
    return result


@pytest.mark.core
@pytest.mark.parametrize("first", ["predict()", COMPILED["blocking call, with the GIL"]], ids=len)
def test_after_a_loss_each_use_of_the_gpu_fails_and_the_rest_can_be_saved(
    new_notebook, driver, tmp_path, first
):
    notebook = new_notebook("suspend=now", mib=4096)
    notebook.ok("scores = [0.97]")
    assert "GPU state is lost" in lose_race(notebook, driver, first).error
    for call in ["predict()", *COMPILED.values()]:
        assert "Save them" in notebook.fails(call, timeout=30).error, call
    notebook.ok(f"__import__('threading').Timer(0, lambda: {first}).start()")
    notebook.interrupt()
    notebook.ok("with open('scores', 'w') as file: print(scores, file=file)")
    assert (tmp_path / "scores").read_text() == "[0.97]\n"
    assert [step for step, _ in driver.steps(notebook.pid)].count("Restore") == 1
    assert "lost" in posted(notebook.machine, "Note", "e.kind")
    with Probe(notebook.machine.env) as probe:
        (lost,) = probe.snapshot().cards[0].suspended
        assert (lost.pid, lost.lost, lost.share) == (notebook.pid, True, None)


def test_a_worker_outlives_a_loss_too(new_notebook, driver):
    notebook = new_notebook("isolate=all suspend=now", mib=4096)
    notebook.ok("scores = [0.97]")
    assert "GPU state is lost" in lose_race(notebook, driver, COMPILED["blocking call"]).error
    assert notebook.eval("scores") == [0.97]
    notebook.ok("%tfalloc isolate=off")
    assert notebook.eval("scores") == [0.97]


def test_a_program_that_comes_once_the_restore_has_its_memory_does_no_harm(new_notebook, driver):
    notebook = new_notebook("suspend=now", mib=4096)
    with driver.pause("Restore") as reached:
        cell = notebook.start("predict()")
        reached()
        with pytest.raises(AssertionError, match="holder failed"), holder(notebook.machine, 6000):
            pass
    assert notebook.finish(cell).value == WHOLE


def test_a_restore_that_is_refused_is_tried_again(new_notebook, driver):
    notebook = new_notebook("suspend=now")
    for code in (999, CUDA_OUT_OF_MEMORY):
        driver.refuse("Restore", code)
        with driver.pause("Restore") as reached:
            cell = notebook.start("predict()")
            reached()
            driver.refuse("Restore", 0)
        assert notebook.finish(cell).value == WHOLE
    driver.refuse("Restore", CUDA_OPERATING_SYSTEM)
    assert "stays suspended and whole" in notebook.fails("predict()").error
    driver.recover()
    assert notebook.eval("predict()") == STATE


@pytest.mark.parametrize("step", ["Checkpoint", "Unlock"])
def test_a_step_that_fails_for_good_is_reported_as_a_loss(new_notebook, driver, step):
    notebook = new_notebook()
    driver.ruin_checkpoints() if step == "Checkpoint" else driver.refuse("Unlock", 999)
    error = notebook.fails("%tfalloc suspend\npredict()").error
    assert "GPU state is lost" in error and f"{step} failed" in error
    assert "Save them" in notebook.fails(COMPILED["blocking call"], timeout=30).error


def test_it_needs_neither_the_mask_nor_the_drivers_word_on_the_state(new_notebook, driver):
    notebook = new_notebook()
    driver.refuse("GetState", 999)
    notebook.ok("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''\n%tfalloc suspend=now")
    assert notebook.suspended
    with driver.pause("Restore") as reached:
        cell = notebook.start(COMPILED["blocking call, with the GIL"])
        psutil.Process(reached()).kill()
    assert notebook.finish(cell).value == WHOLE


def test_a_kernel_that_is_not_dumpable_works_or_is_refused_once(new_notebook):
    notebook = new_notebook()
    cells = ["_c.CDLL(None).prctl(4, 0)\n%tfalloc suspend=now", *COMPILED.values()]
    results = [notebook.ok(cell, timeout=30) for cell in cells]
    assert [result.value for result in results[1:]] == [WHOLE] * 4
    refusals = "".join(result.text for result in results).count("hides where its threads wait")
    assert refusals == (not notebook.suspended)  # Root can see them all the same.


@pytest.mark.parametrize("seed", range(2))
def test_faults_kills_interrupts_and_requests_in_random_order(new_notebook, driver, seed):
    chance, notebook = random.Random(seed), new_notebook("wait=0.1s")
    steps = ["GetState", "Lock", "Checkpoint", "Restore", "Unlock"]
    cells = ["%tfalloc suspend", "%tfalloc suspend\npredict()", "%tfalloc resume", "predict()", "1"]
    cells += [f"%tfalloc suspend={setting}" for setting in ("now", "0.01s", "off")]
    cells += [f"%tfalloc suspend\n{call}" for call in COMPILED.values()]
    notebook.ok("%tfalloc suspend")

    def kill(helpers):
        for helper in helpers:
            with suppress(psutil.NoSuchProcess):
                helper.kill()

    for _ in range(20):
        code, step = chance.choice(cells), chance.choice(steps)
        event = chance.choice(["guardian", "both", "interrupt", "refusal", "taken", "nothing"])
        print(step, event, repr(code), sep=" | ")
        if event == "refusal" and step != "Checkpoint":  # That one is never asked again.
            driver.refuse(step, 999)
        if event == "taken" and notebook.suspended:
            driver.others(0, {1_000_000: 7000})
        with driver.pause(step, at_start=chance.random() < 0.5) as reached:
            cell = notebook.start(f"print(flush=True)\n{code}")
            notebook.read_until(cell, lambda result: result.stdout or result.error)
            with suppress(AssertionError):  # Not every cell leads to that step.
                reached(timeout=0.3)
            if event == "interrupt":
                notebook.interrupt()
            elif event in ("guardian", "both"):
                # The script must be there to replace the guardian of a process that has no GIL.
                helpers = notebook.guardians()
                kill(helpers if event == "both" and "PyDLL" not in code else helpers[1:])
            driver.recover()
        result = notebook.finish(cell, timeout=30)
        assert result.reply.get("ename") in (None, "KeyboardInterrupt", "SuspendError")
        assert "is lost" not in result.text and result.value in (None, "1", WHOLE)
    assert notebook.ok("%tfalloc suspend=off wait=1m\npredict()").value == WHOLE
    assert notebook.machine.state(notebook.pid) == RUNNING
    wait_until(lambda: posted(notebook.machine, "Reservation", "e.state") == [])
