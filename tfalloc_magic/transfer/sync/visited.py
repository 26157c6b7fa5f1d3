"""Answers questions about the objects that a scan has visited."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from tfalloc_magic.transfer.codec.placeholder import Placeholder
from tfalloc_magic.transfer.plugins import PLUGINS
from tfalloc_magic.transfer.records import (
    FAILED,
    IMPORT,
    MODULE,
    NEEDS_ALL_PARTS,
    NEEDS_FRAMEWORK,
    Record,
    package_of,
)
from tfalloc_magic.transfer.reducers import modules
from tfalloc_magic.transfer.sync.shared_objects import (
    Entry,
    holders,
)


class VisitedGraph:
    """The visited objects with their links. `ChangeScanner` fills it in."""

    def __init__(self) -> None:
        # The variables, attribute names and modules that what has been visited refers to.
        self.reads: set[str] = set()
        self.words: set[str] = set()
        self.modules: set[str] = set()
        self._links: dict[Entry, list[Entry]] = {}
        self._records: dict[Entry, Record] = {}
        self._parents: dict[Entry, list[Entry]] | None = None

    def _flags(self, entry: Entry) -> int:
        """Returns the flags of an object's present record, or else of its baseline."""
        return self._records[entry].content.flags if entry in self._records else entry.flags

    def _parents_of(self, entry: Entry) -> list[Entry]:
        """Returns the visited objects that link to this one."""
        if self._parents is None:
            self._parents = defaultdict(list)
            for parent, children in self._links.items():
                for child in children:
                    self._parents[child].append(parent)
        return self._parents.get(entry, [])

    def needs_of(self, entry: Entry) -> tuple[list[Entry], Iterable[str]]:
        """Returns the parts of a visited object, and the variables that its own code reads."""
        content = self._records[entry].content if entry in self._records else entry.content
        return self._links.get(entry, []), content.reads if content else ()

    def may_use_framework(self, imports: Iterable[str]) -> bool:
        """Tells whether the visited code, or one of these imports, may call a framework.

        In doubt it may, as any module outside the standard library could.
        """
        return not all(map(modules.is_always_there, [*self.modules, *imports])) or any(
            self._flags(entry) & NEEDS_FRAMEWORK or self._flags(entry) & (IMPORT | MODULE) == IMPORT
            for entry in self._links
        )

    def packages(self, imports: Iterable[str]) -> set[str]:
        """Returns the packages of these imports, and of the visited objects and modules."""
        names = {*imports, *self.modules}
        names.update(cls.__module__ for cls in {type(entry.obj) for entry in self._links})
        for entry in self._links:
            content = self._records[entry].content if entry in self._records else entry.content
            if content and content.flags & IMPORT:
                names.add(content.label.kind)
            elif content and content.flags & NEEDS_FRAMEWORK:
                names.update(name for plugin in PLUGINS for name in plugin.heavy_packages)
        return set(map(package_of, names)) - {"builtins", "tfalloc_magic", "__main__"}

    def holders_of_parked(self) -> set[Entry]:
        """Returns the visited objects that need a framework, or hold one that does."""
        found = {entry for entry in self._links if self._flags(entry) & NEEDS_FRAMEWORK}
        stack = list(found)
        while stack:
            fresh = set(self._parents_of(stack.pop())) - found
            found |= fresh
            stack += fresh
        self._parents = None  # More may be visited.
        return found

    def is_closed(self) -> bool:
        """Tells whether the visited objects lead to no others, as a library's code might."""
        opaque = IMPORT | FAILED | NEEDS_FRAMEWORK | NEEDS_ALL_PARTS
        return not any(self._flags(e) & opaque or type(e.obj) is Placeholder for e in self._links)

    def has_visited(self, entry: Entry) -> bool:
        """Tells whether the scan has come to an object."""
        return entry in self._links

    def failed(self, entry: Entry) -> bool:
        """Tells whether an object will arrive as a placeholder."""
        return bool(self._flags(entry) & FAILED)

    def reachable(
        self, roots: Iterable[Entry], enter: Callable[[Entry], bool] = lambda entry: True
    ) -> dict[Entry, Entry]:
        """Returns each entry under the roots, with the root that it was first reached from."""
        owners = {root: root for root in roots}
        stack = list(owners)[::-1]
        while stack:
            parent = stack.pop()
            for child in self._links.get(parent, ()):
                if child not in owners and enter(child):
                    owners[child] = owners[parent]
                    stack.append(child)
        return owners

    def variables_holding(
        self, parts: Mapping[Entry, str], named: Mapping[str, Entry]
    ) -> dict[str, str]:
        """Returns the names of the variables that hold one of the parts, each with its text."""
        found = holders(parts, self._parents_of)
        return {name: found[entry] for name, entry in named.items() if entry in found}
