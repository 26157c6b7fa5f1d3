"""One share for a process's frameworks and for its programs, on the simulated driver.

Only TensorFlow runs on that driver. tests/real_gpu/test_frameworks.py has the others.
"""

import os
import sys
import textwrap

import pytest

from tests.gpusim.driver import hold
from tests.support.kernels import WITHOUT_TENSORFLOW
from tests.support.scripts import command, run
from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import parse
from tfalloc_magic.shares.memory import jax
from tfalloc_magic.shares.plan import Grant, Plan
from tfalloc_magic.system.units import GIB, MIB

# A framework that takes its memory from the driver, and can change its limit as PyTorch can.
TOY = f"""
from tfalloc_magic.shares.memory.binding import BoundFramework
from tfalloc_magic.shares import frameworks

class Toy(BoundFramework):
    name, module, taken = "Toy", "toy", 0
    def is_on_gpu(self): return self.has_started()
    def held(self, position): return self.taken << 20
    def take(self, mib):
        self.start()
        exec({hold("MIB")!r}, {{"MIB": mib}})
        self.taken += mib
        return self.limits[0] >> 20

toy = Toy()
frameworks.registered[toy] = toy.install_cap
from tfalloc_magic.shares.process import this_process
"""
# The import stands for that of any framework: it makes the program join the share.
JOIN = "import importlib.util; importlib.util.find_spec('torch')\n"
CHILD = f"{JOIN}{TOY}\nimport sys; print(toy.take(int(sys.argv[1])), flush=True); sys.stdin.read()"
START = f"""
import subprocess
def start(mib, **options):
    pipes = dict(stdin=-1, stdout=-1, stderr=-1, text=True)
    return subprocess.Popen([sys.executable, "-c", {CHILD!r}, str(mib)], **pipes, **options)
"""


def test_tensorflow_gets_what_another_framework_has_left(forker, new_machine):
    source = """
        tfalloc("gpu=0 mem=4GB cap=all growth=off")
        tell(toy.take(2000))
        take(1)
        this_process.budget.refresh()
        tell([footprint(), toy.limits[0] >> 20])
    """
    output = forker.run(TOY + textwrap.dedent(source), new_machine().env)
    assert output.told == [4096 - 768, [{"0": 4096 - 768 // 4}, 2000]]
    (notice,) = output.notices
    assert "TensorFlow gets only" in notice and "held by Toy" in notice


def test_programs_draw_on_the_unused_part(new_machine):
    source = """
        tfalloc("gpu=0 mem=4GB cap=all")
        toy.take(500)
        from tfalloc_magic.gpus.registry import Posting, Reservation
        uuid = this_process.plan.grants[0].uuid
        in_the_queue = Posting(Reservation(1, uuid, 16 << 30, "waiting"))
        first = start(1000); tell(int(first.stdout.readline()))
        second = start(400); tell(int(second.stdout.readline()))
        tell(start(1).communicate()[1])
        this_process.budget.refresh(); tell(toy.limits[0] >> 20)
        tell(second.communicate()[1]); first.communicate()
        this_process.budget.refresh(); tell(toy.limits[0] >> 20)
        this_process.hold.defer(None)
        tell([name for name in os.environ if "TFALLOC_SHARE" in name or "CUPY" in name])
    """
    told = run(TOY + START + textwrap.dedent(source), new_machine().env).told
    first, second, refusal, beside, notice, alone, left_over = told
    assert (first, second) == (4096 - 1000 - 768, 4096 - 1000 - 1500 - 768)
    assert "Toy cannot start: the share of 4 GiB on GPU 0 is used up" in refusal
    assert "Toy gets only 828 MiB" in notice
    assert (beside, alone, left_over) == (4096 - 1500 - 900 - 768, 4096 - 768, [])


def test_forks_share_one_reservation_and_a_program_can_queue(new_machine):
    source = """
        import multiprocessing
        from tfalloc_magic.gpus import registry
        tfalloc("mem=6GB cap=all wait=3m")
        def limit(mib): return toy.take(mib)
        pools = [multiprocessing.get_context("fork").Pool(1) for _ in range(3)]
        tell([pool.apply(limit, [1200]) for pool in pools])
        tell(sorted(r.size >> 20 for r in registry.read(registry.Reservation) if r.owner))
        late = start(1); tell(late.stderr.readline())
        for pool in pools: pool.terminate(); pool.join()
        tell(int(late.communicate()[0]) >= 6144 // 3 - 768)
    """
    told = run(TOY + START + textwrap.dedent(source), new_machine("8192").env).told
    limits, borrowed, waiting, has_started = told
    assert limits == [6144 // 3 - 768] * 3 and borrowed == [6144]
    assert waiting.startswith("tfalloc: Waiting, since the share of 6 GiB") and has_started


def test_programs_that_start_together_and_then_grow_keep_to_the_share(forker, new_machine):
    source = """
        import multiprocessing
        tfalloc("mem=4GB")
        forks = multiprocessing.get_context("fork")
        together = forks.Barrier(2)
        def grow():
            take(1); together.wait()
            for _ in range(12):
                take(64)
            tell([footprint()["0"], tf.config.get_logical_device_configuration(
                tf.config.list_physical_devices("GPU")[0])[0].memory_limit])
            together.wait()
        programs = [forks.Process(target=grow) for _ in range(2)]
        [program.start() for program in programs], [program.join() for program in programs]
    """
    told = forker.run(source, new_machine("16384").env).told
    assert [limit for _, limit in told] == [2048 - 768] * 2
    assert 2 * (500 + 12 * 64) < sum(held for held, _ in told) <= 4096


def test_idle_forks_cost_a_program_nothing_and_too_many_are_refused(new_machine):
    source = """
        import multiprocessing
        tfalloc("mem=4GB")
        forks = multiprocessing.get_context("fork")
        together = forks.Barrier(7)
        def limit(_):
            together.wait()
            try:
                return toy.take(1)
            except ValueError as error:
                return "is used up" in str(error)
        with forks.Pool(7) as pool:
            tell(int(start(1).communicate()[0]))
            tell(sorted(pool.map(limit, range(7), chunksize=1)))
    """
    told = run(TOY + START + textwrap.dedent(source), new_machine("16384").env).told
    assert told == [4096 - 768, [True] * 3 + [1024 - 768] * 4]


def test_a_default_share_reaches_programs_before_any_gpu_is_chosen(new_machine):
    source = """
        apply_defaults()
        first = start(1000); tell(int(first.stdout.readline()))
        tell(start(1).communicate()[0])
        tell(start(1, env={**os.environ, "_TFALLOC_SHARE": ""}).communicate()[1][-12:])
        first.communicate()
    """
    env = new_machine("16384", TFALLOC_DEFAULTS="frac=0.25 cap=all gpu=auto").env
    told = run(START + textwrap.dedent(source), env).told
    assert told == [4096 - 768, f"{4096 - 1500 - 768}\n", "KeyError: 0\n"]


def test_a_shell_script_is_bound_through_its_python(new_machine, tmp_path):
    (tmp_path / "child.py").write_text(CHILD)
    words = "run", "gpu=1", "mem=2GB", "cap=all", "--", "sh", "-c", f"{sys.executable} child.py 1"
    assert command(*words, env=new_machine().env, cwd=tmp_path).stdout == f"{2048 - 768}\n"


def test_a_notebook_is_told_once_and_cap_all_is_the_remedy(new_kernel, new_machine, tmp_path):
    machine = new_machine("16384")
    kernel = new_kernel(env=machine.env | WITHOUT_TENSORFLOW)
    kernel.ok("%tfalloc mem=2GB cap=tensorflow")
    assert kernel.eval("__import__('os').environ['XLA_PYTHON_CLIENT_PREALLOCATE']") == "false"
    (tmp_path / "greedy.py").write_text(
        f"{hold(3000)}\nimport os, time\nwhile not os.path.exists('seen'): time.sleep(0.02)"
    )
    cell = kernel.read_until(kernel.start(f"!{sys.executable} greedy.py"), lambda r: r.stderr)
    source = (
        "import tfalloc_magic; (p,) = tfalloc_magic.snapshot().cards[0].processes\n"
        "tell([p.over_share >> 20, p.family_share >> 20])"
    )
    assert run(source, machine.env).told == [[3500 - 2048, 2048]]
    (tmp_path / "seen").touch()
    (notice,) = kernel.finish(cell).stderr.splitlines()
    assert "3.4 GiB of GPU 0, over its share of 2 GiB" in notice
    assert "greedy.py" in notice and "Add cap=all" in notice

    assert "the worker holds 4.4 GiB" in kernel.isolated(hold(4000), "mem=4GB out=none").stderr
    assert kernel.isolated(hold(3000), "mem=4GB out=none").stderr == ""
    assert "the kernel holds" in kernel.ok(hold(1600)).stderr
    assert kernel.ok("1").stderr == ""
    torch_error = "raise MemoryError('CUDA out of memory. Tried to allocate 2 GiB')"
    assert "binds only TensorFlow" in kernel.fails(torch_error).stderr

    kernel.ok("%tfalloc cap=all mem=4GB")
    (tmp_path / "child.py").write_text(CHILD)
    child = f"!{sys.executable} child.py 1 </dev/null"
    assert str(4096 - 2100 - 768) in kernel.ok(child).stdout
    assert str(3072 - 768) in kernel.isolated(child, "mem=3GB").stdout
    assert "mem=8GB" in kernel.fails(torch_error).stderr


def test_a_tensorflow_script_keeps_to_its_parents_share(new_machine):
    source = """
        import subprocess
        tfalloc("gpu=1 mem=3GB cap=all growth=off")
        child = "import tensorflow as tf; tf.constant(1.0); input('\\\\n')"
        with subprocess.Popen([sys.executable, "-c", child], stdin=-1, stdout=-1) as process:
            process.stdout.readline()
            tell(open(f"{os.environ['GPUSIM_DIR']}/{process.pid}.1").read().split()[2])
            process.communicate(b"\\n")
    """
    assert run(source, new_machine().env).told == [str((3072 - 768) * MIB)]


@pytest.mark.parametrize(
    ("options", "limit", "expected"),
    [
        ({}, None, {"preallocate": False}),
        ({"preallocate": True, "memory_fraction": 0.5}, None, {"preallocate": False}),
        ({"preallocate": True, "memory_fraction": 0.125}, None, {"preallocate": True}),
        ({}, 2 * GIB, {"preallocate": False, "memory_fraction": 0.125}),
        ({"memory_fraction": 0.9}, 2 * GIB, {"memory_fraction": 0.125}),
        ({"memory_fraction": 0.1}, 2 * GIB, {"memory_fraction": 0.1}),
    ],
)
def test_the_options_of_jax_stay_within_the_share(options, limit, expected):
    plan = Plan((Grant("GPU 0", "GPU-0", "A", 16 * GIB, 4 * GIB, 4 * GIB),))
    result = jax.shaped({"memory_fraction_policy": "0.75+", **options}, plan, limit)
    assert expected.items() <= result.items()
    assert ("memory_fraction_policy" in result) == (limit is None)


def test_unified_memory_does_not_cost_jax_its_cap(monkeypatch, capsys):
    monkeypatch.setenv("TF_FORCE_UNIFIED_MEMORY", "1")
    monkeypatch.setattr(jax.FRAMEWORK, "limits", {0: GIB})
    assert not jax.FRAMEWORK.make_client(lambda *_: os.getenv("TF_FORCE_UNIFIED_MEMORY"), "cuda")
    assert os.environ["TF_FORCE_UNIFIED_MEMORY"] == "1"
    assert "JAX ignores TF_FORCE_UNIFIED_MEMORY" in capsys.readouterr().err


def test_a_size_is_not_a_value_of_cap():
    assert parse("CAP = TF").cap == "tensorflow"
    with pytest.raises(SettingsError, match="mem=4GB"):
        parse("cap=4GB")
