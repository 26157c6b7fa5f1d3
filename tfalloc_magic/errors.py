"""The errors that users see. Each message says what to do next."""


class TfallocError(Exception):
    """The base of every error that tfalloc_magic raises."""

    def _render_traceback_(self) -> list[str]:
        """Returns the lines that IPython shows in place of a traceback through our own frames."""
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class SettingsError(TfallocError, ValueError):
    """A setting is misspelt, ambiguous or out of range."""


class NoSuchCardError(TfallocError, IndexError):
    """A GPU was named that this process was not given."""


class ShareError(TfallocError, ValueError):
    """A share is not free, or cannot be enforced."""


class TravelError(TfallocError):
    """A value cannot be transferred to a worker or back from one."""


class WorkerError(TfallocError):
    """A worker could not start, or died."""


class WorkerTimeoutError(WorkerError, TimeoutError):
    """A worker ran past its ``timeout``."""


class SuspendError(TfallocError):
    """A process could not be suspended or resumed."""
