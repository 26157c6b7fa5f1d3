"""The simulated driver checkpoints a process as the real one does, with the same traps."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, Popen
from sys import executable

import pytest

from tests.gpusim import driver
from tests.gpusim.driver import CAN_SUSPEND, Driver, blocking_call, faulting_call, hold
from tests.support.kernels import environment, wait_until
from tests.support.simulator import CHECKPOINTED, FAILED, LOCKED, RUNNING

FUTEX = "202"
INTERPRETER = """
import ctypes, signal, sys, threading
cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuInit(0)
for line in sys.stdin:
    answer = None
    exec(line)
    print(answer, flush=True)
"""


class Process:
    """A Python that has called `cuInit`, and runs the lines that it is sent."""

    def __init__(self, popen):
        self.popen, self.pid = popen, popen.pid

    def send(self, line):
        print(line, file=self.popen.stdin, flush=True)

    def answer(self):
        return self.popen.stdout.readline().strip()

    def run(self, line):
        self.send(line)
        assert self.answer() == "None"

    def ask(self, expression):
        self.send(f"answer = {expression}")
        return self.answer()

    def take(self, steps, target):
        """Makes the checkpoint calls on the target, and returns their results."""
        calls = (f"cuCheckpointProcess{step}({target.pid}, bytes(64))" for step in steps.split())
        return [int(self.ask(f"cuda.{call}")) for call in calls]


@pytest.fixture
def machine(new_machine):
    return new_machine("4096,8192/2048", **CAN_SUSPEND)


@pytest.fixture
def start(machine):
    def start(source=""):
        command, env = [executable, "-c", INTERPRETER], environment(machine.env)
        popen = stack.enter_context(Popen(command, env=env, stdin=PIPE, stdout=PIPE, text=True))
        stack.callback(popen.kill)
        process = Process(popen)
        process.run(source)
        return process

    with ExitStack() as stack:
        yield start


def futexes(pid):
    """Returns the address on which each thread that is in the futex system call waits."""
    calls = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/syscall"))
    return [call[1] for call in calls if call[0] == FUTEX]


def test_a_checkpoint_frees_the_memory_and_keeps_its_contents(machine, start):
    target, caller = start(f"{hold(3000)}; {driver.write(b'kept')}"), start()
    assert caller.take("Checkpoint Restore Unlock", target) == [driver.CUDA_ILLEGAL_STATE] * 3
    assert caller.take("Lock Checkpoint", target) == [0, 0]
    assert (machine.state(target.pid), machine.usage(0)) == (CHECKPOINTED, {})
    caller.run("import pynvml; pynvml.nvmlInit(); gpu = pynvml.nvmlDeviceGetHandleByIndex(0)")
    assert caller.ask("pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)") == "[]"
    assert target.ask("cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))") == "0"
    assert caller.take("Restore", target) == [0]
    assert (machine.state(target.pid), machine.usage(0)) == (LOCKED, {target.pid: 3500})
    assert caller.take("Unlock", target) == [0]
    assert (machine.state(target.pid), target.ask(driver.read(4))) == (RUNNING, "b'kept'")


def test_the_threads_of_a_locked_process_wait_on_one_address(start):
    target, caller = start(hold(1)), start()
    caller.take("Lock", target)
    target.run(f"threading.Thread(target=lambda: {blocking_call()}).start()")
    wait_until(lambda: futexes(target.pid))
    target.send(f"answer = {blocking_call(holding_gil=True)}")
    wait_until(lambda: len(found := futexes(target.pid)) == 2 and found[0] == found[1])
    caller.take("Unlock", target)
    assert target.answer() == "0"


def test_a_faulting_call_kills_a_process_with_no_handler(start):
    target = start(f"{hold(1)}; import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))")
    start().take("Lock Checkpoint", target)
    target.send(faulting_call())
    assert target.popen.wait() == -signal.SIGSEGV


def test_a_faulting_call_is_tried_again_until_the_restore(start):
    target, caller = start(hold(1)), start()
    target.run("libc = ctypes.CDLL(None); libc.signal(signal.SIGSEGV, libc.usleep)")
    caller.take("Lock Checkpoint", target)
    target.send(f"answer = {faulting_call()}")
    status = Path(f"/proc/{target.pid}/status")
    wait_until(lambda: "SigBlk:\t0000000000000400" in status.read_text())  # It is in the handler.
    caller.take("Restore Unlock", target)
    assert target.answer() == "0"


def test_a_restore_without_room_fails_for_good(machine, start):
    target, caller = start(hold(3000)), start()
    caller.take("Lock Checkpoint", target)
    with ThreadPoolExecutor() as pool, Driver(machine).pause("Restore", at_start=True) as reached:
        results = pool.submit(caller.take, "Restore", target)
        assert reached() == caller.pid
        rival = start(hold(3000))
    assert results.result() == [driver.CUDA_OUT_OF_MEMORY]
    rival.popen.kill()
    rival.popen.wait()
    assert caller.take("Restore", target) == [driver.CUDA_OPERATING_SYSTEM]
    assert (machine.state(target.pid), machine.usage(0)) == (FAILED, {})
    assert Driver(machine).steps(target.pid)[2:] == [("Restore", 2), ("Restore", 304)]


@pytest.mark.parametrize("source", [hold(1, managed=True), hold(1, 1)], ids=["managed", "mig"])
def test_some_memory_cannot_be_checkpointed(start, source):
    results = start().take("Lock Checkpoint Unlock", start(source))
    assert results == [0, driver.CUDA_NOT_SUPPORTED, 0]


def test_a_call_can_be_refused(machine, start):
    target, caller, faults = start(hold(1)), start(), Driver(machine)
    faults.refuse("Lock", 999)
    assert caller.take("Lock", target) == [999]
    faults.version(565)
    assert caller.take("Lock", target) == [driver.CUDA_NOT_SUPPORTED]


def test_cuda_gives_the_uuids_that_nvml_does(start):
    found = start("from tfalloc_magic.gpus.cuda import device_uuids").ask("device_uuids()")
    assert found == str([driver.uuid(0)[4:], driver.uuid(driver.slice_id(1, 0))[4:]])
