"""This process's share: the settings of a kernel, worker or script, and the one path to apply them.

A framework fixes each setting at some stage: ``path`` and ``loglevel`` by its import, the set of
GPUs by its first listing of devices, and the rest by its first operation. A later value is too late
for this process. It still counts for workers, and the user is told so.

The size of the share is the exception, in a kernel or kept worker whose frameworks can be resized.
"""

import os
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import cuda
from tfalloc_magic.settings import KEYS, Scope, Settings
from tfalloc_magic.shares import defaults, environment, frameworks, limits
from tfalloc_magic.shares.budget import Budget
from tfalloc_magic.shares.frameworks import has_started, started_name
from tfalloc_magic.shares.hold import Hold
from tfalloc_magic.shares.plan import Plan, gpu_kind
from tfalloc_magic.shares.programs import Programs
from tfalloc_magic.system.notices import mention

_SHARE = Scope.SHARE.keys
_SIZE = ("frac", "mem", "headroom")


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


@dataclass(frozen=True)
class Layer:
    """One change to this process's settings, by its source.

    defaults   an administrator's, which `defaults` reads
    parent     what a script or program was started with. It outranks the defaults
    kernel     the same for a worker
    user       a `%tfalloc` line or a call of `allocate`. It adds to earlier ones, and outranks all
    reset      takes back all that the user has asked for
    """

    source: Literal["defaults", "parent", "kernel", "user", "reset"]
    settings: Settings = field(default_factory=Settings)
    plan: Plan | None = None
    """The plan that the parent or kernel has made. No framework may have started."""
    holder: int = field(default_factory=os.getpid)
    """The process whose share it is."""
    is_reserved: bool = True
    """Whether that plan is reserved for as long as the holder lives."""
    owner: int = 0
    """For a worker, its kernel or script."""
    is_strict: bool = False
    """Whether a setting that is too late for this process is an error, but for the log level."""


class Outcome(NamedTuple):
    """What to tell the user of a layer."""

    summary: str
    """What is in force now. It is empty if the settings came too late."""
    notices: list[str]

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.summary, *self.notices]))


class ProcessShare:
    """This process's share of the GPUs, and the other settings that act on it.

    Every change goes through `apply`. Frameworks read the public attributes.
    """

    def __init__(self) -> None:
        self.hold = Hold(lambda: self.programs.pass_share_on(), lambda: self.budget.own_use())
        self.programs: Programs = Programs(self.hold, self.in_force)
        self.budget: Budget = Budget(self.hold, self.programs)
        self.applied = Settings()
        """What this process really runs with. It lags behind once a framework has fixed things."""
        self.loglevel = "info"
        """The level below which a framework's native log is dropped."""
        self.loglevel_given = False
        """Whether that level is a setting, and not the user's own variable or the default."""
        self._is_long_lived = self._suspends = False
        self._asked = Settings()
        self._inherited: Layer | None = None
        self._undo: dict[str, Callable[[], None]] = {}
        self._told: set[str] = set()

    @property
    def plan(self) -> Plan | None:
        """The GPUs and the share, once they are chosen."""
        return self.hold.plan

    def binds_frameworks(self) -> bool:
        """Returns whether a framework has anything to follow, now or when it starts."""
        return bool(self.plan or self.hold.settings or self.applied.threads)

    def trims(self) -> bool:
        """Returns whether this is a kernel or kept worker that gives its caches back when idle."""
        is_asked = self.hold.is_bounded() or self._suspends
        return self._is_long_lived and is_asked and self.applied.growth is not False

    def largest_share(self) -> int | None:
        """Returns the largest share that this process could have now, if that can be told."""
        with suppress(ImportError):  # A worker's environment may lack NVML's bindings.
            return self.hold.largest_share()
        return None

    def in_force(self) -> Settings:
        """Returns all the layers of settings together, including those too late to apply here."""
        return self._asked.over(self._base()).settled()

    def is_news(self, note: str) -> bool:
        """Returns whether the user has yet to be told this, and records that they now have been."""
        told = note in self._told
        self._told.add(note)
        return not told

    def describe(self) -> str:
        """Returns the settings and the share, as a bare ``%tfalloc`` shows them."""
        base, asked = self._base(), self._asked
        # What was taken back is worth showing only where it overrides a default.
        moot = {name for name in asked.taken_back if asked.pick([name]).over(base) == base}
        lines = [f"Settings: {asked.pick({*KEYS} - moot).words() or 'none given'}"]
        if site := defaults.read().describe():
            lines.append(f"Defaults: {site}")
        if has_started():
            fixed = f" (fixed, since {started_name()} has started)" * (not self.can_resize())
            lines.append(f"This kernel{fixed}: {self._gpus()}")
        elif self.plan:
            lines.append(f"This kernel (once TensorFlow starts): {self._gpus()}")
        return "\n".join(lines)

    def can_resize(self) -> bool:
        """Returns whether this process's own share of its GPUs can change from now on."""
        is_own = self.hold.holder == os.getpid() and self._is_long_lived
        is_plain = self.plan and self.plan.on_gpu and not self.plan.unified
        return bool(is_own and is_plain) and not frameworks.fixed_name()

    def apply(self, layer: Layer, on_wait: Callable[[str], None] = mention) -> Outcome:
        """Makes this process follow a layer, as far as it still can. An error changes nothing.

        `on_wait` is told who holds the memory, if it must queue for its share.
        """
        if layer.source == "user":
            return self._ask(layer.settings, layer.is_strict, on_wait)
        if layer.source == "reset":
            return self._reset(on_wait)
        return self._apply_defaults() if layer.source == "defaults" else self._inherit(layer)

    # Each source of a layer finds what is too late, tells the hold, and calls `_follow`.

    def _inherit(self, layer: Layer) -> Outcome:
        wanted, hold = layer.settings.settled(), self.hold
        self._is_long_lived |= bool(wanted.keep)
        hold.join(layer.holder, layer.is_reserved)
        hold.owner = layer.owner
        hold.inherit(layer.plan) if layer.plan else hold.defer(wanted)
        self._inherited = layer
        self.applied = Settings(path=wanted.path)  # Our starter has put it on sys.path.
        self._follow(wanted, skipped=["gpu"])  # The plan has made that choice.
        return Outcome("", [])

    def _apply_defaults(self) -> Outcome:
        defaults.read(afresh=True)
        self._is_long_lived = True
        if not (wanted := _for_this_process(self.in_force())).given():
            return Outcome("", [])
        late = self._too_late(wanted, resizes_for=None)
        if not (has_started() or self.plan):
            self.hold.defer(wanted)  # No GPU is looked at until a framework needs one.
        # If the extension is loaded again, the share that it has stays.
        self._follow(wanted, skipped=[*late, *(_SHARE if self.plan else ())])
        if not (late := [name for name in late if name in self._base().given()]):
            return Outcome("", [])
        return Outcome("", [f"{self._why_fixed(late)} The defaults apply to isolated cells only."])

    def _reset(self, on_wait: Callable[[str], None]) -> Outcome:
        defaults.read(afresh=True)
        in_force = Settings().over(self._base()).settled()
        wanted = _for_this_process(in_force)
        late = self._too_late(wanted, resizes_for=None if in_force.on == "slurm" else _SHARE)
        if not has_started() and self.hold.has_narrowed_cuda():
            late.append("gpu")
        if self._resizes(wanted, late):
            self._resize(wanted, late, on_wait)
        elif not has_started():
            self.hold.defer(wanted if wanted.given() else None)
        self._asked = Settings()
        self._follow(wanted, skipped=late)
        summary = f"Settings are reset to {in_force.words()}".removesuffix(" to ") + "."
        return Outcome(summary, [self._workers_only(late, Settings())] if late else [])

    def _ask(self, given: Settings, is_strict: bool, on_wait: Callable[[str], None]) -> Outcome:
        asked = self._with_absolute_paths(given).over(self._asked)
        defaults.refuse_unworkable(asked.over(self._base()))
        in_force = asked.over(self._base()).settled()
        wanted, is_local = _for_this_process(in_force), in_force.on != "slurm"
        late = self._too_late(wanted, resizes_for=given.given() if is_local else None)
        # `can_reach` runs even after the start, because it raises for a GPU that does not exist.
        is_beyond = _concerns_gpus(given) and wanted.given() and not self.hold.can_reach(wanted)
        if is_beyond and not has_started():
            late += dict.fromkeys(["gpu", *self._changed(wanted, *_SHARE)])
        if is_strict and (vital := [name for name in late if name != "loglevel"]):
            raise ShareError(
                f"{self._why_fixed(vital)} Set {wanted.pick(vital).words()} before TensorFlow is "
                "first used, or run the code in a worker with @isolated or %%tf_isolated."
            )
        warnings = self._update_hold(given, wanted, late, on_wait) if is_local else []
        if not (is_local or has_started()):
            self.hold.defer(None)
        self._asked = asked
        self._follow(wanted, skipped=late, is_asked=is_local)
        if not is_local:
            return Outcome(f"Isolated cells run on Slurm, with {in_force.words()}.", [])
        return self._answer(given, late, warnings)

    def _base(self) -> Settings:
        """Returns the layers of settings below those that the user has asked for."""
        if self._inherited is None:
            return defaults.in_force()
        # What a process starts with was settled by its starter, whose defaults may differ.
        rest = defaults.read().settings.pick({*KEYS} - {*(Scope.PROCESS | Scope.WORKER).keys})
        # The mask has made the choice of GPUs, and has changed what their numbers mean.
        return replace(self._inherited.settings.pick(Scope.PROCESS.keys).over(rest), gpu=None)

    def _with_absolute_paths(self, settings: Settings) -> Settings:
        """Checks the paths. Each must mean what it meant when typed, wherever the notebook goes.

        One for Slurm stays as it is, since it may exist only on the node.
        """
        if (settings.on or self.in_force().on) == "slurm":
            return settings
        python = settings.python and environment.find_python(settings.python)
        return replace(_with_site(settings), python=python)

    def _update_hold(
        self, given: Settings, wanted: Settings, late: list[str], on_wait: Callable[[str], None]
    ) -> list[str | None]:
        """Gives the hold its plan, or the settings from which to make one. Returns any warnings."""
        if self._resizes(wanted, late) or (given.frac == 1 and self._can_take_more(late)):
            self._resize(wanted, late, on_wait)
            return frameworks.warnings()
        if has_started() or {*late} & {*_SHARE}:
            return []
        if _concerns_gpus(given):
            return self._take_gpus(wanted, on_wait)
        if not self.plan:
            self.hold.defer(wanted)
        elif self.hold.settings:
            self.hold.settings = wanted  # A new wait= counts when the share is checked again.
        return []

    def _resizes(self, wanted: Settings, late: list[str]) -> bool:
        """Returns whether these settings change the size of a share that is reserved for good."""
        changed = {*self._changed(wanted, *_SHARE)}
        if has_started():
            return bool(changed & {*_SIZE} - {*late})
        is_only_size = bool(changed) and changed <= {*_SIZE} and not {*late} & {*_SHARE}
        return is_only_size and self.hold.is_reserved_elsewhere and self.can_resize()

    def _can_take_more(self, late: list[str]) -> bool:
        """Returns whether more is free than when a running process last took all that was free."""
        share = self.plan.share if self.plan and has_started() and "frac" not in late else None
        return bool(share and self.can_resize() and (self.largest_share() or 0) > share)

    def _resize(self, wanted: Settings, late: list[str], on_wait: Callable[[str], None]) -> None:
        """Changes the size of the share, through the queue if it grows."""
        wanted = replace(wanted, **{name: self.applied.get(name) for name in late})
        self.budget.resume()
        self.budget.refuse_below_live(self.hold.plan_alone(wanted))
        self.hold.keep(self.hold.claim_resize(wanted, on_wait), wanted)
        self.budget.make_room()

    def _take_gpus(self, wanted: Settings, on_wait: Callable[[str], None]) -> list[str | None]:
        """Reserves the share. Returns any warnings."""
        if wanted.cap != "tensorflow" and cuda.has_context():
            self.budget.resume()
            self.budget.refuse_below_live(self.hold.plan_alone(wanted, on_same_gpus=False))
        self.hold.join(os.getpid(), is_reserved=False)
        plan = self.hold.take(wanted, on_wait)
        lines = frameworks.warnings()
        if wanted.cap == "all" and plan.on_gpu and not plan.share:
            lines.append("cap=all binds nothing without a share. Add mem= or frac=.")
        is_seen = plan.binds_all and frameworks.running()
        if plan.share and cuda.has_context() and not is_seen:
            lines.append(
                "This process is already on a GPU. What it holds there comes on top of the share, "
                "and if a Session or gpu_device_name() put it there, the cap cannot hold. Restart "
                "the kernel and put %tfalloc first."
            )
        return lines

    def _follow(self, wanted: Settings, skipped: Collection[str], is_asked: bool = False) -> None:
        """Makes the host, the environment and the frameworks follow all but the skipped settings.

        If nothing is wanted, and the user has not asked for that, even the default log level goes:
        it is as if we had never run.
        """
        is_active = is_asked or bool(wanted.given())
        self._suspends = wanted.suspend not in (None, "off")
        names = [name for name in Scope.PROCESS.keys if name not in skipped]
        applied = replace(self.applied, **{name: wanted.get(name) for name in names})
        for name, action in _ACTIONS.items():
            if applied.get(name) != self.applied.get(name):
                self._undo.pop(name, lambda: None)()
                if applied.get(name):
                    self._undo[name] = action(applied.get(name))
        self.applied = applied
        # Python's loggers can follow a level that is too late for the native log.
        self.loglevel = environment.log_level(wanted) if is_active else "info"
        self.loglevel_given = bool(wanted.loglevel)
        variables = environment.import_environment(applied)
        variables |= environment.allocator_environment(wanted)
        if imported := bool(_site_folders()):
            del variables[environment.LOG_LEVEL]
        environment.restore_import_environment(keep_level=imported)
        environment.set_variables(variables if is_active else {})
        for install_cap in frameworks.registered.values():
            install_cap()
        self.budget.refresh()

    # What is too late

    def _changed(self, wanted: Settings, *names: str) -> list[str]:
        """Returns those of the named settings that differ from what is applied."""
        # Under a plan, to spell out one of these defaults is no change.
        usual = Settings(growth=True, unified=False, cap="all") if self.plan else Settings()
        new, old = wanted.over(usual), self.applied.over(usual)
        return [name for name in names if new.get(name) != old.get(name)]

    def _too_late(self, wanted: Settings, resizes_for: Collection[str] | None) -> list[str]:
        """Returns the settings that differ from what a framework has already fixed.

        `resizes_for` names the settings of a layer that may resize a running share.
        """
        late = []
        if folders := _site_folders():
            if not (wanted.path and os.path.realpath(wanted.path) in folders):
                late += self._changed(wanted, "path")
            level = environment.import_environment(wanted)[environment.LOG_LEVEL]
            if level != os.environ.get(environment.LOG_LEVEL, "0"):
                late += self._changed(wanted, "loglevel")
        if has_started():
            late += self._fixed_by_start(wanted, resizes_for) + self._changed(wanted, "threads")
        return late

    def _fixed_by_start(self, wanted: Settings, given: Collection[str] | None) -> list[str]:
        """Returns the changes to the share that come too late, once a framework has started."""
        changed = self._changed(wanted, *_SHARE)
        if self.plan and not self.plan.on_gpu:  # On the CPU, a size binds nothing.
            changed = [name for name in changed if name not in _SIZE]
        if given is None or not (changed and self.can_resize()):
            return changed
        fixed = [name for name in changed if name not in _SIZE]
        if not fixed or (fixed == ["gpu"] and self._has_gpus_of(wanted)):
            return []
        # A size that comes with a fixed setting is meant for it. One that comes alone is for us.
        return fixed if {*given} & {*_SIZE} and not {*given} & {*fixed} else changed

    def _has_gpus_of(self, wanted: Settings) -> bool:
        """Returns whether the GPUs that this process is on are what `gpu` asks for."""
        asked = self.hold.plan_alone(wanted, on_same_gpus=False).grants
        own = [grant.uuid for _, grant in self.hold.numbered_grants()]
        if gpu_kind(wanted) == "auto":
            return len(asked) == len(own)
        return [grant.uuid for grant in asked] == own

    # What the user is told

    def _answer(self, given: Settings, late: list[str], notices: list[str | None]) -> Outcome:
        """Words what a user's line has done. Only the settings in that line count."""
        summary, in_force = "", self.in_force()
        if refused := [name for name in late if name in given.given()]:
            notices.append(self._workers_only(refused, in_force.pick(refused)))
        if _concerns_gpus(given) and not {*refused} & {*_SHARE}:
            summary = self._gpus(with_note=not has_started())
        elif not refused:
            summary = f"In force: {in_force.words() or 'no settings'}"
        if self._inherited and self._inherited.source == "kernel":
            notices.append("This holds only in the present worker. For later ones, use %tfalloc.")
        return Outcome(summary, list(filter(None, [*notices, limits.nproc_warning()])))

    def _gpus(self, with_note: bool = False) -> str:
        """Returns the line that says which GPUs and share this process has."""
        if not (plan := self.plan):
            return "TensorFlow started in this process with no share."
        # The reason why there is no GPU is given only once.
        return plan.describe(note=with_note and (plan.on_gpu or self.is_news(plan.note)))

    def _why_fixed(self, names: list[str]) -> str:
        """Returns the reason why these settings cannot change in this process."""
        if not any(name in _SHARE or name == "threads" for name in names):
            return f"TensorFlow is already imported, so {' and '.join(names)} cannot change here."
        if not has_started():
            return "CUDA has already listed this process's GPUs, so it cannot reach others."
        name = frameworks.fixed_name() or started_name()
        return (
            f"{name} has already started, so {', '.join(names)} cannot change here. "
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
    """Returns those of the settings that act on this process."""
    if settings.on == "slurm":  # Then the settings describe a node.
        return Settings()
    # `suspend` counts, since without a plan TensorFlow takes more than host memory can hold.
    return _with_site(settings.pick([*Scope.PROCESS.keys, "suspend"]))


def _with_site(settings: Settings) -> Settings:
    """Returns the settings with ``path`` checked and made absolute."""
    return replace(settings, path=settings.path and environment.find_site(settings.path))


def _site_folders() -> list[str]:
    """Returns the folders that frameworks were imported from. It is empty before any import."""
    return list(filter(None, (framework.site_folder() for framework in frameworks.registered)))


this_process = ProcessShare()
