"""Makes the simulated driver misbehave, and puts users on its GPUs. See README.md."""

import contextlib
import subprocess
import sys

from tests.support.kernels import environment

NOT_SUPPORTED, NO_PERMISSION, NOT_LOADED, LOST, MISMATCH = 3, 4, 9, 15, 18
CUDA_NO_DEVICE, CUDA_MISMATCH = 100, 803
ANY = -1


def slice_id(card, number):
    """Returns what the ledger calls a MIG slice."""
    return 100 * (card + 1) + number


def uuid(card):
    """Returns the UUID of a GPU, or of a `slice_id`."""
    kind, seed = ("MIG", card) if card >= 100 else ("GPU", card + 1)
    return f"{kind}-{0x9E3779B9 * seed % 2**32:08x}-5157-4000-8000-{card:012x}"


def hold(mib, device=0):
    """Returns source that takes `mib` MiB, and a context's 500 once, without TensorFlow."""
    return (
        "import ctypes as _c; _cuda, _at = _c.CDLL('libcuda.so.1'), _c.c_void_p(); "
        f"assert not (_cuda.cuInit(0) or _cuda.cuDevicePrimaryCtxRetain(_c.byref(_at), {device}) "
        "or _cuda.cuCtxSetCurrent(_at) "
        f"or _cuda.cuMemAlloc_v2(_c.byref(_at), _c.c_size_t({mib} << 20)))"
    )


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
        self._ledger = machine.ledger
        self._faults = {}

    def _write(self, name, lines):
        draft = self._ledger / "draft"
        draft.write_text("".join(f"{line}\n" for line in lines))
        draft.replace(self._ledger / name)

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

    def delay(self, seconds, card=ANY):
        """Makes each memory query take this long."""
        self.fail("delay", int(seconds * 1000), card)

    def load(self, card, percent):
        self.fail("load", percent, card)

    def others(self, card, mib_by_pid):
        """Makes NVML list these pids, even if they do not exist. Pid 0 is used but unlisted."""
        self._write(f"others.{card}", (f"{pid} {mib << 20}" for pid, mib in mib_by_pid.items()))

    def recover(self):
        """Ends every fault, and removes the `others`."""
        self._faults.clear()
        for path in [self._ledger / "faults", *self._ledger.glob("others.*")]:
            path.unlink(missing_ok=True)
