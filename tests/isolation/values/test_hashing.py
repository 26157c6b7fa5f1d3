"""Workers hash as their kernel does, or else alike, and tell a cell that depends on it."""

import pytest

from tests.support.kernels import WITHOUT_TENSORFLOW

BUCKET = "print(hash('word') % 10**9)"
# Setting the variable is too late for the kernel, and the other one takes a new template.
NEW_TEMPLATE = "import os; os.environ.update(PYTHONHASHSEED='0', TF_ENABLE_ONEDNN_OPTS='0')"
LIBRARY = """
library = {"__name__": "library"}
exec('''
def one_hot(word, function=None):
    return (function or hash)(word) % 1000
def is_hashable(value):
    hash(value)
''', library)
"""


def test_workers_hash_as_a_kernel_with_a_seed_does(new_kernel):
    kernel = new_kernel(env={**WITHOUT_TENSORFLOW, "PYTHONHASHSEED": "77"})
    kernel.ok(f"%tfalloc gpu=none\n{NEW_TEMPLATE}")
    result = kernel.isolated(BUCKET)
    assert (result.stdout, result.stderr) == (kernel.ok(BUCKET).stdout, "")


@pytest.mark.core
def test_workers_of_a_kernel_without_a_seed_hash_alike_and_tell(new_kernel):
    kernel = new_kernel(env={**WITHOUT_TENSORFLOW, "PYTHONHASHSEED": "random"})
    kernel.ok("%tfalloc gpu=none")
    first = kernel.isolated(BUCKET)
    kernel.ok(NEW_TEMPLATE)
    second = kernel.isolated(BUCKET)
    assert first.stdout == second.stdout
    assert "not in its kernel" in first.stderr and "not in its kernel" in second.stderr
    assert "not in its kernel" in kernel.isolated(f"{LIBRARY}library['one_hot']('a')").stderr
    harmless = f"""{LIBRARY}library['is_hashable']('a'); hash(5)
class Key:
    def __hash__(self): return hash('a')
table = {{Key(): 1}}"""
    assert kernel.isolated(harmless).stderr == ""
    assert kernel.isolated("import os; print(os.environ['PYTHONHASHSEED'])").stdout == "0\n"
