"""What must not cost another import of TensorFlow, and what a cell says about its lost time."""

import pytest

from tests.support.kernels import CPU_ONLY, Kernel
from tfalloc_magic.isolation.cells.relay import lost_time

TEMPLATE = "__import__('os').getppid()"
# So that the remark does not depend on how long a busy machine takes over the rest of a cell.
ALWAYS_REMARK = """
from tfalloc_magic.isolation.cells import relay
relay.Gauge.elapsed, relay._WORTH_SAYING, relay._TRANSFER_PERIOD = lambda _: 0, 0, 0.05
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("notebook"), env=CPU_ONLY) as kernel:
        kernel.isolated(f"template = {TEMPLATE}")
        yield kernel


def lines_of(result):
    return [
        c["data"].get("text/plain", "") for c in result.of("display_data", "update_display_data")
    ]


def test_what_scikit_learn_sets_needs_no_new_template(kernel):
    kernel.ok("import os; os.environ.update(KMP_DUPLICATE_LIB_OK='True', KMP_INIT_AT_FORK='FALSE')")
    result = kernel.isolated(f"print({TEMPLATE} == template, os.environ['KMP_INIT_AT_FORK'])")
    assert result.stdout == "True FALSE\n"


def test_a_call_within_a_cell_uses_the_cells_template(kernel):
    result = kernel.isolated(f"""
        import os, tfalloc_magic
        os.environ['GREETING'] = 'hello'
        @tfalloc_magic.isolated
        def where(): return {TEMPLATE}, os.environ['GREETING']
        print(where() == where() == (template, 'hello'))
    """)
    assert result.stdout == "True\n"


def test_a_sweep_within_a_cell_keeps_its_template_and_ends_with_the_cell(bare_kernel):
    cell = f"""
        import os, signal, time, tfalloc_magic
        def stubborn():
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            with open('pid.new', 'w') as file: file.write(str(os.getpid()))
            os.rename('pid.new', 'pid')
            time.sleep(600)
        def sweep():
            with tfalloc_magic.Executor(2) as pool:
                return pool.submit(lambda: {TEMPLATE}).result()
        print(sweep())
    """
    assert bare_kernel.isolated(cell).stdout == bare_kernel.isolated(cell).stdout
    bare_kernel.fails(
        "%%tf_isolated\ntfalloc_magic.Executor(2).submit(stubborn)\n"
        "while not os.path.exists('pid'): time.sleep(0.01)\n"
        "os.kill(os.getpid(), signal.SIGKILL)"
    )
    bare_kernel.ok("while os.path.exists('/proc/' + open('pid').read()): time.sleep(0.01)", 30)


def test_a_slow_transfer_shows_progress_and_is_named(bare_kernel):
    bare_kernel.ok(ALWAYS_REMARK)
    bare_kernel.ok("""
        import time
        class Slow:
            def __getstate__(self):
                if not hasattr(time, 'has_slept'): time.has_slept = time.sleep(2)
                return {'n': 1}
        quick, slow = 1, Slow()
    """)
    result = bare_kernel.isolated("slow, quick; time.has_slept = True")
    assert any(line.startswith("Sending values") for line in lines_of(result))
    assert not any("Sending" in shown.get("text/plain", "") for shown in result.displays)
    assert "went to transfer (mostly slow): keep" in lines_of(result)[-1]


def test_no_variable_is_blamed_for_a_slow_import(bare_kernel, tmp_path):
    (tmp_path / "slow_import.py").write_text("import time; time.sleep(1)\nclass Thing: pass")
    bare_kernel.ok(ALWAYS_REMARK)
    bare_kernel.ok(f"import sys; sys.path.append({str(tmp_path)!r})")
    bare_kernel.ok("import slow_import; thing = slow_import.Thing()")
    assert "went to transfer: keep" in lines_of(bare_kernel.isolated("thing"))[-1]


@pytest.mark.parametrize(
    ("total", "transfer", "is_said"), [(3, 1.9, False), (9, 4, False), (5, 3, True)]
)
def test_only_a_large_loss_is_named(total, transfer, is_said):
    assert bool(lost_time(total, transfer, (1, "x"), is_kept=False)) == is_said
