"""Provides mlflow's store, experiment, open runs and autologging."""

import inspect
import sys
from collections.abc import Collection
from functools import partial
from importlib import import_module
from typing import Any

from tfalloc_magic.imports import after_import, is_imported
from tfalloc_magic.private_names import Member
from tfalloc_magic.transfer.plugins import StateProvider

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


def _read() -> dict[str, Any]:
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


def _write(key: str, value: Any) -> None:
    mlflow = sys.modules["mlflow"]
    if key == "tracking URI":
        mlflow.set_tracking_uri(value)
    elif key == "experiment":
        _EXPERIMENT.set(value)
    elif key == "runs":
        _open_runs()[:] = [mlflow.ActiveRun(mlflow.get_run(run)) for run in value or ()]
    elif value:
        name = key.partition(" ")[2]
        library = _LIBRARIES().get(name, name)
        if name == _ALL or is_imported(library):
            _autolog(name, value)
        else:  # Turning it on would import the library, which a kernel must not.
            after_import(library, "mlflow", partial(_autolog, name, value))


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


PROVIDER = StateProvider("mlflow", "mlflow", _read, _write)
