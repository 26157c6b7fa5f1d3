"""Chooses the frameworks that a template imports, imports them, and readies them in each fork.

A framework reads some environment variables only once, as it is imported. So this module also says
which variables call for a new template, and which a cell has set too late.
"""

import ast
import ctypes
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib import import_module

from tfalloc_magic.gpus import cuda
from tfalloc_magic.isolation.frameworks.tensorflow._compat import keras as keras_compat
from tfalloc_magic.isolation.values import analysis
from tfalloc_magic.shares.environment import MASK, our_variables
from tfalloc_magic.shares.memory import jax, tensorflow
from tfalloc_magic.system.imports import is_imported

MODULES = ("tensorflow", "torch", "jax", "cupy", "torch._dynamo", "keras")
"""What a template can import, in order. PyTorch's first optimizer spends seconds on `_dynamo`."""


def imported() -> set[str]:
    """Returns those of `MODULES` that this process has imported."""
    return set(filter(is_imported, MODULES))


# In the owner: what its workers use, so that their template imports just that. The evidence is the
# owner's imports, those that a cell spells out, and those that workers report.

_OF_INTEREST = re.compile("|".join(MODULES))
_PRESETTABLE = ("KERAS_", "JAX_", "TORCH_", "PYTORCH_", "CUPY_")
"""The variables that choose a backend or a platform, and so are set just before an import."""

_used: set[str] = set()
_presets: dict[str, tuple[str | None, str]] = {}
"""For each variable that a cell sets: its value here at that time, and the cell's."""


def note_imports(names: Collection[str]) -> None:
    """Notes modules that were imported together. TensorFlow imports JAX, if that is installed."""
    _used.update({*names} - {"jax"} if "tensorflow" in names else names)


def note_cell(source: str) -> bool:
    """Notes what a cell will import and set. Returns whether only a new worker can follow that."""
    if not (_OF_INTEREST.search(source) and (tree := analysis.parse(source))):
        return False
    if not (imports := set(_packages(tree)) & set(MODULES)):
        return False
    _used.update(imports)
    in_force = {"KERAS_BACKEND": "tensorflow", **os.environ, **presets()}
    assigned = dict(pair for statement in tree.body for pair in _assigned(statement))
    new = {n: v for n, v in assigned.items() if n.startswith(_PRESETTABLE) and in_force.get(n) != v}
    _presets.update({name: (os.environ.get(name), value) for name, value in new.items()})
    # A template for TensorFlow has imported Keras and JAX too, though no cell has.
    return any(name.startswith(("KERAS_BACKEND", "JAX_")) for name in new)


def presets() -> dict[str, str]:
    """Returns the variables that a cell sets before its imports, as the template must too."""
    return {name: new for name, (old, new) in _presets.items() if os.environ.get(name) == old}


def forget_presets() -> None:
    """Drops the presets, once the worker that they were for has ended."""
    _presets.clear()


def wanted(variables: Mapping[str, str]) -> tuple[str, ...]:
    """Returns what a template with this environment should import, in order."""
    note_imports(imported())
    names = set(_used) or {"keras"}  # Until more is known: Keras, and its backend.
    if "keras" in names:
        if (backend := variables.get("KERAS_BACKEND")) in ("jax", "torch"):
            names.add(backend)
        elif backend or not names & {"jax", "torch"}:
            names.add("tensorflow")
    if "tensorflow" in names:
        names.discard("keras")  # TensorFlow imports Keras.
    return tuple(name for name in MODULES if name in names)


def _packages(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _assigned(statement: ast.stmt) -> list[tuple[str, str]]:
    """Returns the environment variables to which a statement gives a literal value."""
    pairs: list[tuple[object, object]] = []
    with suppress(ValueError, TypeError):  # A part of the statement is no literal.
        match statement:
            case ast.Assign([ast.Subscript(owner, key)], value) if _is_environ(owner):
                pairs = [(ast.literal_eval(key), ast.literal_eval(value))]
            case ast.Expr(ast.Call(ast.Attribute(owner, method), arguments, keywords)):
                values = list(map(ast.literal_eval, arguments))
                if _is_environ(owner) and method == "update":
                    named = {str(word.arg): ast.literal_eval(word.value) for word in keywords}
                    pairs = list(dict(*values, **named).items())
                elif _is_environ(owner) and method == "setdefault":
                    name, default = values
                    pairs = [] if name in os.environ else [(name, default)]
                elif method == "run_line_magic" and values[:1] in (["env"], ["set_env"]):
                    name, text = re.split(r"\s*=\s*|\s+", values[1].strip(), maxsplit=1)
                    pairs = [] if re.search("[{$]", text) else [(name, text)]
    return [(n, v) for n, v in pairs if isinstance(n, str) and isinstance(v, str)]


def _is_environ(node: ast.expr) -> bool:
    return ast.unparse(node) in ("os.environ", "environ")


# In the template, and in its forks.

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_MOST_SESSIONS = 100


def import_all(names: Collection[str]) -> None:
    """Imports the modules. If one fails, a cell with the same import sees the error itself."""
    # Keras asks PyTorch whether there is a GPU, which would start CUDA unless NVML answers.
    users_value = os.environ.get(_NVML_CHECK)
    os.environ[_NVML_CHECK] = "1"
    for module in names:
        with suppress(Exception):
            _import_tensorflow() if module == "tensorflow" else import_module(module)
    del os.environ[_NVML_CHECK]
    os.environ.update({} if users_value is None else {_NVML_CHECK: users_value})
    if "torch" in sys.modules:
        _close_nvml()
    if "jax" in sys.modules:
        _read_by_jax.update(os.environ)


def _import_tensorflow() -> None:
    """Imports TensorFlow, with the parts that it loads only on their first use."""
    import_module("tensorflow").keras.layers  # noqa: B018  This first use imports Keras.
    import_module("tensorflow.keras")
    import_module("tensorflow.compat.v1")


def _close_nvml() -> None:
    """Ends PyTorch's sessions with NVML, which every worker would otherwise share."""
    with suppress(OSError):
        library = ctypes.CDLL("libnvidia-ml.so.1", mode=os.RTLD_NOLOAD)
        for _ in range(_MOST_SESSIONS):
            if library.nvmlShutdown():  # An error, once none is left.
                break


def is_spoilt() -> bool:
    """Returns whether an import has left this process unfit to fork workers from.

    CUDA does not survive a fork, nor do the threads of a backend of JAX. And if an import fails
    half way, its native code cannot be loaded again: a cell would abort, or get another error.
    """
    packages = {name.partition(".")[0] for name in sys.modules}
    is_half = any(name in packages and name not in sys.modules for name in MODULES)
    return is_half or bool(cuda.device_count()) or jax.has_backend()


def list_devices() -> None:
    """Has a spare do the slow part of a framework's start that takes no GPU memory."""
    tensorflow.list_devices_quietly()
    if imported():
        cuda.initialize()


def prepare_worker() -> None:
    """Renews in a fork what the imports have fixed for the template, but is each worker's own."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()  # Or every worker would draw the same numbers.
    if os.environ.get(MASK) == "" and "KERAS_TORCH_DEVICE" not in os.environ:
        for module in filter(None, map(sys.modules.get, keras_compat.TORCH_DEVICE_MODULES)):
            vars(module)["DEFAULT_DEVICE"] = "cpu"


# Environment variables that are read at import.

# The variables of the frameworks, of the libraries under them, and of Python itself.
_PREFIXES = (
    *("TF_", "KERAS_", "XLA_", "NVIDIA_", "CUDA_", "PROTOCOL_BUFFERS_", "AUTOGRAPH_"),
    *("JAX_", "TORCH_", "PYTORCH_", "CUPY_"),
    *("OMP_", "MKL_", "KMP_", "OPENBLAS_", "DNNL_", "ONEDNN_", "LD_", "PYTHON", "MPL"),
)
# scikit-learn, joblib and threadpoolctl set these as they are imported. Intel's OpenMP reads them
# when it is first used, which is in a worker.
_READ_LATER = (MASK, "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK")
# The variables that people set in the very cell that imports TensorFlow.
_SET_IN_CELLS = (
    *(MASK, "KERAS_BACKEND", "OMP_NUM_THREADS"),
    *("TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS", "TF_USE_LEGACY_KERAS"),
)

_read_by_jax: dict[str, str] = {}
"""The environment in which the template imported JAX. Empty if the template has no JAX."""


def is_read_at_import(name: str) -> bool:
    """Returns whether a new value of the variable needs a new template."""
    return name.startswith(_PREFIXES) and name not in _READ_LATER


def set_too_late(before: dict[str, str]) -> list[str]:
    """Returns the variables that a cell set in vain, given the environment `before` the cell."""
    changed = [name for name in _SET_IN_CELLS if os.environ.get(name) != before.get(name)]
    if _read_by_jax:
        new = set(os.environ.items()) - before.items() - _read_by_jax.items()
        changed += sorted(name for name, _ in new if name.startswith("JAX_"))
    return [name for name in changed if name not in our_variables() and not _is_in_force(name)]


def _is_in_force(name: str) -> bool:
    """Returns whether the variable names the backend that Keras has anyway."""
    keras = sys.modules.get("keras")
    return bool(name == "KERAS_BACKEND" and keras and keras.backend.backend() == os.getenv(name))
