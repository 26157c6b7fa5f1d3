"""Modules and their members travel by name. Finding them must not load TensorFlow by accident."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import sys
import sysconfig
import threading
from collections.abc import Collection, Iterable, Iterator
from types import ModuleType
from typing import Any

from tfalloc_magic.transfer.records import FROZEN, IMPORT, MODULE, Label, NotTransferable, Reduction

FRAMEWORKS = frozenset({"tensorflow", "keras", "tf_keras"})
_DATA = {type(None), bool, int, float, complex, str, bytes, tuple, list, dict, set}
# Names that every version of Python has, for those that only some have.
_PORTABLE = {"pathlib._local": "pathlib", "enum.EnumType": "EnumMeta"}
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")

# Submodules that workers have imported. `import a.b` binds only `a`, so nothing else tells.
imported_elsewhere: set[str] = set()
_stated_elsewhere: set[str] = set()
_load_tensorflow: set[str] = set()


class Blocked(BaseException):
    """An import would load TensorFlow. Not an Exception, which libraries would swallow."""


class _Guard(threading.local):
    active = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self.active and name in FRAMEWORKS:
            raise Blocked(name)


_guard = _Guard()


@contextlib.contextmanager
def keeping_tensorflow_out() -> Iterator[None]:
    """In this thread, an import of TensorFlow raises Blocked unless it is already loaded."""
    # It is never taken out again: another thread's import would then skip a finder.
    if _guard not in sys.meta_path:
        sys.meta_path.insert(0, _guard)
    before, _guard.active = _guard.active, "tensorflow" not in sys.modules
    try:
        yield
    finally:
        _guard.active = before


def package_of(name: object) -> str:
    return name.partition(".")[0] if isinstance(name, str) else ""


def is_always_there(name: object) -> bool:
    package = package_of(name)
    return package in sys.stdlib_module_names or package in ("numpy", "tfalloc_magic")


def is_users(module: ModuleType | None) -> bool:
    """Whether it comes from a working folder and not from an installed package."""
    if type(module) is not ModuleType:  # Asking a lazy module for anything would load it.
        return False
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return False
    installed = "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD)
    return not installed and package_of(module.__name__) not in (*FRAMEWORKS, "tfalloc_magic")


def load(name: str) -> ModuleType:
    if name in sys.modules:
        return importlib.import_module(name)
    if name in _load_tensorflow and _guard.active:
        raise Blocked(name)
    before = set(sys.modules)
    try:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError:
            importlib.invalidate_caches()  # The other process may have just written it.
            return importlib.import_module(name)
    except Blocked:
        _load_tensorflow.add(name)
        # A later import of the abandoned package would not attach these to it again.
        for added in sorted(set(sys.modules) - before):
            parent = added.rpartition(".")[0]
            is_source = str(getattr(sys.modules[added], "__file__", "")).endswith(".py")
            if parent and parent not in sys.modules and is_source:
                del sys.modules[added]
        raise


def find(module: str, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), load(module))


def globals_of(module: str) -> dict[str, Any]:
    return vars(load(module))


def name_of(obj: Any) -> tuple[str, str] | None:
    """The module and the path under which another process finds this function or class."""
    name, path = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    if not isinstance(name, str) or name == "__main__" or name not in sys.modules:
        return None
    module = sys.modules[name]
    if getattr(module, "__spec__", None) is None and not hasattr(module, "__file__"):
        return None
    if isinstance(path, str) and "<locals>" not in path:
        name, path = _PORTABLE.get(name, name), _PORTABLE.get(f"{name}.{path}", path)
        with contextlib.suppress(Exception):
            if functools.reduce(getattr, path.split("."), sys.modules[name]) is obj:
                return name, path
    return member_name(name, obj)


def member_name(module: str, obj: Any) -> tuple[str, str] | None:
    members = list(getattr(sys.modules.get(module), "__dict__", {}).items())
    return next(((module, key) for key, value in members if value is obj), None)


def by_name(module: str, path: str) -> Reduction:
    plan = Reduction(find, (module, path), flags=FROZEN | IMPORT, label=Label(f"{module}.{path}"))
    if is_users(sys.modules.get(module)):  # It may read its module's variables.
        return plan._replace(fill=_bring_along, state=sys.modules[module])
    return plan


def _bring_along(member: object, module: object) -> None:
    """Being linked is enough for the module to be loaded."""


def reduce_module(module: ModuleType) -> Reduction:
    if module is getattr(sys.modules.get("tensorflow"), "__dict__", {}).get("keras"):
        return by_name("tensorflow", "keras")  # A lazy loader, which picks Keras 2 or 3.
    name = module.__name__
    if sys.modules.get(name) is not module:
        name = next((key for key, value in list(sys.modules.items()) if value is module), name)
    if name not in sys.modules or (name != "__main__" and not _can_be_imported(name)):
        raise NotTransferable(f"the module {name} cannot be imported by its name")
    flags, label = IMPORT | MODULE, Label(name)
    if name == "__main__" or not is_users(module):
        return Reduction(_import_with_submodules, (name,), flags=flags | FROZEN, label=label)
    # `config.RATE = 3` must be seen on the other side, and so must a reload.
    data = {k: v for k, v in vars(module).items() if not k.startswith("__") and _is_data(v)}
    state = _file_stamp(module), _reloads(module), data
    return Reduction(_import_with_submodules, (name,), _fill_module, state, flags, label)


def _is_data(value: object) -> bool:
    level = [value]
    for _ in range(20):  # Anything deeper is taken for a cycle.
        if not _DATA.issuperset(map(type, level)):
            return False
        if not (level := gc.get_referents(*level)):
            return True
    return False


def _can_be_imported(name: str) -> bool:
    package = sys.modules.get(package_of(name))
    return getattr(package, "__spec__", None) is not None or hasattr(package, "__file__")


def _import_with_submodules(name: str) -> ModuleType:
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
    spec, count = _specs.get(module.__name__, (module.__spec__, 0))
    count += spec is not module.__spec__
    _specs[module.__name__] = module.__spec__, count
    return count


def _fill_module(module: ModuleType, state: tuple[int, int, dict[str, Any]]) -> None:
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
    """The loaded submodules of `roots` that code with these attribute names can reach."""
    found, parents = [], [root for root in roots if package_of(root) not in ("keras", "tf_keras")]
    while parents:
        parent = parents.pop()
        for word in words:
            name = f"{parent}.{word}"
            if name in sys.modules or name in imported_elsewhere:
                found.append(name)
                parents.append(name)
    return found


def import_quietly(names: Iterable[str]) -> None:
    """One that fails is reported where it is used, as a missing attribute."""
    for name in names:
        if name not in sys.modules:
            with contextlib.suppress(Exception, Blocked):
                load(name)


def adopt(imported: Collection[str], stated: Collection[str]) -> None:
    """Notes a worker's new submodules, and imports those that the user named, if it is cheap."""
    imported_elsewhere.update(imported)
    named = sorted(name for name in stated if name in imported_elsewhere)
    _stated_elsewhere.update(named)
    with keeping_tensorflow_out():
        import_quietly(name for name in named if package_of(name) in sys.modules)
