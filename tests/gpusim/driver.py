"""Makes the simulated driver misbehave, and puts users on its GPUs. See README.md."""

import contextlib
import subprocess
import sys

from tests.support.kernels import environment, wait_until

NOT_SUPPORTED, NO_PERMISSION, NOT_LOADED, LOST, MISMATCH = 3, 4, 9, 15, 18
CUDA_OUT_OF_MEMORY, CUDA_NO_DEVICE, CUDA_OPERATING_SYSTEM = 2, 100, 304
CUDA_ILLEGAL_STATE, CUDA_NOT_SUPPORTED, CUDA_MISMATCH = 401, 801, 803
LIBRARY_NOT_FOUND = 12
PROHIBITED, EXCLUSIVE = 2, 3
ANY = -1

CAN_SUSPEND = {"GPUSIM_DRIVER": "570"}
"""`new_machine("16384", **CAN_SUSPEND)` has a driver that can checkpoint processes."""


def slice_id(card, number):
    """Returns what the ledger calls a MIG slice."""
    return 100 * (card + 1) + number


def uuid(card):
    """Returns the UUID of a GPU, or of a `slice_id`."""
    kind, seed = ("MIG", card) if card >= 100 else ("GPU", card + 1)
    return f"{kind}-{0x9E3779B9 * seed % 2**32:08x}-5157-4000-8000-{card:012x}"


def hold(mib, device=0, *, managed=False):
    """Returns source that takes `mib` MiB, and a context's 500 once, without TensorFlow."""
    allocate = "cuMemAllocManaged" if managed else "cuMemAlloc_v2"
    return (
        "import ctypes as _c; _cuda, _at = _c.CDLL('libcuda.so.1'), _c.c_void_p(); "
        f"assert not (_cuda.cuInit(0) or _cuda.cuDevicePrimaryCtxRetain(_c.byref(_at), {device}) "
        "or _cuda.cuCtxSetCurrent(_at) "
        f"or _cuda.{allocate}(_c.byref(_at), _c.c_size_t({mib} << 20), 1)); "
        "_context = _c.c_void_p(); _cuda.cuCtxGetCurrent(_c.byref(_context))"
    )


def _call(call, library="_cuda"):
    # A context is current in one thread only, and the source may run in another.
    return f"(_cuda.cuCtxSetCurrent(_context) or {library}.{call})"


def write(data):
    """Returns source that copies these bytes to the memory that `hold` took last."""
    return f"assert not {_call(f'cuMemcpyHtoD_v2(_at, {data!r}, _c.c_size_t({len(data)}))')}"


def read(size):
    """Returns an expression for the first bytes of the memory that `hold` took last."""
    copy = _call(f"cuMemcpyDtoH_v2(_to, _at, _c.c_size_t({size}))")
    return f"(lambda _to: {copy} or _to.raw)(_c.create_string_buffer({size}))"


def blocking_call(*, holding_gil=False):
    """Returns an expression, for use after `hold`, that is 0 once the process is unlocked."""
    call = "cuMemGetInfo_v2(_c.byref(_c.c_size_t()), _c.byref(_c.c_size_t()))"
    return _call(call, _library(holding_gil))


def faulting_call(*, holding_gil=False):
    """Returns an expression like `blocking_call` that raises SIGSEGV while checkpointed."""
    return _call("cuStreamSynchronize(None)", _library(holding_gil))


def _library(holding_gil):
    return "_c.PyDLL('libcuda.so.1')" if holding_gil else "_cuda"


@contextlib.contextmanager
def holder(machine, mib, device=0, *, then="", arguments=(), env=None):
    """Yields a process that holds memory as `hold` does, and has run the source `then`."""
    source = f"{hold(mib, device)}\n{then}\nprint(flush=True)\nimport sys; sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", source, *arguments],
        env=environment({**machine.env, **(env or {})}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout.readline(), "the holder failed"
            yield process
        finally:
            process.kill()


class Driver:
    """The driver of one `Machine`. Each change takes effect at once, in running processes too."""

    def __init__(self, machine):
        self._machine = machine
        self._ledger = machine.ledger
        self._faults = {}

    def _write(self, name, lines):
        draft = self._ledger / "draft"
        draft.write_text("".join(f"{line}\n" for line in lines))
        draft.replace(self._ledger / name)

    def _notes(self, name):
        """Returns the pid, the step and a number from each whole line of a file of the driver's."""
        path = self._ledger / name
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [
            (int(pid), function.removeprefix("cuCheckpointProcess"), int(number))
            for pid, function, number in map(str.split, lines)
        ]

    def fail(self, prefix, code=NOT_SUPPORTED, card=ANY):
        """Makes the functions whose names start with `prefix` return `code`."""
        self._faults[prefix, card] = code
        self._write("faults", (f"{p} {c} {value}" for (p, c), value in self._faults.items()))

    def unload(self):
        self.fail("nvml", NOT_LOADED)
        self.fail("cuInit", CUDA_NO_DEVICE)

    def mismatch(self):
        self.fail("nvml", MISMATCH)
        self.fail("cuInit", CUDA_MISMATCH)

    def lose(self, card):
        self.fail("nvmlDevice", LOST, card)

    def hide_process_memory(self, card=ANY):
        """Lists processes with no figure for their memory, as under WSL."""
        self.fail("hide", 1, card)

    def list_host_pids(self):
        """Lists every process under its pid on the host, as older drivers do in a container."""
        self.fail("hostpids", 1)

    def delay(self, seconds, card=ANY):
        """Makes each memory query take this long."""
        self.fail("delay", int(seconds * 1000), card)

    def load(self, card, percent):
        self.fail("load", percent, card)

    def version(self, major):
        """Changes the driver's version. Below 570 it has CUDA 12.5 and cannot checkpoint."""
        self.fail("version", major)

    def entry_size(self, size):
        """Spaces the entries of process lists this many bytes apart. Early 535 has 32."""
        self.fail("entry", size)

    def compute_mode(self, mode, card=ANY):
        self.fail("mode", mode, card)

    def mps_server(self, pid):
        """Makes a pid of `others` the MPS server, which lets clients onto an exclusive GPU."""
        self.fail("mps", pid)

    def integrate(self):
        """Makes the GPUs share the host's memory, for which NVML has no figures, as on a GB10."""
        self.fail("integrated", 1)
        self.fail("nvmlDeviceGetMemoryInfo")

    def without_nvml(self):
        """Makes NVML's bindings report that there is no library, while CUDA works."""
        self.fail("nvmlInit", LIBRARY_NOT_FOUND)

    def state(self, pid):
        """Returns the checkpoint state of a process: see `Machine.state`."""
        return self._machine.state(pid)

    def steps(self, pid):
        """Returns the checkpoint calls made on a process, as in `[("Lock", 0), ...]`."""
        return [(step, code) for target, step, code in self._notes("calls") if target == pid]

    def refuse(self, step, code=CUDA_NOT_SUPPORTED):
        """Makes a checkpoint call, such as "Lock", return the code and change nothing."""
        self.fail(f"cuCheckpointProcess{step}", code)

    def ruin_checkpoints(self):
        """Makes Checkpoint fail, and leave the state FAILED."""
        self.fail("ruin", 1)

    @contextlib.contextmanager
    def pause(self, step, at_start=False):
        """Keeps a checkpoint call, such as "Restore", from returning until the block ends.

        A real restore takes its memory in the first 30 ms, and then copies. So a call has had its
        effect by the time of the pause, unless that is `at_start`.

        Yields a function that waits for a process to make the call, and returns that one's pid.
        """
        when = "before" if at_start else "during"
        earlier, key = len(self._notes("paused")), f"{when}:cuCheckpointProcess{step}"

        def callers():
            return [pid for _, name, pid in self._notes("paused")[earlier:] if name == step]

        self.fail(key, 1)
        try:
            yield lambda timeout=60: wait_until(callers, timeout)[0]
        finally:
            self.fail(key, 0)

    def others(self, card, mib_by_pid):
        """Makes NVML list these pids, even if they do not exist. Pid 0 is used but unlisted."""
        self._write(f"others.{card}", (f"{pid} {mib << 20}" for pid, mib in mib_by_pid.items()))

    def recover(self):
        """Ends every fault, and removes the `others`."""
        self._faults.clear()
        for path in [self._ledger / "faults", *self._ledger.glob("others.*")]:
            path.unlink(missing_ok=True)
