"""Tells when an error in a worker was probably caused by isolation, and what to do about it."""

import re
import sys
from collections.abc import Callable

from tfalloc_magic.transfer import left_behind
from tfalloc_magic.transfer.state.library_calls import all_classes
from tfalloc_magic.workers.message_parts import ErrorReport

_UNDEFINED = re.compile(r"(?:name|variable) '(\w+)' is not defined|^'(\w+)'$")
_NO_MODULE = re.compile(r"^No module named '([\w.]+)'")
_NO_ATTRIBUTE = re.compile(
    r"(?:module '(?P<module>[\w.]+)'|'(?P<instance>[\w.]+)' object|type object '(?P<cls>\w+)')"
    r" has no attribute '(?P<name>\w+)'"
)


def hint(error: ErrorReport, was_not_sent: Callable[[str], bool]) -> str | None:
    """Returns advice if the kernel has what the worker lacked, or may have."""
    undefined = _UNDEFINED.search(error.text)
    where = "\n".join(error.traceback or ())
    # A KeyError counts only if a namespace was the dict.
    looked_up = error.name != "KeyError" or re.search("globals|f_locals|user_ns|__dict__", where)
    if undefined and looked_up and was_not_sent(name := undefined[1] or undefined[2]):
        return (
            f"The notebook has a variable {name}, but nothing in the cell's code told that it "
            f"needs it. Add it to the first line: %%tf_isolated in={name}"
        )
    if (missing := _NO_ATTRIBUTE.search(error.text)) and _kernel_has(missing):
        return (
            f"The kernel has this {missing['name']}, but whatever added it has not run in the "
            f"worker. {left_behind.SETUP_ADVICE}"
        )
    if (absent := _NO_MODULE.search(error.text)) and _was_made_here(absent[1]):
        return (
            f"The kernel has a module {absent[1]} that no import finds. {left_behind.SETUP_ADVICE}"
        )
    for call, package in left_behind.suspects.items():
        if re.search(rf"\b{re.escape(package)}\b", error.text) or f"/{package}/" in where:
            return (
                f"An earlier cell called {call}, and what that did may have stayed in another "
                f"process. If this cell relies on it: {left_behind.SETUP_ADVICE}"
            )
    return None


def _was_made_here(name: str) -> bool:
    """Tells whether the kernel's code has put a module into `sys.modules` under this name."""
    module = sys.modules.get(name)
    return module is not None and getattr(getattr(module, "__spec__", None), "name", "") != name


def _kernel_has(missing: re.Match[str]) -> bool:
    """Tells whether the module, or each class of that name, has the attribute in this process."""
    name = missing["name"]
    if missing["module"]:
        return name in getattr(sys.modules.get(missing["module"]), "__dict__", ())
    kind = (missing["instance"] or missing["cls"]).rpartition(".")[2]
    classes = [cls for cls in all_classes() if cls.__name__ == kind]
    # A descriptor of the class may itself raise this error, for an instance that is not ready.
    return any(_is_added(cls, name) for cls in classes)


def _is_added(cls: type, name: str) -> bool:
    """Tells whether a library's class has a member that its own source does not explain."""
    owner = next((parent for parent in cls.__mro__ if name in vars(parent)), None)
    if owner is None or cls.__module__ == "__main__":
        return False
    kind = type(vars(owner)[name])
    return not (hasattr(kind, "__set__") or kind.__name__ == "cached_property")
