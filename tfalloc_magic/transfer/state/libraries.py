"""Provides the process state of Python, NumPy, matplotlib, pandas and scikit-learn."""

import functools
import operator
import os
import random
import site
import sys
from typing import Any

import cloudpickle

from tfalloc_magic.private_names import Member
from tfalloc_magic.transfer.plugins import PLUGINS, StateProvider
from tfalloc_magic.transfer.state import standard_settings

# The prefixes of the variables that say which GPU a process has, and whose child it is. Each
# process keeps its own.
_OWN_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "_TFALLOC", "JPY_PARENT_PID")
# pandas has no public list of its options, and reading a deprecated one warns.
_PANDAS_OPTIONS = Member("pandas._config.config", "_registered_options")
_PANDAS_VALUES = Member("pandas._config.config", "_global_config")


class _Environment:
    """The variables changed since the process started. So a Slurm node keeps its own TMPDIR."""

    def __init__(self) -> None:
        self._changed: set[str] = set()
        try:  # `os.environ` may have been changed before this module was imported.
            with open("/proc/self/environ", "rb") as file:
                pairs = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
            self._at_start = {name: value for name, equals, value in pairs if equals}
        except OSError:
            self._at_start = dict(os.environ)

    def read(self) -> dict[str, Any]:
        """Returns each variable that has ever changed, with None for one that is unset."""
        now = next((p.environment() for p in PLUGINS if p.environment), None) or dict(os.environ)
        own = (*_OWN_VARIABLES, *(name for plugin in PLUGINS for name in plugin.own_variables))
        self._changed.update(name for name, _ in now.items() ^ self._at_start.items())
        return {name: now.get(name) for name in sorted(self._changed) if not name.startswith(own)}

    def write(self, name: str, value: str | None) -> None:
        """Sets or unsets a variable."""
        self._changed.add(name)
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _is_installed(entry: str) -> bool:
    """Tells whether an entry of sys.path is this interpreter's own, and so wrong for another."""
    version = f"python{sys.version_info[0]}"
    roots = [os.path.join(prefix, sys.platlibdir, version) for prefix in site.PREFIXES]
    roots += [os.path.join(prefix, "lib", version) for prefix in (sys.prefix, sys.base_prefix)]
    return entry.startswith((*roots, site.getusersitepackages()))


def _read_path() -> dict[str, Any]:
    """Returns the added entries in the order to add them, and whether each goes in front."""
    front: list[str] = []
    back: list[str] = []
    side = front
    for entry in sys.path:
        if isinstance(entry, str):
            if _is_installed(entry):
                side = back
            else:
                side.append(entry)
    return {**dict.fromkeys(back, False), **dict.fromkeys(reversed(front), True)}


def _write_path(entry: str, in_front: bool | None) -> None:
    """Moves an entry to the front or the back of sys.path, or removes it."""
    sys.path[:] = [other for other in sys.path if other != entry]
    if in_front is not None:
        sys.path.insert(0 if in_front else len(sys.path), entry)


def _read_decimal() -> dict[str, Any]:
    context = sys.modules["decimal"].getcontext()
    return {name: getattr(context, name) for name in ("prec", "rounding", "Emin", "Emax")}


def _write_decimal(name: str, value: Any) -> None:
    if value is not None:
        setattr(sys.modules["decimal"].getcontext(), name, value)


def _read_numpy_random() -> dict[str, Any]:
    kind, keys, *rest = sys.modules["numpy.random"].get_state()
    return {"state": (kind, keys.tolist(), *rest)}  # A list loads under any NumPy, or none.


def _write_numpy_random(_: str, state: Any) -> None:
    if state is not None:
        sys.modules["numpy.random"].set_state(state)


def _read_numpy() -> dict[str, Any]:
    numpy = sys.modules["numpy"]
    options = numpy.get_printoptions()
    options.pop("override_repr", None)  # NumPy 1 would refuse it.
    formatter = options.pop("formatter")
    return {"errors": numpy.geterr(), "printing": (options, _dump_option(formatter))}


def _write_numpy(key: str, value: Any) -> None:
    numpy = sys.modules["numpy"]
    if value is None:
        return
    if key == "errors":
        numpy.seterr(**value)
    else:
        options, formatter = value
        numpy.set_printoptions(**options, formatter=_load_option(formatter))


def _dump_option(value: Any) -> Any:
    """Pickles by value an option that may hold a function, such as a `float_format`."""
    if value is None or isinstance(value, str | int | float):
        return value
    return bytes(cloudpickle.dumps(value))


def _load_option(value: Any) -> Any:
    return cloudpickle.loads(value) if isinstance(value, bytes) else value


def _read_matplotlib() -> dict[str, Any]:
    """Returns the rcParams that differ from those that matplotlib started with."""
    matplotlib = sys.modules["matplotlib"]
    original = dict(dict.items(matplotlib.rcParamsOrig))
    return {
        key: (_dump_option(value),)
        for key, value in dict.items(matplotlib.rcParams)  # Indexing would choose a backend.
        # How figures are shown is for each process's shell to say.
        if key not in ("backend", "backend_fallback", "interactive") and value != original.get(key)
    }


def _write_matplotlib(key: str, value: Any) -> None:
    matplotlib = sys.modules["matplotlib"]
    matplotlib.rcParams[key] = _load_option(value[0]) if value else matplotlib.rcParamsOrig[key]


def _read_pandas() -> dict[str, Any]:
    """Returns the options that differ from their defaults."""
    changed, values = {}, _PANDAS_VALUES()
    for key, option in _PANDAS_OPTIONS().items():
        value = functools.reduce(operator.getitem, key.split("."), values)
        if value != option.defval:
            changed[key] = (_dump_option(value),)  # In a tuple, since None is a common choice.
    return changed


def _write_pandas(key: str, value: Any) -> None:
    pandas = sys.modules["pandas"]
    if value is None:
        pandas.reset_option(key)
    else:
        pandas.set_option(key, _load_option(value[0]))


def _read_sklearn() -> dict[str, Any]:
    return {key: (value,) for key, value in sys.modules["sklearn"].get_config().items()}


def _write_sklearn(key: str, value: tuple[Any] | None) -> None:
    sklearn = sys.modules["sklearn"]
    if value is not None and key in sklearn.get_config():  # The other may be another version.
        sklearn.set_config(**{key: value[0]})


_environment = _Environment()

PROVIDERS = [
    StateProvider("environment", "os", _environment.read, _environment.write),
    *standard_settings.PROVIDERS,
    StateProvider("sys.path", "sys", _read_path, _write_path),
    StateProvider(
        "random",
        "random",
        lambda: {"state": random.getstate()},
        lambda _, state: random.setstate(state) if state else None,
        stream=True,
    ),
    StateProvider("decimal", "decimal", _read_decimal, _write_decimal),
    StateProvider(
        "numpy.random", "numpy.random", _read_numpy_random, _write_numpy_random, stream=True
    ),
    StateProvider("NumPy", "numpy", _read_numpy, _write_numpy),
    StateProvider("matplotlib", "matplotlib", _read_matplotlib, _write_matplotlib),
    StateProvider("pandas", "pandas", _read_pandas, _write_pandas),
    StateProvider("scikit-learn", "sklearn", _read_sklearn, _write_sklearn),
]
