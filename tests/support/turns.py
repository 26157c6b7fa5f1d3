"""Two containers that take turns on a GPU. It runs on the simulated driver and on a real one."""

from tests.gpusim.driver import hold, read, write
from tests.support.kernels import wait_until

# A function counts as a framework's if its module has a framework's name.
PREDICT = f"""
framework = {{**globals(), "__name__": "keras.stand_in"}}
exec({f"def predict(): return {read(3)}"!r}, framework)
predict = framework.pop("predict"); del framework
"""
CARD = "__import__('tfalloc_magic').snapshot().cards[0]"


def take_turns(ann, bob, mib):
    """Has the kernels of these two users each keep `mib` MiB, under shares that do not both fit."""

    def await_suspension(kernel, other):
        """A share is given up before the checkpoint ends, so the next turn may start sooner."""
        users = f"[p.user for p in {CARD}.suspended if p.container]"
        wait_until(lambda: kernel.eval(users) == [other])

    ann.ok("%tfalloc gpu=0 frac=0.6 suspend=demand wait=2m")
    ann.ok(f"{hold(mib)}\n{write(b'ann')}\n{PREDICT}")
    bob.ok("%tfalloc gpu=0 frac=0.6 suspend=demand wait=2m")
    await_suspension(bob, "ann")
    bob.ok(f"{hold(mib)}\n{write(b'bob')}\n{PREDICT}")
    for kernel, name, other in [(ann, "ann", "bob"), (bob, "bob", "ann")] * 2:
        result = kernel.ok("predict()")
        assert result.value == repr(name.encode())
        assert f"{other} (in another container) has reserved" in result.text
        await_suspension(kernel, other)
