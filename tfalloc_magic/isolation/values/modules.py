"""Transfers modules and their members by name, and tells the user's modules from libraries.

Importing for a transfer must not load a heavy framework by accident, which would cost a kernel
seconds and could take the GPU. A user's module may import a framework in turn, so the only way to
find out is to try, and to stop the import if it gets that far.
"""

import contextlib
import functools
import importlib
import sys
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from tfalloc_magic.isolation import activity
from tfalloc_magic.isolation.values import plugins
from tfalloc_magic.isolation.values.plugins import PLUGINS
from tfalloc_magic.isolation.values.records import (
    FROZEN,
    IMPORT,
    MODULE,
    Label,
    NotTransferable,
    Reduction,
)
from tfalloc_magic.system.imports import package_of


class Blocked(BaseException):
    """An import that would load a framework. Not an Exception, which libraries would swallow."""


class _Blocker(threading.local):
    """An import finder and loader that refuses the `packages` that the current thread has set.

    Finding one is harmless: a library may look for a framework while it is imported.
    """

    packages: Collection[str] = ()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.packages:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        if spec := next(filter(None, others), None):
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: Any) -> None:
        raise Blocked(spec.name)

    exec_module = create_module  # Python wants a loader to have both.


_blocker = _Blocker()
# The modules whose import has been blocked. Another attempt would repeat their side effects.
_need_framework: set[str] = set()


@contextlib.contextmanager
def blocking_frameworks() -> Iterator[None]:
    """Makes this thread's imports of a heavy framework raise `Blocked`, unless it is loaded."""
    # The blocker stays there, since removing it would make another thread's import skip a finder.
    if _blocker not in sys.meta_path:
        sys.meta_path.insert(0, _blocker)
    before = _blocker.packages
    groups = (plugin.heavy_packages for plugin in PLUGINS)
    _blocker.packages = [name for group in groups for name in group if group[0] not in sys.modules]
    try:
        yield
    finally:
        _blocker.packages = before


def load(name: str) -> ModuleType:
    """Imports a module, and cleans up after an import that was blocked halfway."""
    if name in sys.modules:
        return importlib.import_module(name)  # This waits for a thread that is still importing it.
    if name in _need_framework and _blocker.packages:
        raise Blocked(name)
    before = set(sys.modules)
    try:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name in _blocker.packages:  # Only the workers' Python has the framework.
                raise Blocked(error.name) from None
            importlib.invalidate_caches()  # The other process may have just written it.
            return importlib.import_module(name)
    except Blocked:
        _need_framework.add(name)
        # A later import of the abandoned package would not attach these to it again.
        for added in sorted(set(sys.modules) - before):
            parent = added.rpartition(".")[0]
            is_source = str(getattr(sys.modules[added], "__file__", "")).endswith(".py")
            if parent and parent not in sys.modules and is_source:
                del sys.modules[added]
        raise


# Names

# Names that every version of Python has, for those that only some have.
_PORTABLE = {"pathlib._local": "pathlib", "enum.EnumType": "EnumMeta"}

# Submodules that workers have imported. `import a.b` binds only `a`, so nothing else tells.
_imported_elsewhere: set[str] = set()
# The submodules among those that a cell named in an import statement.
_stated_elsewhere: set[str] = set()
sent_by_value: weakref.WeakSet[Any] = weakref.WeakSet()
"""The functions that a patch has once replaced. In another process the patch may still stand."""
displaced: dict[tuple[str, str], Any] = {}
"""The built-in functions that a patch has replaced, by module and name. None can be copied."""
reassigned: set[tuple[str, str]] = set()
"""The members, by module and name, that the notebook may have set. Elsewhere they differ."""
library_tables: dict[int, tuple[str, str]] = {}
"""By id: the module and name of each library's dict, list or set whose changes are carried."""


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
    """Tells whether the module with this name and file is the user's, without importing it."""
    if not file.endswith(".py") or plugins.is_heavy_package(package_of(name)):
        return False
    return activity.is_users({"__name__": name, "__file__": file})


def is_notebooks(function: FunctionType) -> bool:
    """Tells whether a function's code is the notebook's, whatever name it has been given."""
    return function.__globals__.get("__name__") == "__main__"


def unwrapped(member: Any) -> Any:
    """Returns what a method, a property or the like is made of, and any other member as it is."""
    cls = type(member)
    if cls in (classmethod, staticmethod, MethodType):
        return member.__func__
    if cls in (functools.partial, functools.partialmethod, functools.cached_property):
        return member.func
    return member.fget if cls is property else member


def function_in(member: Any) -> FunctionType | None:
    """Returns the Python function that a member of a class or module is, or is made of."""
    inner = unwrapped(member)
    return inner if type(inner) is FunctionType else None


def main_namespace() -> dict[str, Any]:
    """Returns the variables of the notebook or script."""
    return getattr(sys.modules.get("__main__"), "__dict__", {})


def find(module: str, path: str) -> Any:
    """Imports a module, and returns its member at a dotted path. A dict's step is a key."""
    found: Any = load(module)
    for name in path.split("."):
        found = found[name] if type(found) is dict else getattr(found, name)
    return found


def call(module: str, path: str, *args: Any) -> Any:
    """Calls a module's member, for a class that pickle cannot find by its own name."""
    return find(module, path)(*args)


def name_of(obj: Any) -> tuple[str, str] | None:
    """Returns the module and the path under which another process finds a function or class."""
    name, path = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    if not isinstance(name, str) or name == "__main__" or package_of(name) not in sys.modules:
        return None
    if name not in sys.modules:  # `np.recarray` names `numpy.rec`, which NumPy has yet to import.
        with blocking_frameworks():
            import_quietly([name])
    is_by_value = type(obj) is FunctionType and (is_notebooks(obj) or obj in sent_by_value)
    if is_by_value or not _can_be_imported(name):
        return None
    if isinstance(path, str) and "<locals>" not in path:
        name, path = _PORTABLE.get(name, name), _PORTABLE.get(f"{name}.{path}", path)
        with contextlib.suppress(Exception):
            if functools.reduce(getattr, path.split("."), sys.modules[name]) is obj:
                return name, path
    if type(obj) is FunctionType and is_users(sys.modules[name]):
        return None  # The variable that holds it may hold another one after an import.
    return member_name(name, obj)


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
    # Other packages import the object from its own, which has it in a private and a public module.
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


# What each process makes for itself, by running a set-up cell, goes by name as a library's members
# do. So `db` is the kernel's connection in the kernel, and the worker's in a worker.

setup_values = SimpleNamespace()


def setup_value_names() -> dict[int, tuple[str, str]]:
    """Returns, by id, the module and the path under which each of `setup_values` is found."""
    return {
        id(value): (__name__, f"setup_values.{key}") for key, value in vars(setup_values).items()
    }
