"""TensorBoard beside a worker."""

import json
import re
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from tests.support.kernels import wait_until
from tests.support.processes import alive


@pytest.mark.parametrize("reader", ["true", "false"])
def test_it_outlives_the_worker_and_takes_no_gpu_memory(new_machine, new_kernel, tmp_path, reader):
    machine = new_machine()
    kernel = new_kernel(env={**machine.env, "TMPDIR": tmp_path})
    kernel.ok("%tfalloc gpu=0 frac=0.5 isolate=all")
    kernel.ok("""
        import tensorflow as tf
        folder, writer = "my-logs", tf.summary.create_file_writer("my-logs")
        with tf.device("CPU:0"), writer.as_default():
            for step in range(5): tf.summary.scalar("loss", 1.0, step=step)
    """)
    kernel.ok("%tfalloc release")
    words = f"--logdir {{folder}} --host 127.0.0.1 --port 0 --load_fast={reader}"
    shown = kernel.ok(f"%load_ext tensorboard\n%tensorboard {words}")
    assert "already loaded" not in shown.text
    port = re.search(r"const port = (\d+)", str(shown.displays))[1]
    (board,) = (p for p in psutil.Process(kernel.pid).children() if "--logdir" in p.cmdline())
    try:
        kernel.ok("%tfalloc release")

        def scalars():
            plugin = f"http://127.0.0.1:{port}/data/plugin/scalars"
            get = build_opener(ProxyHandler({})).open
            return json.load(get(f"{plugin}/tags")) and json.load(
                get(f"{plugin}/scalars?run=.&tag=loss")
            )

        wait_until(lambda: len(scalars()) == 5)
        assert alive(board.pid)
        assert machine.usage(0) == machine.usage(1) == {}
    finally:
        board.terminate()
