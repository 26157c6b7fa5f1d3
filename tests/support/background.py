"""Cells that leave work running, and cells that leave only housekeeping.

Each piece of work goes on until the test writes to the pipe `gate` in the working folder.
"""

import os
from contextlib import suppress

from tests.support.kernels import wait_until

PRELUDE = """
import asyncio, concurrent.futures as cf, logging.handlers, multiprocessing as mp, os, pathlib
import queue, subprocess, sys, threading, time
import tfalloc_magic
sys.path.append(os.path.abspath("packages"))
import library

def job():
    pathlib.Path("done").write_text(pathlib.Path("gate").read_text())

def poll():
    with open("gate", "r+b", buffering=0) as gate:
        os.set_blocking(gate.fileno(), False)
        while not (data := gate.read(9)): yield
    pathlib.Path("done").write_bytes(data)

def nap():
    for _ in poll(): time.sleep(0.02)

async def download():
    for _ in poll(): await asyncio.sleep(0.02)
"""

LIBRARY = '''
"""Stands for any installed library that tfalloc has never heard of."""
import asyncio, os, pathlib, socket, subprocess, sys, threading, time

def start(target, *arguments, daemon=True):
    threading.Thread(target=target, args=arguments, daemon=daemon, name="library").start()

def heartbeat():
    while threading.main_thread().is_alive():
        time.sleep(0.05)

def listen():
    ours, theirs = socket.socketpair()
    ours.recv(1)

def service():
    return subprocess.Popen(["sh", "-c", "cat; true"], stdin=subprocess.PIPE)

def keep_alive():
    async def ping():
        while True:
            await asyncio.sleep(0.05)
    return asyncio.ensure_future(ping())

def save():
    pathlib.Path("done").write_text(pathlib.Path("gate").read_text())

async def fetch():
    gate = os.open("gate", os.O_RDWR)
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(gate, ready.set)
    await ready.wait()
    loop.remove_reader(gate)
    data = os.read(gate, 9)
    os.close(gate)
    pathlib.Path("done").write_bytes(data)

def compute():
    with open("gate", "r+b", buffering=0) as gate:
        os.set_blocking(gate.fileno(), False)
        while not (data := gate.read(9)): sum(range(10_000))
    pathlib.Path("done").write_bytes(data)

def compute_elsewhere():
    if not os.fork():
        compute()
        os._exit(0)

def generated():
    exec("def beat(): heartbeat()", names := {"heartbeat": heartbeat})
    start(names["beat"])

def later(function):
    timer = threading.Timer(0.5, function)
    timer.daemon, timer.name = True, "later"
    timer.start()
'''

COPY = "cat gate > done"

WORK = {
    # name: (cell, the start of its phrase)
    "thread on I/O": ("threading.Thread(target=job, name='train').start()", "thread train"),
    "sleeping daemon": ("threading.Thread(target=nap, daemon=True).start()", "thread Thread-"),
    "library's function in a daemon": (
        "threading.Thread(target=library.save, daemon=True).start()",
        "thread Thread-",
    ),
    "raw thread": ("import _thread; _thread.start_new_thread(job, ())", "thread "),
    "Timer": ("threading.Timer(0.5, library.save).start()", "thread Thread-"),
    "library's Timer": ("library.later(job)", "thread later"),
    "library's thread in our code": ("library.start(job)", "thread library"),
    "library's thread that computes": ("library.start(library.compute)", "thread library"),
    "library's thread that saves": ("library.start(library.save, daemon=False)", "thread library"),
    "library's process that computes": ("library.compute_elsewhere()", "process "),
    "thread pool": (
        "pool = cf.ThreadPoolExecutor(1); pool.submit(time.sleep, 0.1); pool.submit(library.save)",
        "a pool's tasks",
    ),
    "process pool": ("pool = cf.ProcessPoolExecutor(1); pool.submit(job)", "a pool's tasks"),
    "mp.Pool": ("pool = mp.Pool(1); pool.apply_async(job)", "a pool's tasks"),
    "mp.Process": ("mp.Process(target=job, daemon=True).start()", "process "),
    "below a fork server": (
        "mp.get_context('forkserver').Process(target=library.save).start()",
        "process ",
    ),
    "Executor": ("pool = tfalloc_magic.Executor(1); pool.submit(job)", "a sweep"),
    "task": ("task = asyncio.create_task(download())", "task download"),
    "library's coroutine": ("task = asyncio.ensure_future(library.fetch())", "task fetch"),
    "call_later": (
        """
        def again(steps):
            if next(steps, "over") is None: asyncio.get_running_loop().call_later(0.2, again, steps)
        again(poll())
        """,
        "timer again",
    ),
    "callback": ("asyncio.get_running_loop().call_later(0.1, job)", "the main thread"),
    "Popen": (f"subprocess.Popen({COPY!r}, shell=True)", "process "),
    "nohup": (f"os.system('nohup {COPY} 2>/dev/null &')", "process "),
    "%%bash --bg": (f"%%bash --bg\n{COPY}", "process "),
}

HOUSEKEEPING = """
import tqdm
bar = tqdm.tqdm(total=1, file=open(os.devnull, "w"))
logging.handlers.QueueListener(queue.Queue(), logging.NullHandler()).start()
pools = [cf.ThreadPoolExecutor(2), cf.ProcessPoolExecutor(2)]
pools.append(cf.ProcessPoolExecutor(1, mp.get_context("spawn")))
assert [pool.submit(abs, -1).result() for pool in pools] == [1] * 3
pools += [mp.Pool(2), mp.pool.ThreadPool(2), mp.get_context("forkserver").Pool(1)]
assert [pool.apply(abs, [-1]) for pool in pools[3:]] == [1] * 3
manager, messages = mp.Manager(), mp.Queue()
messages.put(manager.dict().get(0))
library.start(library.heartbeat), library.start(library.heartbeat, daemon=False)
library.start(library.listen), library.generated()
service, pings = library.service(), library.keep_alive()
zombie = subprocess.Popen(["true"])
asyncio.get_running_loop().call_later(300, job).cancel()
assert tfalloc_magic.isolated(abs)(-1) == 1
"""


def prepare(folder):
    """Gives a working folder the gate, and a library as `pip install --target` leaves it."""
    os.mkfifo(folder / "gate")
    (folder / "packages" / "library-1.dist-info").mkdir(parents=True)
    (folder / "packages" / "library.py").write_text(LIBRARY)
    return folder


def open_gate(folder):
    """Lets the work finish, and waits until it has."""

    def write():
        with suppress(OSError):  # Nobody reads it yet.
            gate = os.open(folder / "gate", os.O_WRONLY | os.O_NONBLOCK)
            os.write(gate, b"finished")
            os.close(gate)
            return True

    wait_until(write)
    wait_until(lambda: (folder / "done").exists() and (folder / "done").read_text() == "finished")
    (folder / "done").unlink()
