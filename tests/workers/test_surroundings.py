"""A worker is forked from an old template, yet must find the kernel's present surroundings."""

import re
import sys

import pexpect
import pytest

from tests.support.kernels import environment, isolated


def test_the_folder_the_environment_and_the_path_are_current(kernel, tmp_path):
    kernel.isolated("pass")
    (tmp_path / "late_module.py").write_text("answer = 42")
    before = kernel.eval("__import__('os').getcwd()")
    kernel.ok(f"import os\nos.chdir({str(tmp_path)!r}); os.environ['LATE'] = 'yes'; os.umask(0o27)")
    try:
        result = kernel.isolated("""
            import late_module
            print(os.getcwd(), os.environ["LATE"], late_module.answer, oct(os.umask(0)))
        """)
    finally:
        kernel.ok(f"os.chdir({before!r}); os.umask(0o22)")
    assert result.stdout == f"{tmp_path} yes 42 0o27\n"


def test_workers_do_not_repeat_random_numbers(kernel):
    code = "import numpy, random\nprint(numpy.random.rand(), random.random())"
    numbers = [word for _ in range(3) for word in kernel.isolated(code).stdout.split()]
    assert len(set(numbers)) == 6


@pytest.mark.core
def test_open_files_and_exit_handlers_are_not_lost(kernel, tmp_path):
    kernel.isolated(f"""
        import atexit, pathlib
        log = open({str(tmp_path / "log")!r}, "w"); log.write("unflushed")
        atexit.register(pathlib.Path({str(tmp_path / "bye")!r}).touch);
    """)
    assert (tmp_path / "log").read_text() == "unflushed"
    assert (tmp_path / "bye").exists()


def test_a_thread_that_is_cut_short_is_named(kernel):
    result = kernel.isolated("""
        import threading, time
        threading.Thread(target=time.sleep, args=[300], name="uploader").start()
    """)
    assert "uploader" in result.stderr


@pytest.mark.core
def test_tensorboard_events_reach_the_disk(kernel, tmp_path):
    kernel.isolated(f"""
        import tensorflow as tf
        writers = [tf.summary.create_file_writer(f"{tmp_path}/{{n}}", max_queue=99) for n in "ab"]
        for writer in writers:
            with writer.as_default():
                for step in range(5): tf.summary.scalar("loss", 1.0, step=step)
    """)
    counts = [path.read_bytes().count(b"loss") for path in sorted(tmp_path.glob("*/events*"))]
    assert counts == [5, 5]


def test_a_kernel_that_has_used_tensorflow_can_still_isolate(new_kernel):
    kernel = new_kernel(env={"CUDA_VISIBLE_DEVICES": ""})
    kernel.ok("""
        import numpy as np, tensorflow as tf
        model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
        here = model.predict(np.ones((1, 2)))
    """)
    kernel.isolated("there = model.predict(np.ones((1, 2)))")
    assert kernel.eval("bool((here == there).all())")


def test_a_variable_that_tensorflow_reads_at_import(new_kernel):
    kernel = new_kernel(env={"CUDA_VISIBLE_DEVICES": ""})
    late = kernel.isolated("import os; os.environ['OMP_NUM_THREADS'] = '7'")
    assert "OMP_NUM_THREADS" in late.stderr and "next worker" in late.stderr
    result = kernel.isolated(
        "print(b'OMP_NUM_THREADS=7' in open('/proc/self/environ', 'rb').read())"
    )
    assert result.stdout == "True\n"
    assert "gpu=" in kernel.isolated("os.environ['CUDA_VISIBLE_DEVICES'] = '1'").stderr


def test_only_loglevel_quietens_the_python_logger(new_kernel):
    kernel = new_kernel(env={"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "2"})
    code = "import tensorflow as tf\ntf.get_logger().warning('mind this')"
    assert "mind this" not in kernel.isolated(code, "loglevel=error").text
    assert "mind this" in kernel.isolated(code).text


def test_terminal_ipython(tmp_path):
    arguments = ["-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"]
    env = environment({"IPYTHONDIR": tmp_path, "CUDA_VISIBLE_DEVICES": ""})
    ipython = pexpect.spawn(sys.executable, arguments, env=env, encoding="utf-8", timeout=120)

    def run(code):
        ipython.expect(r"In \[\d+\]: ")
        first, _, body = code.partition("\n")
        if body:
            code = f"get_ipython().run_cell_magic('tf_isolated', {first[13:]!r}, {body!r})"
        ipython.sendline(code)

    try:
        run("%load_ext tfalloc_magic")
        run(isolated("name = input('who' + '? ')\nname.upper()"))
        ipython.expect_exact("who? ")
        ipython.sendline("ada")
        ipython.expect(r"Out\[2\]: 'ADA'")
        ipython.expect("released")
        run(isolated("import time\nx = 6 * 7\nprint('sl' + 'eeping')\ntime.sleep(300)"))
        ipython.expect("sleeping")
        ipython.sendintr()
        ipython.expect("KeyboardInterrupt")
        run("print(name + '!', x)")
        ipython.expect(re.escape("ada! 42"))
    finally:
        ipython.close(force=True)
