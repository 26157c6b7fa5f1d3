"""Times transfers: a model's round trip, the cost of unused ones, arrays, and growth.

Both ends of a link run in one process, so these figures leave out the start of a worker.
"""

import gc
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.table import Row


def timed(action):
    """Returns the seconds that an action takes."""
    gc.collect()
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def best(action, repeats=3):
    return min(timed(action) for _ in range(repeats))


class Exchange:
    """One cell's exchange: `go` and `come_back` are what transferring its values costs."""

    def __init__(self, kernel, source):
        from tfalloc_magic.isolation.frameworks.lifecycle import register
        from tfalloc_magic.isolation.transfer.link import KernelLink
        from tfalloc_magic.isolation.transfer.worker_link import WorkerLink

        register()
        self.source = source
        self.link, self.end = KernelLink(kernel), WorkerLink({"__name__": "__main__"})

    def go(self):
        self.end.receive(self.link.send_inputs(self.source)[0])

    def run(self):
        exec(self.source, self.end.namespace)

    def come_back(self):
        self.link.receive(self.end.send_final())

    def cost(self):
        """Runs the cell, and returns the seconds that its values took both ways."""
        there = timed(self.go)
        self.run()
        return there + timed(self.come_back)


def models():
    """Times the round trip of a model, and a cell beside models that it does not use."""
    import numpy as np
    from tensorflow import keras

    model, image = keras.applications.ResNet50(weights=None), np.ones((1, 224, 224, 3), "f4")
    kernel = {"__name__": "__main__"}

    def park(name):
        exchange = Exchange(kernel, "pass")
        exchange.go()
        exchange.end.namespace[name] = model
        exchange.come_back()

    def round_trip():
        park("model")
        exchange = Exchange(kernel, "model")
        exchange.go()
        return exchange.end.namespace["model"]

    def through_a_file():
        with tempfile.TemporaryDirectory() as folder:
            model.save(path := os.path.join(folder, "model.keras"))
            keras.models.load_model(path)

    assert np.array_equal(round_trip()(image), model(image))
    ours, theirs = best(round_trip), best(through_a_file)
    for index in range(10):
        park(f"old_{index}")
    among, alone = (min(Exchange(ns, "x = 1").cost() for _ in range(20)) for ns in (kernel, {}))
    return [
        Row(
            "ResNet50: park it and load it again",
            ours,
            theirs,
            "save and load a .keras file",
            goal="at most 0.5",
            met=ours <= theirs / 2,
        ),
        Row(
            "A cell's values beside ten parked ResNet50s",
            among * 1e3,
            alone * 1e3,
            "an empty namespace",
            "ms",
            goal="at most 1 ms more",
            met=among - alone <= 1e-3,
        ),
    ]


def growth(what, make, source, usual):
    """Compares a cell's transfer at ten times the usual size with that at the usual size."""

    def cost(size):
        return min(Exchange(make(size), source).cost() for _ in range(3))

    small, large = cost(usual), cost(10 * usual)
    return Row(what, large, small, "a tenth of that", goal="about 10", met=large <= 13 * small)


def data():
    """Times large arrays and many variables."""
    import numpy as np

    from tfalloc_magic.system.syscalls import new_fd

    array = np.ones(2**30, "u1")

    def write():
        with open(new_fd(), "wb") as file:
            start = time.perf_counter()
            file.write(array.data)
            return time.perf_counter() - start

    def give_back():
        exchange = Exchange({}, "pass")
        exchange.go()
        exchange.end.namespace["array"] = array
        return timed(exchange.come_back)

    ours, floor = map(min, zip(*((give_back(), write()) for _ in range(4)), strict=True))
    return [
        Row(
            "Pack and unpack a 1 GiB array",
            ours,
            floor,
            "one write() to a memfd",
            goal="at most 1.3",
            met=ours <= 1.3 * floor,
        ),
        growth(
            "10,000 variables in, changed and back",
            lambda count: {f"v{index}": [index] for index in range(count)},
            "[v.append(1) for k, v in list(globals().items()) if k[0] == 'v']",
            1000,
        ),
        growth(
            "A 640 MiB array in, changed and back",
            lambda size: {"a": np.ones(size, "u1")},
            "a += 1",
            64 << 20,
        ),
    ]


def measure() -> list[Row]:
    """Returns the rows of this benchmark."""
    # In processes of their own, since this one must not load TensorFlow.
    rows = []
    for part in (models, data):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows += pool.submit(part).result()
    return rows
