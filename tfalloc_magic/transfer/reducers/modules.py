"""Transfers modules and their members by name, and tells the user's from libraries."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Collection, Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tfalloc_magic.activity import authors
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

# Names that every version of Python has, for those that only some have.
_PORTABLE = {"pathlib._local": "pathlib", "enum.EnumType": "EnumMeta"}

# Submodules that workers have imported. `import a.b` binds only `a`, so nothing else tells.
_imported_elsewhere: set[str] = set()
# Those of them that a cell named in an import statement.
_stated_elsewhere: set[str] = set()
sent_by_value: weakref.WeakSet[Any] = weakref.WeakSet()
"""The functions that a patch has once taken the place of. In another process it may still have."""
displaced: dict[tuple[str, str], Any] = {}
"""The same for built-in functions, by module and name, as those cannot be copied."""
reassigned: set[tuple[str, str]] = set()
"""The members, by module and name, that the notebook may have set. Elsewhere they differ."""


def is_always_there(name: object) -> bool:
    """Tells whether a module is one that every process can import, and cheaply."""
    package = package_of(name)
    return package in sys.stdlib_module_names or package in ("numpy", "tfalloc_magic")


def is_users(module: ModuleType | None) -> bool:
    """Tells whether a module comes from a working folder and not from an installed package."""
    if type(module) is not ModuleType:  # Asking a lazy module for anything would load it.
        return False
    file = vars(module).get("__file__")
    return isinstance(file, str) and is_users_file(module.__name__, file)


def is_users_file(name: str, file: str) -> bool:
    """Tells the same of the module with this name and file, which need not be imported."""
    if not file.endswith(".py") or plugins.is_heavy_package(package_of(name)):
        return False
    return authors.is_users({"__name__": name, "__file__": file})


def is_notebooks(function: FunctionType) -> bool:
    """Tells whether a function's code is the notebook's, whatever name it has been given."""
    return function.__globals__.get("__name__") == "__main__"


def function_in(member: Any) -> FunctionType | None:
    """Returns the Python function that a member of a class or module is, or is made of."""
    cls = type(member)
    if cls in (classmethod, staticmethod, MethodType):
        member = member.__func__
    elif cls is property:
        member = member.fget
    elif cls in (functools.partial, functools.partialmethod, functools.cached_property):
        member = member.func
    return member if type(member) is FunctionType else None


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
    if not _can_be_imported(name) or (type(obj) is FunctionType and _has_no_name(obj)):
        return None
    if isinstance(path, str) and "<locals>" not in path:
        name, path = _PORTABLE.get(name, name), _PORTABLE.get(f"{name}.{path}", path)
        with contextlib.suppress(Exception):
            if functools.reduce(getattr, path.split("."), sys.modules[name]) is obj:
                return name, path
    if type(obj) is FunctionType and is_users(sys.modules[name]):
        return None  # The variable that holds it may hold another one after an import.
    return member_name(name, obj)


def _has_no_name(function: FunctionType) -> bool:
    return is_notebooks(function) or function in sent_by_value


def find_displaced(module: str, name: str) -> Any:
    """Returns a built-in function whose place a patch has taken, or is about to take."""
    return displaced.setdefault((module, name), find(module, name))


def member_name(module: str, obj: Any) -> tuple[str, str] | None:
    """Searches a module for `obj`, and returns the module's name and the member's."""
    members = list(getattr(sys.modules.get(module), "__dict__", {}).items())
    return next(((module, key) for key, value in members if value is obj), None)


def home_of(obj: Any, name: str) -> str:
    """Returns the module of an object that does not know its own, as SciPy's ufuncs do not."""
    holders = [
        key
        for key, module in list(sys.modules.items())
        if type(module) is ModuleType and vars(module).get(name) is obj
    ]
    # Others import it from there. Its own package has it in a private and in a public module.
    packages = [package_of(key) for key in holders if not _is_python_source(key)]
    own = [key for key in holders if package_of(key) in packages]
    return min(own or holders, key=len, default=type(obj).__module__)


def _is_python_source(module: str) -> bool:
    return module == "__main__" or str(vars(sys.modules[module]).get("__file__")).endswith(".py")


def by_name(module: str, path: str) -> Reduction:
    """Returns the reduction that imports a module's member."""
    home, label = sys.modules.get(module), Label(f"{module}.{path}")
    # A member of the user's module may read that module's variables.
    fill, state = (_bring_along, home) if is_users(home) else (None, None)
    return Reduction(find, (module, path), fill, state, FROZEN | IMPORT, label)


def _bring_along(member: object, module: object) -> None:
    """Does nothing: being linked is enough for the module to be loaded with its variables."""


def _import_name(module: ModuleType) -> str | None:
    """Returns the name by which another process can import a module, if there is one."""
    name = module.__name__
    if sys.modules.get(name) is not module:
        # An instance of a subclass may be a proxy of the module that has its name.
        own = "" if type(module) is ModuleType or name not in sys.modules else name
        name = next((key for key, value in list(sys.modules.items()) if value is module), own)
    return name if name == "__main__" or _can_be_imported(package_of(name)) else None


def has_name(module: ModuleType) -> bool:
    """Tells whether another process can import a module."""
    return _import_name(module) is not None


def reduce_module(module: ModuleType) -> Reduction:
    """Reduces a module to its name."""
    if not (name := _import_name(module)):
        raise NotTransferable(f"the module {module.__name__} cannot be imported by its name")
    flags = IMPORT | MODULE | FROZEN
    return Reduction(_import_with_submodules, (name,), flags=flags, label=Label(name))


def _can_be_imported(name: str) -> bool:
    """Tells a module that was imported from one that was made while the program ran."""
    module = sys.modules.get(name)
    return getattr(module, "__spec__", None) is not None or hasattr(module, "__file__")


def _import_with_submodules(name: str) -> ModuleType:
    """Imports a module, and those under it that cells imported in workers."""
    module = load(name)
    import_quietly(sorted(sub for sub in _stated_elsewhere if sub.startswith(f"{name}.")))
    return module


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
