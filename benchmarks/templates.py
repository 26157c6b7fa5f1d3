"""Times two cells that must not import TensorFlow again, beside a cell that has to."""

from benchmarks.table import Row
from benchmarks.timing import notebook, seconds

# Importing scikit-learn sets these two, and does nothing else that concerns a template.
SKLEARN = "os.environ.update(KMP_DUPLICATE_LIB_OK='True', KMP_INIT_AT_FORK='FALSE')"
CALL = "import tfalloc_magic; tfalloc_magic.isolated(lambda: 1)()"


def measure():
    with notebook() as kernel:
        kernel.ok("import os\n%tfalloc gpu=none")
        kernel.isolated("pass")
        kernel.ok(SKLEARN)
        after = seconds(lambda: kernel.isolated("pass"))
        nested = seconds(lambda: kernel.isolated(CALL))
        kernel.ok("os.environ['TF_BENCHMARK'] = '1'")
        anew = seconds(lambda: kernel.isolated("pass"))
    name = "a cell with a new template"
    return [
        Row(what, time, anew, name, goal="no import", met=time < anew / 3)
        for what, time in [("A cell after scikit-learn", after), ("`@isolated` in a cell", nested)]
    ]
