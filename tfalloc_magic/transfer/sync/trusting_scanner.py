"""Packs what the other end lacks, without looking for changes."""

from tfalloc_magic.transfer.sync.scanner import ChangeScanner


class TrustingScanner(ChangeScanner):
    """A scanner for a process that has run nothing since the last transfer. It compares nothing."""

    def visit_shared(self) -> None:
        """Does nothing, as no shared object can have changed."""

    def _is_unchanged(self, flags: int) -> bool:
        return True
