"""This process's share: the settings of a kernel, worker or script, and the one path to apply them.

A framework fixes each setting at some stage: ``path`` and ``loglevel`` by its import, the set of
GPUs by its first listing of devices, and the share and the thread pools by its first operation.
A later value is too late for this process. It still counts for workers, and the user is told so.
"""

import os
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import cuda
from tfalloc_magic.notices import say
from tfalloc_magic.settings import Scope, Settings, defaults, parse
from tfalloc_magic.shares import children, environment, frameworks, limits
from tfalloc_magic.shares.frameworks import has_started, started_name
from tfalloc_magic.shares.hold import Hold
from tfalloc_magic.shares.plan import Plan, check

_SHARE = Scope.SHARE.keys
_IN_FORCE = "In force: "


def _put_first(folder: str) -> Callable[[], None]:
    """Puts a folder first on sys.path. Returns what undoes it."""
    sys.path.insert(0, folder)
    return lambda: sys.path.remove(folder) if folder in sys.path else None


_ACTIONS: dict[str, Callable[[Any], Callable[[], None]]] = {
    "nproc": limits.set_nproc,
    "threads": limits.limit_loaded_pools,
    "path": _put_first,
}
"""What applies each setting that acts on the host. It returns what undoes it."""


class ProcessShare:
    """This process's share of the GPUs, and the other settings that act on it.

    Settings come in layers: TFALLOC_DEFAULTS, then those that a worker or script was started with,
    then those that the user has asked for since. Every change ends in `_apply`. Frameworks read the
    public attributes, and are never written to.
    """

    def __init__(self) -> None:
        self.hold = Hold(on_change=self.bind_children)
        self.held: dict[str, int] = {}
        """What the holder of the share takes to be its own use of each GPU, by UUID."""
        self.applied = Settings()
        """What this process really runs with. It lags behind once a framework has fixed things."""
        self.loglevel = "info"
        """The level below which a framework's native log is dropped."""
        self.loglevel_given = False
        """Whether that level is a setting, and not the user's own variable or the default."""
        self._asked = Settings()
        self._inherited: Settings | None = None
        self._is_worker = False
        self._undo: dict[str, Callable[[], None]] = {}
        self._told: set[str] = set()

    @property
    def plan(self) -> Plan | None:
        """The GPUs and the share, once they are chosen."""
        return self.hold.plan

    def binds_frameworks(self) -> bool:
        """Returns whether a framework has anything to follow, now or when it starts."""
        return bool(self.plan or self.hold.settings or self.applied.threads)

    def binds_all(self) -> bool:
        """Returns whether a share is in force that binds every framework and Python program."""
        if self.plan:
            return self.plan.binds_all
        return self.hold.is_bounded() and bool(
            self.hold.settings and self.hold.settings.cap == "all"
        )

    def bind_children(self) -> None:
        """Sets the variables that pass the share on under ``cap=all``, or else unsets them."""
        hold, plan, inheritance, limit = self.hold, self.plan, None, None
        if self.binds_all():
            words = (hold.settings or self.in_force()).pick([*_SHARE, "wait"]).words()
            as_json, is_reserved = plan.to_json() if plan else None, hold.is_reserved_elsewhere
            inheritance = children.Inheritance(hold.holder, as_json, words, is_reserved, self.held)
            limit = plan.share - plan.headroom if plan and plan.share else None
        environment.bind_children(inheritance, limit)

    def in_force(self) -> Settings:
        """Returns all the layers of settings together, including those too late to apply here."""
        return self._asked.over(self._base())

    def is_news(self, note: str) -> bool:
        """Returns whether the user has yet to be told this, and records that they now have been."""
        told = note in self._told
        self._told.add(note)
        return not told

    def describe(self) -> str:
        """Returns the settings and the share, as a bare ``%tfalloc`` shows them."""
        lines = [f"Settings: {self._asked.words() or 'none given'}"]
        if site := defaults().words():
            lines.append(f"TFALLOC_DEFAULTS: {site}")
        if has_started():
            lines.append(f"This kernel (fixed, since {started_name()} has started): {self._gpus()}")
        elif self.plan:
            lines.append(f"This kernel (once TensorFlow starts): {self._gpus()}")
        return "\n".join(lines)

    def configure(self, settings: Settings, *, on_wait: Callable[[str], None]) -> str:
        """Adds a ``%tfalloc`` line's settings, and returns the text to show.

        What is too late for this process is kept for workers. A refusal changes nothing.
        """
        settings, wanted = self._resolve(settings)
        if wanted.on == "slurm":
            self._asked = settings.over(self._asked)
            if not has_started():
                self.hold.defer(None)  # The GPUs and the share are the node's.
            return f"Isolated cells run on Slurm, with {wanted.words()}."
        wanted = _with_site(wanted)
        return "\n".join(self._add(settings, wanted, self._out_of_reach(settings, wanted), on_wait))

    def allocate(self, settings: Settings) -> None:
        """Adds the settings of a call to `allocate`, which is silent unless something is amiss.

        Raises ShareError if anything but the log level is too late for this process.
        """
        settings, wanted = self._resolve(settings)
        wanted = _with_site(wanted)
        late = self._out_of_reach(settings, wanted)
        if vital := [name for name in late if name != "loglevel"]:
            raise ShareError(
                f"{self._why_fixed(vital)} Set {wanted.pick(vital).words()} before TensorFlow is "
                "first used, or run the code in a worker with @isolated or %%tf_isolated."
            )
        for line in self._add(settings, wanted, late, say):
            if not (line.startswith(_IN_FORCE) or (self.plan and line == self._gpus())):
                say(line)

    def apply_defaults(self) -> None:
        """Applies TFALLOC_DEFAULTS. No GPU is looked at until a framework needs one."""
        try:
            wanted = _for_this_process(self.in_force())
            if not wanted.given():
                return
            check(wanted)
            wanted = _with_site(wanted)
            late = self._too_late(wanted)
            if not (self.plan or has_started()):
                self.hold.defer(wanted)
            # If the extension is loaded again, the share that it has stays.
            self._apply(wanted, [*late, *_SHARE] if self.plan else late)
        except ValueError as error:  # An administrator's slip must not stop the extension loading.
            say(str(error) if "TFALLOC_DEFAULTS" in str(error) else f"In TFALLOC_DEFAULTS: {error}")
            return
        if late:
            say(f"{self._why_fixed(late)} TFALLOC_DEFAULTS applies to isolated cells only.")

    def apply_plan(self, plan: Plan, settings: Settings) -> None:
        """Holds a fresh worker to the plan that its kernel has reserved. See `inherit_plan`."""
        self._is_worker = True
        self.inherit_plan(plan, settings)

    def inherit_plan(self, plan: Plan, settings: Settings) -> None:
        """Holds this process to a plan that was reserved for it, such as by ``tfalloc run``.

        No framework may have started. One may have listed devices, under the plan's mask.
        """
        self._inherited = settings.pick(Scope.PROCESS.keys)
        self.applied = Settings(path=settings.path)  # Whoever started us has put it on sys.path.
        self.hold.join(os.getpid(), is_reserved=True)
        self.hold.inherit(plan)
        self._apply(settings, ["gpu"])

    def join(self, parent: children.Inheritance) -> None:
        """Holds a program to the share of the process that started it, under ``cap=all``."""
        settings, plan = parse(parent.settings), parent.plan and Plan.from_json(parent.plan)
        self._inherited, self.held = settings, parent.held
        if plan and plan.mask == os.environ.get(environment.MASK):
            self.hold.join(parent.holder, parent.is_reserved)
            self.hold.inherit(plan)
        else:  # The GPUs are yet to be chosen, or the program was given others.
            self.hold.join(parent.holder, is_reserved=False)
            self.hold.defer(replace(settings, gpu=None) if plan else settings)
        self._apply(settings, ["gpu"])

    def reset(self) -> str:
        """Goes back to the defaults as far as the frameworks allow. Returns the text to show."""
        base = self._base()
        wanted = _for_this_process(base)
        late = self._too_late(wanted)
        narrowed = not has_started() and self.hold.has_narrowed_cuda()
        self._asked = Settings()
        if not has_started():
            self.hold.defer(wanted if wanted.given() else None)
        self._apply(wanted, late)
        if not wanted.given():  # Even the default log level goes: it is as if we had never run.
            self.loglevel = "info"
            environment.restore_import_environment(keep_level=bool(_site_folders()))
        text = f"Settings are reset to {base.words()}." if base.given() else "Settings are reset."
        late += ["gpu"] if narrowed else []
        return f"{text}\n{self._workers_only(late, Settings())}" if late else text

    def _base(self) -> Settings:
        """Returns the layers of settings below those that the user has asked for."""
        if self._inherited is None:
            return defaults()
        # The mask has made the choice of GPUs, and has changed what their numbers mean.
        return replace(self._inherited.over(defaults()), gpu=None)

    def _resolve(self, settings: Settings) -> tuple[Settings, Settings]:
        """Checks new settings. Returns them with absolute paths, and all that would be in force.

        A path must mean what it meant when typed, wherever the notebook goes later. One for Slurm
        stays as it is, since it may exist only on the node.
        """
        if (settings.on or self.in_force().on) != "slurm":
            python = settings.python and environment.find_python(settings.python)
            settings = replace(_with_site(settings), python=python)
        wanted = settings.over(self.in_force())
        check(wanted)
        if wanted.nproc:
            limits.nproc_target(wanted.nproc)
        return settings, wanted

    def _add(
        self, settings: Settings, wanted: Settings, late: list[str], on_wait: Callable[[str], None]
    ) -> list[str]:
        """Applies all but the `late` of the `wanted` settings. Returns the lines to show.

        `settings` are the ones that were just given. Only those are reported as too late.
        """
        refused = [name for name in late if name in settings.given()]
        lines: list[str | None] = []
        if has_started() or any(name in _SHARE for name in late):
            if _concerns_gpus(settings) and not refused:
                lines.append(self._gpus())
        elif _concerns_gpus(settings):
            lines += self._take_gpus(wanted, on_wait)
        elif self.plan is None:
            self.hold.defer(wanted)
        elif self.hold.settings:
            self.hold.settings = wanted  # A new wait= counts when the share is checked again.
        self._asked = settings.over(self._asked)
        self._apply(wanted, late)
        if refused:
            lines.append(self._workers_only(refused, wanted.pick(refused)))
        elif not lines:
            lines.append(_IN_FORCE + wanted.words())
        if self._is_worker:
            lines.append("This holds only in the present worker. For later ones, use %tfalloc.")
        return list(filter(None, [*lines, limits.nproc_warning()]))

    def _take_gpus(self, wanted: Settings, on_wait: Callable[[str], None]) -> list[str | None]:
        """Reserves the share. Returns the line that confirms it, and any warnings."""
        self.hold.join(os.getpid(), is_reserved=False)
        plan = self.hold.take(wanted, on_wait)
        # The reason why there is no GPU is given only once.
        lines: list[str | None] = [plan.describe(note=plan.on_gpu or self.is_news(plan.note))]
        for framework in frameworks.registered:
            lines += framework.warnings()
        if wanted.cap == "all" and plan.on_gpu and not plan.share:
            lines.append("cap=all binds nothing without a share. Add mem= or frac=.")
        if plan.share and cuda.has_context() and not plan.binds_all:
            lines.append(
                "This process is already on a GPU. What it holds there comes on top of the share, "
                "and if a Session or gpu_device_name() put it there, the cap cannot hold. Restart "
                "the kernel and put %tfalloc first."
            )
        return lines

    def _apply(self, wanted: Settings, skipped: Collection[str]) -> None:
        """Makes the host, the environment and the frameworks follow all but the skipped settings.

        The hold has the plan by now.
        """
        names = [name for name in Scope.PROCESS.keys if name not in skipped]
        applied = replace(self.applied, **{name: wanted.get(name) for name in names})
        for name, action in _ACTIONS.items():
            if applied.get(name) != self.applied.get(name):
                self._undo.pop(name, lambda: None)()
                if applied.get(name):
                    self._undo[name] = action(applied.get(name))
        self.applied = applied
        # Python's loggers can follow a level that is too late for the native log.
        self.loglevel, self.loglevel_given = environment.log_level(wanted), bool(wanted.loglevel)
        variables = environment.import_environment(applied)
        variables |= environment.allocator_environment(wanted)
        if imported := bool(_site_folders()):
            del variables[environment.LOG_LEVEL]
        environment.restore_import_environment(keep_level=imported)
        environment.set_variables(variables)
        for framework in frameworks.registered:
            framework.install_cap()

    def _changed(self, wanted: Settings, *names: str) -> list[str]:
        """Returns those of the named settings that differ from what is applied."""
        # Under a plan, to spell out one of these defaults is no change.
        usual = Settings(growth=True, unified=False, cap="tensorflow") if self.plan else Settings()
        new, old = wanted.over(usual), self.applied.over(usual)
        return [name for name in names if new.get(name) != old.get(name)]

    def _too_late(self, wanted: Settings) -> list[str]:
        """Returns the settings that differ from what a framework's import or start has fixed."""
        late = []
        if folders := _site_folders():
            if not (wanted.path and os.path.realpath(wanted.path) in folders):
                late += self._changed(wanted, "path")
            level = environment.import_environment(wanted)[environment.LOG_LEVEL]
            if level != os.environ.get(environment.LOG_LEVEL, "0"):
                late += self._changed(wanted, "loglevel")
        if has_started():
            late += self._changed(wanted, *_SHARE, "threads")
        return late

    def _out_of_reach(self, settings: Settings, wanted: Settings) -> list[str]:
        """Returns the settings that are too late, and the share if CUDA cannot see its GPUs."""
        late = self._too_late(wanted)
        # This asks even after the start, because it raises for a GPU that does not exist.
        if _concerns_gpus(settings) and not self.hold.can_reach(wanted) and not has_started():
            late += dict.fromkeys(["gpu", *self._changed(wanted, *_SHARE)])
        return late

    def _gpus(self) -> str:
        """Returns the line that says which GPUs and share this process has."""
        if self.plan:
            return self.plan.describe(note=False)
        return "TensorFlow started in this process with no share."

    def _why_fixed(self, names: list[str]) -> str:
        """Returns the reason why these settings cannot change in this process."""
        if not any(name in _SHARE or name == "threads" for name in names):
            return f"TensorFlow is already imported, so {' and '.join(names)} cannot change here."
        if not has_started():
            return "CUDA has already listed this process's GPUs, so it cannot reach others."
        return (
            f"{started_name()} has already started, so {', '.join(names)} cannot change here. "
            f"Fixed: {self._gpus() if self.plan else 'no share.'}"
        )

    def _workers_only(self, names: list[str], change: Settings) -> str:
        """Returns the notice that a change to these settings counts only for workers."""
        return (
            f"{self._why_fixed(names)} {change.words() or 'The change'} applies to isolated cells "
            "only; restart the kernel to use it here too."
        )


def _concerns_gpus(settings: Settings) -> bool:
    """Returns whether these settings call for a plan. To give none asks for the defaults'."""
    given = settings.given()
    return not given or any(name in _SHARE for name in given) or settings.on == "local"


def _for_this_process(settings: Settings) -> Settings:
    """Returns the settings that act on this process. With ``on=slurm`` they describe a node."""
    # `suspend` counts, since without a plan TensorFlow takes more than host memory can hold.
    return Settings() if settings.on == "slurm" else settings.pick([*Scope.PROCESS.keys, "suspend"])


def _with_site(settings: Settings) -> Settings:
    """Returns the settings with ``path`` checked and made absolute."""
    return replace(settings, path=settings.path and environment.find_site(settings.path))


def _site_folders() -> list[str]:
    """Returns the folders that frameworks were imported from. It is empty before any import."""
    return list(filter(None, (framework.site_folder() for framework in frameworks.registered)))


this_process = ProcessShare()
