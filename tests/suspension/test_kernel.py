"""A kernel that suspends, and all that can bring it back."""

import os
import signal
import subprocess
import sys
import time
from itertools import product

import psutil
import pytest

from tests.gpusim.driver import blocking_call, holder
from tests.support.kernels import HIDDEN_TENSORFLOW, ROOT, environment, wait_until
from tests.support.simulator import RUNNING
from tests.suspension.notebooks import COMPILED, READ, STATE, Notebook, posted, taking
from tfalloc_magic.monitor import questions

WHOLE = repr(STATE)
PIN_THREAD = """
looks = []
def look(): looks.append(1)
def loop():
    while True: __import__("threading").Event().wait(0.02); look()
"""
"""What a DataLoader's pin thread does while no batch comes."""


@pytest.mark.core
def test_it_leaves_the_gpu_after_each_cell_and_comes_back_only_for_the_gpu(new_notebook, driver):
    notebook = new_notebook("suspend=now")
    assert notebook.suspended and notebook.machine.usage(0) == {}
    steps = driver.steps(notebook.pid)
    result = notebook.ok(
        "import gc, os, time\n!echo shell\ngc.collect(); time.sleep(0.2); sum(range(9))"
    )
    assert (result.stdout.strip(), result.stderr, result.value) == ("shell", "", "36")
    assert notebook.reply_to(notebook.client.complete("predi"))["matches"] == ["predict"]
    assert "predict" in str(notebook.reply_to(notebook.client.inspect("predict"))["data"])
    forked = "os.waitpid(os.fork() or os._exit(7), 0)[1] >> 8"
    assert notebook.ok(forked).value == "7"
    assert driver.steps(notebook.pid) == steps

    for call in ["predict()", *COMPILED.values()]:
        result = notebook.ok(call)
        assert result.value == WHOLE and result.text.count("Resumed in") == 1, call
        assert notebook.suspended


def test_a_default_timeout_of_sockets_does_not_reach_our_own(new_notebook, monkeypatch):
    notebook = new_notebook(mib=0, load=False)
    notebook.ok("import socket; socket.setdefaulttimeout(0.001)\n%load_ext tfalloc_magic")
    notebook.ok("%tfalloc suspend=now")
    notebook.take(1024)
    assert notebook.suspended
    result = notebook.ok("predict()")
    assert result.value == WHOLE and "Resumed in" in result.text
    monkeypatch.setenv("_TFALLOC_REGISTRY", notebook.machine.env["_TFALLOC_REGISTRY"])
    assert "predict" in questions.ask(notebook.pid, "kernel", timeout=60)["variables"]


def test_reading_the_gpus_needs_no_resume_unless_other_code_calls_nvml(new_notebook, driver):
    notebook = new_notebook("mem=2GB suspend=now")
    steps = driver.steps(notebook.pid)
    notebook.ok("%tfalloc\nimport tfalloc_magic, pynvml")
    assert notebook.eval("tfalloc_magic.snapshot().cards[0].used") == 0
    assert driver.steps(notebook.pid) == steps
    result = notebook.ok("pynvml.nvmlInit(); pynvml.nvmlDeviceGetCount()")
    assert result.value == "1" and "Resumed in" in result.text


def test_the_actions_and_a_timer(new_notebook):
    notebook = new_notebook(mib=0)
    assert "nothing to suspend" in notebook.ok("%tfalloc suspend").stdout
    notebook.take(1024)
    assert "1.5 GiB has left the GPU" in notebook.ok("%tfalloc suspend").stdout
    assert notebook.suspended
    assert "Resumed in" in notebook.ok("%tfalloc resume").text
    wait_until(lambda: notebook.machine.usage(0) == {notebook.pid: 1524})
    assert "not suspended" in notebook.ok("%tfalloc resume").stdout
    notebook.ok("%tfalloc suspend 0.2s")
    notebook.await_suspension()
    assert notebook.ok("%tfalloc suspend=off\npredict()").value == WHOLE
    assert not notebook.suspended


def test_an_administrator_turns_it_on_for_every_kernel(new_notebook, tmp_path):
    (profile := tmp_path / "profile_default").mkdir()
    line = 'c.InteractiveShellApp.extensions.append("tfalloc_magic")'
    (profile / "ipython_kernel_config.py").write_text(line)
    env = {"TFALLOC_DEFAULTS": "suspend=0.1s", "IPYTHONDIR": tmp_path}
    notebook = new_notebook(env=env, load=False)
    notebook.await_suspension()
    assert notebook.eval("predict()") == STATE
    jax_preallocates = "__import__('os').getenv('XLA_PYTHON_CLIENT_PREALLOCATE')"
    assert notebook.eval(jax_preallocates) == "false"
    notebook.ok("%tfalloc suspend=off")
    assert notebook.eval(jax_preallocates) is None


def test_the_debugger_shows_a_value_from_the_gpu(new_notebook):
    with_debugpy = {"PYTHONPATH": f"{HIDDEN_TENSORFLOW}{os.pathsep}{ROOT}"}
    notebook = new_notebook("suspend=now", env=with_debugpy)
    notebook.ok("model = type('Model', (), {'__repr__': lambda _: predict().decode()})()")

    def debug(command, **arguments):
        content = {"type": "request", "seq": 1, "command": command, "arguments": arguments}
        notebook.client.control_channel.send(notebook.client.session.msg("debug_request", content))
        return notebook.client.get_control_msg(timeout=120)["content"]

    assert debug("initialize", adapterID="python")["success"] and debug("attach")["success"]
    assert notebook.ok("1 + 1").stderr == "" and notebook.suspended
    variables = debug("inspectVariables")["body"]["variables"]
    assert [v["value"] for v in variables if v["name"] == "model"] == [STATE.decode()]
    notebook.await_suspension()


def test_a_waiting_thread_is_no_reason_to_stay_and_may_wake_it(new_notebook, tmp_path):
    os.mkfifo(tmp_path / "go")
    notebook = new_notebook()
    notebook.ok(f"""
        import threading
        seen = []
        def work():
            for call in (predict, lambda: {blocking_call(holding_gil=True)} or {READ}):
                open("go").read(); seen.append(call()); open(f"done{{len(seen)}}", "w").close()
        threading.Thread(target=work).start()
    """)
    notebook.ok("%tfalloc suspend=now")
    for count in (1, 2):
        notebook.await_suspension()
        (tmp_path / "go").write_text("")
        wait_until((tmp_path / f"done{count}").exists)
    notebook.await_suspension()
    assert notebook.eval("seen") == [STATE, STATE]


def test_a_thread_that_keeps_bringing_it_back_is_a_reason_to_stay(new_notebook, driver, tmp_path):
    notebook = new_notebook()
    notebook.ok("""
        import threading, time
        def work():
            for _ in range(12): time.sleep(0.4); predict()
        (thread := threading.Thread(target=work)).start()
    """)
    notebook.ok("%tfalloc suspend=0.05s")
    wait_until(lambda: "Restore" in dict(driver.steps(notebook.pid)))
    wait_until(lambda: not notebook.eval("time.sleep(0.01) or thread.is_alive()"))
    assert driver.steps(notebook.pid).count(("Restore", 0)) <= 3
    notebook.await_suspension()


def test_a_sleeping_thread_a_child_and_a_frameworks_own_thread_change_nothing(new_notebook, driver):
    notebook = new_notebook()
    notebook.ok(f"""
        import subprocess, threading, time
        threading.Thread(target=lambda: time.sleep(1000), daemon=True).start()
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        pinning = {{"__name__": "torch.utils.stand_in", "time": time}}
        exec({PIN_THREAD!r}, pinning)
        threading.Thread(target=pinning.pop("loop"), daemon=True).start()
        looks = pinning["looks"]
    """)
    notebook.ok("%tfalloc suspend=0.1s")
    notebook.await_suspension()
    first = notebook.eval("len(looks)")
    wait_until(lambda: notebook.eval("len(looks)") > first + 5)
    assert driver.steps(notebook.pid) == [("Lock", 0), ("Checkpoint", 0)]


def test_a_widgets_callback_resumes_it_and_may_fail(new_notebook):
    notebook = new_notebook("suspend=now")
    notebook.add_widget("b", "Button(); b.on_click(lambda _: print(predict()))")
    click = {"method": "custom", "content": {"event": "click"}}
    notebook.read_until(notebook.send_to_widget("b", click), lambda r: r.stdout == f"{WHOLE}\n")
    notebook.await_suspension()
    notebook.ok("import time; b.on_click(lambda _: print(flush=True) or time.sleep(100))")
    notebook.read_until(notebook.send_to_widget("b", click), lambda r: r.stdout.count("\n") == 2)
    notebook.interrupt()
    notebook.await_suspension()
    notebook.ok("b.comm.on_msg(lambda _: print(predict(), flush=True) or 1 / 0)")
    notebook.read_until(notebook.send_to_widget("b", click), lambda r: r.stdout)
    notebook.await_suspension()


def test_a_slider_that_is_moved_puts_the_timer_back(new_notebook):
    notebook = new_notebook("suspend=1h")
    notebook.add_widget("slider", "IntSlider()")

    def fires_at():
        return max(posted(notebook.machine, "Note", "e.time * (e.kind == 'suspends')"))

    first = wait_until(fires_at)
    assert 3500 < first - time.time() <= 3601
    move = {"method": "update", "state": {"value": 1}}
    wait_until(lambda: notebook.send_to_widget("slider", move) and fires_at() > first + 1)


@pytest.mark.core
def test_a_cpu_cell_runs_with_no_profiler(new_notebook):
    notebook = new_notebook("suspend=now")
    notebook.ok("import sys\ndef depth(n): return depth(n - 1) if n else sys.getprofile()")
    assert notebook.ok("import json\nprint(depth(3))").stdout == "None\n" and notebook.suspended


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_a_real_crash_is_still_a_crash_and_needs_no_room(new_notebook, library):
    notebook = new_notebook("suspend=now", mib=4096)
    with holder(notebook.machine, 6000):
        notebook.start(f"_c.{library}(None).strlen(None)")
        wait_until(lambda: not notebook.manager.is_alive())
    assert notebook.manager.provisioner.process.returncode == -signal.SIGSEGV


def test_faulthandler_does_not_displace_the_guard(new_notebook, tmp_path):
    notebook, faulting = new_notebook("suspend=now"), COMPILED["faulting call"]
    notebook.ok("import faulthandler; log = open('log', 'w')")
    for call, is_on in [("enable(log)", True), ("disable()", False), ("enable(log)", True)]:
        cell = f"faulthandler.{call}; faulthandler.is_enabled(), {faulting}"
        assert notebook.ok(cell).value == repr((is_on, STATE))
    notebook.start("predict(); _c.CDLL(None).strlen(None)")
    wait_until(lambda: not notebook.manager.is_alive())
    assert "Segmentation fault" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("victims", [[0], [1], [0, 1]], ids=["script", "guardian", "both"])
def test_the_death_of_a_helper_costs_nothing(new_notebook, victims):
    notebook = new_notebook("suspend=now")
    for call in (f"{blocking_call(holding_gil=True)} or {READ}", "predict()"):
        helpers = wait_until(notebook.guardians)
        killed = [helpers[min(at, len(helpers) - 1)] for at in victims]
        for helper in killed:
            helper.kill()
        # A kill takes a moment. The next test has a kernel that gets stuck within it.
        wait_until(lambda killed=killed: set(notebook.guardians()) - set(killed))
        assert notebook.ok(call).value == WHOLE


def test_a_kernel_that_is_stuck_without_helpers_can_be_resumed_from_outside(new_notebook, tmp_path):
    notebook = new_notebook("suspend=now")
    helpers = notebook.guardians()
    for helper in helpers:
        helper.suspend()
    mark = "_c.PyDLL(None).mkdir(b'stuck', 0o700)"  # It keeps the GIL, as the next call does.
    cell = notebook.start(f"{mark} or {blocking_call(holding_gil=True)} or {READ}")
    wait_until((tmp_path / "stuck").exists)
    for helper in helpers:
        helper.kill()
    toggle = (  # The calls that `cuda-checkpoint --toggle` makes.
        "from tfalloc_magic.gpus.checkpoint import Checkpointer\n"
        f"driver = Checkpointer({notebook.pid}); driver.do('Restore'); driver.do('Unlock')"
    )
    subprocess.run(
        [sys.executable, "-c", toggle], env=environment(notebook.machine.env), check=True
    )
    notebook.finish(cell)
    assert cell.value == WHOLE
    notebook.await_suspension()
    assert notebook.eval("predict()") == STATE


def test_helpers_die_just_before_and_after_each_of_the_drivers_calls(new_notebook, driver):
    notebook = new_notebook()
    for step, at_start in product(["Lock", "Checkpoint", "Restore", "Unlock"], [True, False]):
        # With the GIL taken, only the script can replace the guardian.
        both_die = at_start and step != "Restore"
        with driver.pause(step, at_start) as reached:
            call = COMPILED["blocking call" if both_die else "blocking call, with the GIL"]
            cell = notebook.start(f"%tfalloc suspend\n{call}")
            guardian = psutil.Process(reached())
            for helper in [guardian.parent()] * both_die + [guardian]:
                helper.kill()
        assert notebook.finish(cell, timeout=30).value == WHOLE, (step, at_start)
        assert notebook.machine.state(notebook.pid) == RUNNING


@pytest.mark.core
def test_a_shutdown_flushes_files_and_runs_exit_handlers_without_the_gpu(
    new_notebook, driver, tmp_path
):
    notebook = new_notebook("suspend=now")
    notebook.ok("""
        import atexit
        rows = open("rows", "w"); rows.writelines(f"{n}\\n" for n in range(100))
        atexit.register(lambda: open("handlers", "a").write("ran\\n"))
        atexit.register(predict)  # CuPy and JAX tidy up like this.
    """)
    process, helpers = notebook.manager.provisioner.process, notebook.guardians()
    notebook.interrupt()
    notebook.manager.shutdown_wait_time = 120
    notebook.manager.shutdown_kernel()
    assert process.returncode == 0
    assert len((tmp_path / "rows").read_text().split()) == 100
    assert (tmp_path / "handlers").read_text() == "ran\n"
    assert "Restore" not in dict(driver.steps(notebook.pid))
    wait_until(lambda: not any(h.is_running() and h.status() != "zombie" for h in helpers))


def test_a_script_that_suspends_and_fails_says_so_in_its_status(machine, tmp_path):
    (tmp_path / "job.ipy").write_text(
        f"%load_ext tfalloc_magic\n{taking(100)}\n"
        "def batches():\n    try: yield\n    finally: print('closed')\n"
        "next(left := batches())\n%tfalloc suspend\nraise ValueError"
    )
    command, env = [sys.executable, "-m", "IPython", "job.ipy"], {**machine.env, "IPYTHONDIR": "."}
    job = subprocess.run(command, cwd=tmp_path, env=environment(env), capture_output=True)
    assert job.returncode == 1 and b"has left the GPU" in job.stdout
    assert job.stdout.endswith(b"closed\n")


def test_tensorflow(machine, driver, tmp_path):
    with Notebook(machine, tmp_path, {}) as notebook:
        notebook.ok("%tfalloc suspend=now")
        notebook.ok("""
            import numpy as np, tensorflow as tf
            with tf.device("/GPU:0"):
                v = tf.Variable(np.arange(3.0)); t = tf.identity(v)
            box = __import__("types").SimpleNamespace(t=t)
        """)
        assert notebook.suspended
        assert "MiB has left" in notebook.ok("%tfalloc suspend").stdout  # It did not take the GPU.
        plot = "import matplotlib.pyplot as plt; plt.plot(np.arange(3)); plt.show()"
        assert notebook.ok(plot).stderr == ""
        for cell in ("v", "np.asarray(t)", "tf.constant([0.0, 1.0, 2.0])"):
            result = notebook.ok(cell)
            assert "[0., 1., 2.]" in result.value and "Resumed in" in result.text, cell
            assert notebook.suspended
        steps = driver.steps(notebook.pid)
        with holder(machine, 7500):
            notebook.ok("%tfalloc wait=0.1s")
            for cell in ("np.asarray(box.t)", "del v", "box = None"):  # Freeing needs the driver.
                assert "stays suspended" in notebook.fails(cell).error, cell
        time.sleep(60)  # The time is what is being tested. Its own thread polls the GPU meanwhile.
        assert driver.steps(notebook.pid) == steps
