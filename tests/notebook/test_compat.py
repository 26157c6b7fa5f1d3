"""A private name of IPython that has gone costs only its own feature."""

from tests.support.kernels import CPU_ONLY, ROOT, WITHOUT_TENSORFLOW

NAMES = "from tfalloc_magic.isolation import ipython_compat as names\n"


def test_without_the_table_of_cell_numbers(new_kernel):
    kernel = new_kernel(env={**CPU_ONLY, **WITHOUT_TENSORFLOW})
    kernel.ok(NAMES + "names.FILENAME_MAP.name = '_renamed'; del names")
    first, second = kernel.isolated("x = 6; x * 7"), kernel.isolated("x + 1")
    assert (first.value, second.value) == ("42", "7")
    assert "_renamed is missing" in first.stderr and "tracebacks" in first.stderr
    assert second.stderr == ""


def test_without_the_way_to_show_a_formatted_error(new_kernel):
    kernel = new_kernel(env={**CPU_ONLY, **WITHOUT_TENSORFLOW})
    kernel.ok(NAMES + "names.SHOW_TRACEBACK.name = '_renamed'; del names")
    result = kernel.isolated("""
        try:
            1 / 0
        except ZeroDivisionError:
            get_ipython().showtraceback()
        x = 1
    """)
    assert "_renamed is missing" in result.stderr and "division by zero" in result.stderr
    assert kernel.eval("x") == 1


def test_a_kernel_needs_no_server(new_kernel):
    kernel = new_kernel(env={**CPU_ONLY, **WITHOUT_TENSORFLOW}, load=False)
    kernel.ok("import sys; sys.modules.update(jupyter_server=None, jupyterlab=None)")
    kernel.ok("%load_ext tfalloc_magic\n%tfalloc\n%tfalloc monitor")
    assert kernel.isolated("6 * 7").value == "42"
    requirements = (ROOT / "pyproject.toml").read_text().partition("\ndependencies = [")[2]
    assert "jupyter_server" not in requirements.partition("]")[0]
