"""A kernel that suspends, and all that can bring it back."""

import os
import signal
import subprocess
import sys

import pytest

from tests.gpusim.driver import blocking_call, faulting_call
from tests.support.kernels import Result, environment, wait_until
from tests.support.simulator import RUNNING
from tests.suspension.notebooks import READ, STATE, Notebook
from tfalloc_magic.monitor import questions

WHOLE = repr(STATE)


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

    calls = [f"{blocking_call(holding_gil=gil)} or {READ}" for gil in (False, True)]
    calls += [f"{faulting_call(holding_gil=gil)} or {READ}" for gil in (False, True)]
    for call in ["predict()", *calls]:
        result = notebook.ok(call)
        assert result.value == WHOLE and result.stderr.count("Resumed in") == 1, call
        assert notebook.suspended


def test_a_default_timeout_of_sockets_does_not_reach_our_own(new_notebook, monkeypatch):
    notebook = new_notebook(mib=0, load=False)
    notebook.ok("import socket; socket.setdefaulttimeout(0.001)\n%load_ext tfalloc_magic")
    notebook.ok("%tfalloc suspend=now")
    notebook.take(1024)
    assert notebook.suspended
    result = notebook.ok("predict()")
    assert result.value == WHOLE and "Resumed in" in result.stderr
    monkeypatch.setenv("_TFALLOC_REGISTRY", notebook.machine.env["_TFALLOC_REGISTRY"])
    assert "predict" in questions.ask(notebook.pid, "kernel", timeout=60)["variables"]


def test_reading_the_gpus_needs_no_resume_unless_other_code_calls_nvml(new_notebook, driver):
    notebook = new_notebook("mem=2GB suspend=now")
    steps = driver.steps(notebook.pid)
    notebook.ok("%tfalloc\nimport tfalloc_magic, pynvml")
    assert notebook.eval("tfalloc_magic.snapshot().cards[0].used") == 0
    assert driver.steps(notebook.pid) == steps
    result = notebook.ok("pynvml.nvmlInit(); pynvml.nvmlDeviceGetCount()")
    assert result.value == "1" and "Resumed in" in result.stderr


def test_the_actions_and_a_timer(new_notebook):
    notebook = new_notebook(mib=0)
    assert "nothing to suspend" in notebook.ok("%tfalloc suspend").stdout
    notebook.take(1024)
    assert "1.5 GiB has left the GPU" in notebook.ok("%tfalloc suspend").stdout
    assert notebook.suspended
    assert "Resumed in" in notebook.ok("%tfalloc resume").stderr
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
    notebook = new_notebook("suspend=now")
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


def test_work_in_the_background_comes_first_and_may_wake_it(new_notebook, tmp_path):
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
    assert not notebook.suspended
    for count in (1, 2):
        assert "at work: thread" in notebook.ok("%tfalloc suspend").stdout
        assert notebook.suspended
        (tmp_path / "go").write_text("")
        wait_until((tmp_path / f"done{count}").exists)
    notebook.await_suspension()
    assert notebook.eval("seen") == [STATE, STATE]


def test_a_widgets_callback(new_notebook):
    notebook = new_notebook("suspend=now")
    notebook.ok(
        "import ipywidgets; b = ipywidgets.Button(); b.on_click(lambda _: print(predict()))"
    )
    content = {"method": "custom", "content": {"event": "click"}}
    click = notebook.client.session.msg(
        "comm_msg", {"comm_id": notebook.eval("b.model_id"), "data": content}
    )
    notebook.client.shell_channel.send(click)
    notebook.read_until(Result(click["msg_id"]), lambda r: r.stdout == f"{WHOLE}\n")
    notebook.await_suspension()


@pytest.mark.parametrize(
    ("library", "death"), [("CDLL", signal.SIGSEGV), ("PyDLL", signal.SIGABRT)]
)
def test_a_real_crash_is_still_a_crash(new_notebook, library, death):
    notebook = new_notebook("suspend=now")
    notebook.start(f"_c.{library}(None).strlen(None)")
    wait_until(lambda: not notebook.manager.is_alive())
    assert notebook.manager.provisioner.process.returncode == -death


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


@pytest.mark.parametrize("step", ["Checkpoint", "Restore"])
def test_a_guardian_dies_between_two_of_the_drivers_calls(new_notebook, driver, step):
    notebook = new_notebook()
    with driver.pause(step) as reached:
        cell = notebook.start(f"%tfalloc suspend\n{blocking_call(holding_gil=True)} or {READ}")
        os.kill(reached(), 9)
    notebook.finish(cell)
    assert notebook.eval("predict()") == STATE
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


def test_tensorflow(machine, tmp_path):
    with Notebook(machine, tmp_path, {}) as notebook:
        notebook.ok("%tfalloc suspend=now")
        notebook.ok("""
            import numpy as np, tensorflow as tf
            with tf.device("/GPU:0"):
                v = tf.Variable(np.arange(3.0)); t = tf.identity(v)
        """)
        assert notebook.suspended
        assert "MiB has left" in notebook.ok("%tfalloc suspend").stdout  # It did not take the GPU.
        plot = "import matplotlib.pyplot as plt; plt.plot(np.arange(3)); plt.show()"
        assert notebook.ok(plot).stderr == ""
        for cell in ("v", "np.asarray(t)", "tf.constant([0.0, 1.0, 2.0])"):
            result = notebook.ok(cell)
            assert "[0., 1., 2.]" in result.value and "Resumed in" in result.stderr, cell
            assert notebook.suspended
