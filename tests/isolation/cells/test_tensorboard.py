"""TensorBoard beside a worker."""

import json
import re
from urllib.request import ProxyHandler, build_opener

import psutil

from tests.support.kernels import wait_until
from tests.support.processes import alive


def scalars(port):
    """Returns the points of "loss" that a TensorBoard has read so far."""
    plugin = f"http://127.0.0.1:{port}/data/plugin/scalars"
    get = build_opener(ProxyHandler({})).open
    return json.load(get(f"{plugin}/tags")) and json.load(get(f"{plugin}/scalars?run=.&tag=loss"))


def test_it_outlives_the_worker_and_takes_no_gpu_memory(new_machine, new_kernel, tmp_path):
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
    # TensorBoard has two readers of events, and the slow one uses TensorFlow.
    for load, fast in [("%load_ext tensorboard\n", "true"), ("", "false")]:
        words = f"--logdir {{folder}} --host 127.0.0.1 --port 0 --load_fast={fast}"
        shown = kernel.ok(f"{load}%tensorboard {words}")
        assert "already loaded" not in shown.text
        port = re.search(r"const port = (\d+)", str(shown.displays))[1]
        children = psutil.Process(kernel.pid).children()
        (server,) = (p for p in children if alive(p.pid) and f"--load_fast={fast}" in p.cmdline())
        try:
            kernel.ok("%tfalloc release")
            wait_until(lambda port=port: len(scalars(port)) == 5)
            assert alive(server.pid)
            assert machine.usage(0) == machine.usage(1) == {}
        finally:
            server.terminate()
