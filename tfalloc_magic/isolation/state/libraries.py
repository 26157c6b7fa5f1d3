"""Provides the process state of the standard library, and of the common libraries.

Those are NumPy, matplotlib, pandas, scikit-learn and mlflow. Each provider is a pair of functions
that read and write plain values. `PROVIDERS` lists them in the order in which they are restored.
"""

import decimal
import functools
import inspect
import logging
import operator
import os
import random
import re
import site
import sys
import time
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import cloudpickle

from tfalloc_magic.isolation.state.versions import ModulesWith
from tfalloc_magic.isolation.values.plugins import PLUGINS, StateProvider
from tfalloc_magic.system import procfs
from tfalloc_magic.system.imports import after_import, is_imported
from tfalloc_magic.system.private_names import Member

# Settings of the standard library that have a getter and a setter


class _Setting(NamedTuple):
    """How to read and write one setting. Both functions are first given its module."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _named(getter: str, setter: str) -> _Setting:
    """Returns the setting that the module's two functions of these names read and write."""
    return _Setting(
        lambda module: getattr(module, getter)(),
        lambda module, value: getattr(module, setter)(value),
    )


def _provider(module: str, settings: dict[str, _Setting]) -> StateProvider:
    def read() -> dict[str, Any]:
        values = {}
        for key, setting in settings.items():
            # This Python may lack the setting, and the working folder may have been deleted.
            with suppress(AttributeError, FileNotFoundError):
                values[key] = (setting.get(sys.modules[module]),)  # None is a value too.
        return values

    def write(key: str, value: tuple[Any] | None) -> None:
        if value is not None:
            with suppress(AttributeError):
                settings[key].set(sys.modules[module], *value)

    return StateProvider(module, module, read, write)


_BY_MODULE = {
    "sys": {
        "recursion limit": _named("getrecursionlimit", "setrecursionlimit"),
        "most digits of an int": _named("get_int_max_str_digits", "set_int_max_str_digits"),
    },
    "os": {
        "working folder": _named("getcwd", "chdir"),
        "umask": _Setting(lambda _: procfs.umask(), lambda _, mask: os.umask(mask)),
    },
    # The zone itself is the variable TZ, which must have been written first.
    "time": {"zone": _Setting(lambda _: (time.tzname, time.timezone), lambda *_: time.tzset())},
    "socket": {"default timeout": _named("getdefaulttimeout", "setdefaulttimeout")},
    "csv": {"field size limit": _named("field_size_limit", "field_size_limit")},
    "locale": {
        "locale": _Setting(
            lambda module: module.setlocale(module.LC_ALL),
            lambda module, name: module.setlocale(module.LC_ALL, name),
        )
    },
    "multiprocessing": {
        "start method": _Setting(
            lambda module: module.get_start_method(allow_none=True),
            lambda module, method: module.set_start_method(method, force=True),
        )
    },
}


# The prefixes of the variables that say which GPU a process has, and whose child it is. Each
# process keeps its own.
_OWN_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "_TFALLOC", "JPY_PARENT_PID")
# pandas has no public list of its options, and reading a deprecated one warns.
_PANDAS_OPTIONS = Member("pandas._config.config", "_registered_options")
_PANDAS_VALUES = Member("pandas._config.config", "_global_config")


# The environment, sys.path, random streams and libraries' options


class _Environment:
    """The variables changed since the process started. So a Slurm node keeps its own TMPDIR."""

    def __init__(self) -> None:
        self._changed: set[str] = set()
        self._at_start = procfs.environment_at_start()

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


def _read_random() -> dict[str, Any]:
    return {"state": random.getstate()}


def _write_random(_: str, state: Any) -> None:
    if state is not None:
        random.setstate(state)


class _DecimalContext:
    """The current context. A variable may hold it, so changing it differs from replacing it."""

    def __init__(self) -> None:
        self._context, self._replacements = decimal.getcontext(), 0

    def read(self) -> dict[str, Any]:
        """Returns how often the context has been replaced, and then its settings."""
        self._replacements += decimal.getcontext() is not self._context
        context = self._context = decimal.getcontext()
        settings = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
        return {
            "replacements": self._replacements,
            **{name: getattr(context, name) for name in settings},
            **{name: dict(getattr(context, name)) for name in ("traps", "flags")},
        }

    def write(self, name: str, value: Any) -> None:
        """Sets one of the values that `read` returns."""
        if name == "replacements":
            self._context, self._replacements = decimal.getcontext().copy(), value or 0
            decimal.setcontext(self._context)
        elif value is not None:
            setattr(decimal.getcontext(), name, value)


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
    if value is not None and key in sklearn.get_config():  # The peer may have another version.
        sklearn.set_config(**{key: value[0]})


# Warnings and logging

_Filter = tuple[str, Any, str, str, Any, int]

_SHOWN = "__warningregistry__"
_have_warned = ModulesWith(_SHOWN)


class _Filters:
    """The warning filters. Categories go by name, so that one does not import its library."""

    def __init__(self) -> None:
        self._known_to_peer: set[_Filter] = set()

    def read(self) -> dict[str, Any]:
        """Returns all of the filters as one value, since their order matters."""
        return {"filters": [_describe(entry) for entry in warnings.filters]}

    def write(self, _: str, filters: list[_Filter] | None) -> None:
        """Installs the peer's filters in front of those that only this process has."""
        if filters is None:
            return
        # Filters that only this process's libraries added stay; one that the peer dropped goes.
        self._known_to_peer.update(filters)
        own = [entry for entry in warnings.filters if _describe(entry) not in self._known_to_peer]
        received = [entry for entry in map(_build, filters) if entry is not None]
        warnings.resetwarnings()
        warnings.filters.extend(received + own)  # type: ignore[attr-defined]


def _describe(entry: tuple[Any, ...]) -> _Filter:
    """Returns a filter as plain data."""
    action, message, category, module, line = entry
    message, module = (
        (text.pattern, text.flags) if isinstance(text, re.Pattern) else text
        for text in (message, module)
    )
    return action, message, category.__module__, category.__name__, module, line


def _build(description: _Filter) -> tuple[Any, ...] | None:
    """Returns the filter that was described, or None if its category is not loaded here."""
    action, message, home, name, module, line = description
    category = getattr(sys.modules.get(home), name, None)
    if not isinstance(category, type):
        return None
    message, module = (
        re.compile(*text) if isinstance(text, tuple) else text for text in (message, module)
    )
    return action, message, category, module, line


class _Probe(Warning):
    """A warning that is raised only to read the version of the filters."""


def _filters_version() -> Any:
    """Returns the version of the filters. A change makes Python show warnings again."""
    seen: dict[Any, Any] = {}
    filters: Any = warnings.filters
    filters.insert(0, ("ignore", None, _Probe, None, 0))  # `simplefilter` would count as a change.
    try:
        warnings.warn_explicit("", _Probe, "", 0, registry=seen)
    finally:
        filters.remove(("ignore", None, _Probe, None, 0))
    return seen.get("version")


def _read_shown() -> dict[str, Any]:
    """Returns the warnings that each library has shown, so that no worker repeats them."""
    version, shown = _filters_version(), {}
    for namespace in _have_warned.namespaces():
        seen, name = namespace[_SHOWN], namespace.get("__name__", "__main__")
        if seen and seen.get("version") == version and name != "__main__":
            places = [key for key in seen if isinstance(key, tuple) and len(key) == 3]
            shown[name] = [(text, c.__module__, c.__name__, line) for text, c, line in places]
    return {name: places for name, places in shown.items() if places}


def _write_shown(name: str, places: list[tuple[str, str, str, int]] | None) -> None:
    """Sets which warnings a module counts as shown."""
    if name in sys.modules:
        seen: dict[Any, Any] = {"version": _filters_version()}
        for text, home, category, line in places or ():
            seen[text, getattr(sys.modules.get(home), category, Warning), line] = True
        vars(sys.modules[name])[_SHOWN] = seen


# The loggers of the machinery, which each process sets up for itself.
_KERNELS_OWN = ("IPKernelApp", "traitlets", "tornado", "asyncio", "ipykernel", "tfalloc_magic")


def loggers() -> list[logging.Logger]:
    """Returns the loggers whose settings are the notebook's to change."""
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root] + [
        logger
        for logger in named
        if isinstance(logger, logging.Logger) and not logger.name.startswith(_KERNELS_OWN)
    ]


def _read_logging() -> dict[str, Any]:
    """Returns the levels of the loggers. Their handlers are carried objects."""
    state: dict[str, Any] = {"disable": logging.root.manager.disable}
    for logger in loggers():
        if logger.level or logger.disabled or not logger.propagate:
            state[f"level {logger.name}"] = (logger.level, logger.disabled, logger.propagate)
    return state


def _write_logging(key: str, value: Any) -> None:
    """Sets one of the values that `_read_logging` returns."""
    kind, _, name = key.partition(" ")
    logger = logging.getLogger(name)
    if kind == "disable":
        logging.disable(value or logging.NOTSET)
    else:
        level, logger.disabled, logger.propagate = value or (logging.NOTSET, False, True)
        logger.setLevel(level)


# mlflow's store, experiment, open runs and autologging

# mlflow's own calls would change the store: `start_run` and `end_run` set a run's status.
_RUNS = Member("mlflow.tracking.fluent", "_active_run_stack")
_EXPERIMENT = Member("mlflow.tracking.fluent", "_active_experiment_id")
_AUTOLOG = Member("mlflow.utils.autologging_utils", "AUTOLOGGING_INTEGRATIONS")
_LIBRARIES = Member("mlflow.ml_package_versions", "FLAVOR_TO_MODULE_NAME")
_ALL = "mlflow"  # The integration behind `mlflow.autolog()`.
_shared_runs: set[str] = set()
"""The ids of the runs that have been part of the process state."""


def _open_runs() -> list[Any]:
    stack = _RUNS()
    runs: list[Any] = stack if isinstance(stack, list) else stack.get()  # From mlflow 2.18.
    return runs


def _read_mlflow() -> dict[str, Any]:
    mlflow = sys.modules["mlflow"]
    state = {
        "tracking URI": mlflow.is_tracking_uri_set() and mlflow.get_tracking_uri(),
        "experiment": _EXPERIMENT(),
        "runs": [run.info.run_id for run in _open_runs()],
    }
    _shared_runs.update(state["runs"])
    for name, options in _AUTOLOG().items():
        if not options.get("globally_configured"):  # `mlflow.autolog()` will do that one again.
            state[f"{'no-' if options.get('disable') else ''}autolog {name}"] = dict(options)
    return {key: value for key, value in state.items() if value}


def _write_mlflow(key: str, value: Any) -> None:
    mlflow = sys.modules["mlflow"]
    if key == "tracking URI":
        mlflow.set_tracking_uri(value)
    elif key == "experiment":
        _EXPERIMENT.set(value)
    elif key == "runs":
        _open_runs()[:] = [mlflow.ActiveRun(mlflow.get_run(run)) for run in value or ()]
    elif value:
        name = key.partition(" ")[2]
        if name == _ALL:  # This one waits for each library by itself.
            _autolog(name, value)
        else:  # Turning it on at once would import the library, which a kernel must not.
            after_import(_LIBRARIES().get(name, name), "mlflow", partial(_autolog, name, value))


def _autolog(name: str, options: dict[str, Any]) -> None:
    autolog = import_module("mlflow" if name == _ALL else f"mlflow.{name}").autolog
    known = inspect.signature(autolog).parameters
    autolog(**{key: value for key, value in options.items() if key in known})


def libraries_needed(state: Collection[str]) -> list[str]:
    """Returns mlflow if the state has it autologging, which code needs without naming it."""
    return ["mlflow"] if any(key.startswith("mlflow/autolog") for key in state) else []


def leave_runs_open() -> None:
    """Keeps a worker's exit from ending the runs that the notebook goes on with."""
    if _shared_runs and is_imported("mlflow"):
        _open_runs()[:] = [run for run in _open_runs() if run.info.run_id not in _shared_runs]


_environment, _filters, _decimal = _Environment(), _Filters(), _DecimalContext()

PROVIDERS = [
    StateProvider("environment", "os", _environment.read, _environment.write),
    *(_provider(module, settings) for module, settings in _BY_MODULE.items()),
    StateProvider("sys.path", "sys", _read_path, _write_path),
    StateProvider("random", "random", _read_random, _write_random, stream=True),
    StateProvider("decimal", "decimal", _decimal.read, _decimal.write),
    StateProvider(
        "numpy.random", "numpy.random", _read_numpy_random, _write_numpy_random, stream=True
    ),
    StateProvider("NumPy", "numpy", _read_numpy, _write_numpy),
    StateProvider("matplotlib", "matplotlib", _read_matplotlib, _write_matplotlib),
    StateProvider("pandas", "pandas", _read_pandas, _write_pandas),
    StateProvider("scikit-learn", "sklearn", _read_sklearn, _write_sklearn),
    StateProvider("warnings", "warnings", _filters.read, _filters.write),
    StateProvider("shown warnings", "warnings", _read_shown, _write_shown),
    StateProvider("logging", "logging", _read_logging, _write_logging),
    StateProvider("mlflow", "mlflow", _read_mlflow, _write_mlflow),
]
