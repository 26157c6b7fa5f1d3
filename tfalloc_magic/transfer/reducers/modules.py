"""Transfers modules and their members by name, and the plain variables of the user's modules."""

import contextlib
import functools
import gc
import importlib
import os
import sys
import sysconfig
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

from tfalloc_magic.transfer import plugins
from tfalloc_magic.transfer.import_blocker import Blocked, blocking_frameworks, load
from tfalloc_magic.transfer.records import (
    FROZEN,
    IMPORT,
    MODULE,
    Label,
    NotTransferable,
    Reduction,
    package_of,
)

_DATA = {type(None), bool, int, float, complex, str, bytes, tuple, list, dict, set}
# Names that every version of Python has, for those that only some have.
_PORTABLE = {"pathlib._local": "pathlib", "enum.EnumType": "EnumMeta"}
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")

# Submodules that workers have imported. `import a.b` binds only `a`, so nothing else tells.
_imported_elsewhere: set[str] = set()
# Those of them that a cell named in an import statement.
_stated_elsewhere: set[str] = set()


def is_always_there(name: object) -> bool:
    """Tells whether a module is one that every process can import, and cheaply."""
    package = package_of(name)
    return package in sys.stdlib_module_names or package in ("numpy", "tfalloc_magic")


def is_users(module: ModuleType | None) -> bool:
    """Tells whether a module comes from a working folder and not from an installed package."""
    if type(module) is not ModuleType:  # Asking a lazy module for anything would load it.
        return False
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return False
    installed = "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD)
    package = package_of(module.__name__)
    return not (installed or package == "tfalloc_magic" or plugins.is_heavy_package(package))


def main_namespace() -> dict[str, Any]:
    """Returns the variables of the notebook or script."""
    return getattr(sys.modules.get("__main__"), "__dict__", {})


def find(module: str, path: str) -> Any:
    """Imports a module, and returns its member at a dotted path."""
    return functools.reduce(getattr, path.split("."), load(module))


def name_of(obj: Any) -> tuple[str, str] | None:
    """Returns the module and the path under which another process finds a function or class."""
    name, path = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    if not isinstance(name, str) or name == "__main__" or name not in sys.modules:
        return None
    if not _can_be_imported(name):
        return None
    if isinstance(path, str) and "<locals>" not in path:
        name, path = _PORTABLE.get(name, name), _PORTABLE.get(f"{name}.{path}", path)
        with contextlib.suppress(Exception):
            if functools.reduce(getattr, path.split("."), sys.modules[name]) is obj:
                return name, path
    return member_name(name, obj)


def member_name(module: str, obj: Any) -> tuple[str, str] | None:
    """Searches a module for `obj`, and returns the module's name and the member's."""
    members = list(getattr(sys.modules.get(module), "__dict__", {}).items())
    return next(((module, key) for key, value in members if value is obj), None)


def by_name(module: str, path: str) -> Reduction:
    """Returns the reduction that imports a module's member."""
    home, label = sys.modules.get(module), Label(f"{module}.{path}")
    # A member of the user's module may read that module's variables.
    fill, state = (_bring_along, home) if is_users(home) else (None, None)
    return Reduction(find, (module, path), fill, state, FROZEN | IMPORT, label)


def _bring_along(member: object, module: object) -> None:
    """Does nothing: being linked is enough for the module to be loaded with its variables."""


def reduce_module(module: ModuleType) -> Reduction:
    """Reduces a module to its name. One of the user's also takes its plain variables."""
    name = module.__name__
    if sys.modules.get(name) is not module:
        name = next((key for key, value in list(sys.modules.items()) if value is module), name)
    if name not in sys.modules or (name != "__main__" and not _can_be_imported(package_of(name))):
        raise NotTransferable(f"the module {name} cannot be imported by its name")
    flags, label = IMPORT | MODULE, Label(name)
    if name == "__main__" or not is_users(module):
        return Reduction(_import_with_submodules, (name,), flags=flags | FROZEN, label=label)
    # `config.RATE = 3` must be seen on the other side, and so must a reload.
    data = {k: v for k, v in vars(module).items() if not k.startswith("__") and _is_data(v)}
    state = _file_stamp(module), _reloads(module), data
    return Reduction(_import_with_submodules, (name,), _fill_module, state, flags, label)


def _is_data(value: object) -> bool:
    """Tells whether a value consists of nothing but built-in numbers, texts and containers."""
    level = [value]
    for _ in range(20):  # Anything deeper is taken for a cycle.
        if not _DATA.issuperset(map(type, level)):
            return False
        if not (level := gc.get_referents(*level)):
            return True
    return False


def _can_be_imported(name: str) -> bool:
    """Tells a module that was imported from one that was made while the program ran."""
    module = sys.modules.get(name)
    return getattr(module, "__spec__", None) is not None or hasattr(module, "__file__")


def _import_with_submodules(name: str) -> ModuleType:
    """Imports a module, and those under it that cells imported in workers."""
    module = load(name)
    import_quietly(sorted(sub for sub in _stated_elsewhere if sub.startswith(f"{name}.")))
    return module


def _file_stamp(module: ModuleType) -> int:
    try:
        return os.stat(module.__file__ or "").st_mtime_ns
    except OSError:
        return 0


# For each of the user's modules: the spec last seen, which a reload replaces, and a count.
_specs: dict[str, tuple[object, int]] = {}


def _reloads(module: ModuleType) -> int:
    """Returns how often a module is known to have been reloaded."""
    spec, count = _specs.get(module.__name__, (module.__spec__, 0))
    count += spec is not module.__spec__
    _specs[module.__name__] = module.__spec__, count
    return count


def _fill_module(module: ModuleType, state: tuple[int, int, dict[str, Any]]) -> None:
    """Repeats the other process's reload of a user's module, and sets its variables."""
    stamp, reloads, data = state
    if module.__name__ in _specs and reloads > _reloads(module):
        importlib.reload(module)
    _specs[module.__name__] = module.__spec__, reloads
    if stamp != _file_stamp(module):  # The file has been edited since, and it wins.
        return
    own = vars(module)
    moved = {id(own[k]): v for k, v in data.items() if type(own.get(k)) in (list, dict, set)}
    # `from config import PARAMS` in another module must go on naming the same object.
    for other in filter(is_users, list(sys.modules.values()) if moved else ()):
        if other.__name__ != "__main__":
            vars(other).update({k: moved[id(v)] for k, v in vars(other).items() if id(v) in moved})
    own.update(data)


def submodules_used(roots: Iterable[str], words: Collection[str]) -> list[str]:
    """Returns the known submodules of `roots` that code with these attribute names can reach."""
    complete = {package for plugin in plugins.PLUGINS for package in plugin.complete_packages}
    found, parents = [], [root for root in roots if package_of(root) not in complete]
    while parents:
        parent = parents.pop()
        for word in words:
            name = f"{parent}.{word}"
            if name in sys.modules or name in _imported_elsewhere:
                found.append(name)
                parents.append(name)
    return found


def import_quietly(names: Iterable[str]) -> None:
    """Imports modules. One that fails is reported where it is used, as a missing attribute."""
    for name in names:
        if name not in sys.modules:
            with contextlib.suppress(Exception, Blocked):
                load(name)


def note_imports(imported: Collection[str], stated: Collection[str]) -> None:
    """Notes a worker's new submodules, and imports those that cells named, if that is cheap."""
    _imported_elsewhere.update(imported)
    named = sorted(name for name in stated if name in _imported_elsewhere)
    _stated_elsewhere.update(named)
    with blocking_frameworks():
        import_quietly(name for name in named if package_of(name) in sys.modules)
