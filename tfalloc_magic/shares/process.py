"""The settings of this kernel or script, applied for as long as TensorFlow allows.

Each setting is fixed at some stage: ``path`` and ``loglevel`` by the import, the set of GPUs by
the first listing of devices, and the share and the thread pools by the first operation. After
that a new value still counts for workers, and the user is told so.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import cuda
from tfalloc_magic.notices import say
from tfalloc_magic.settings import Settings, defaults
from tfalloc_magic.shares import environment, limits
from tfalloc_magic.shares.guard import guard, has_started, install
from tfalloc_magic.shares.import_hook import await_tensorflow
from tfalloc_magic.shares.options import allocator_warning
from tfalloc_magic.shares.plan import Plan, check
from tfalloc_magic.shares.quiet import set_loggers

if TYPE_CHECKING:
    from tfalloc_magic.shares.hold import Hold

SHARE = ("gpu", "frac", "mem", "headroom", "growth", "unified")
OWN = (*SHARE, "wait", "threads", "nproc", "loglevel", "path")
"""The settings that act on the process itself."""
IN_FORCE = "In force: "


class _State:
    def __init__(self) -> None:
        self.asked = Settings()
        self.applied = Settings()
        """What this process really runs with. It lags behind once TensorFlow has fixed things."""
        self.inherited: Settings | None = None
        self.lasting = True
        """False in a worker, whose own settings end with it."""
        self.undo: dict[str, Callable[[], None]] = {}
        self.notes_given: set[str] = set()

    @cached_property
    def hold(self) -> Hold:
        from tfalloc_magic.shares.hold import Hold  # Late, to keep the planner out of %load_ext.

        return Hold()


_state = _State()


def in_force() -> Settings:
    return _state.asked.over(_base())


def _base() -> Settings:
    if _state.inherited is None:
        return defaults()
    # The mask has made the choice of GPUs, and has changed what their numbers mean.
    return replace(_state.inherited.over(defaults()), gpu=None)


def inherit(settings: Settings, *, lasting: bool) -> None:
    """Notes what a worker or script was started with, so that `configure` adds to it."""
    _state.inherited, _state.lasting = settings.pick(OWN), lasting
    _state.applied = replace(_state.inherited, gpu=None)


def is_news(note: str) -> bool:
    """Whether the user has yet to be told this. From now on they have been."""
    told = note in _state.notes_given
    _state.notes_given.add(note)
    return not told


def configure(settings: Settings, *, on_wait: Callable[[str], None], strict: bool = False) -> str:
    """Adds to the settings in force, and returns the text to show. A refusal changes nothing.

    With `strict`, it is an error if anything but the log level can no longer take effect here.
    """
    asked = _located(settings).over(_state.asked)
    wanted = asked.over(_base())
    check(wanted)
    if wanted.nproc:
        limits.nproc_target(wanted.nproc)
    if wanted.on == "slurm" and not strict:
        _state.asked = asked
        if not has_started():
            _state.hold.defer(None)  # The GPUs and the share are the node's.
        return f"Isolated cells run on Slurm, with {wanted.words()}."
    wanted = _with_site(wanted)

    given = settings.given()
    concerns_card = not given or any(name in SHARE for name in given) or settings.on == "local"
    late = _too_late(wanted, concerns_card)
    refused = [name for name in late if name in given]
    if strict and (vital := [name for name in late if name != "loglevel"]):
        raise ShareError(
            f"{_fixed(vital)} Set {wanted.pick(vital).words()} before TensorFlow is first used, or "
            "run the code in a worker with @isolated or %%tf_isolated."
        )
    lines = []
    if not any(name in SHARE for name in late) and not has_started():
        if concerns_card:
            lines += _take_cards(wanted, on_wait)
        elif guard.plan is None:
            _state.hold.defer(wanted.pick(OWN))
        _state.hold.settings = wanted.pick(OWN)
        _state.applied = replace(_state.applied, **{name: wanted.get(name) for name in SHARE})
    elif concerns_card and not refused:
        lines.append(_cards_in_use())
    _state.asked = asked
    _apply_to_host(wanted, late)
    if refused:
        lines.append(f"{_fixed(refused)} {_workers_only(wanted.pick(refused))}")
    elif not lines:
        lines.append(IN_FORCE + wanted.words())
    if not _state.lasting:
        lines.append("This holds only in the present worker. For later ones, use %tfalloc.")
    return "\n".join(filter(None, [*lines, limits.nproc_warning()]))


def _located(settings: Settings) -> Settings:
    """Paths mean what they meant when typed, wherever the notebook goes later."""
    if settings.on == "slurm" or (settings.on is None and in_force().on == "slurm"):
        return settings  # They may exist only on the node.
    python = settings.python and environment.find_python(settings.python)
    return replace(_with_site(settings), python=python)


def _own(settings: Settings) -> Settings:
    """With ``on=slurm``, the settings describe a node and not this process."""
    return Settings() if settings.on == "slurm" else settings.pick(OWN)


def _with_site(settings: Settings) -> Settings:
    return replace(settings, path=settings.path and environment.find_site(settings.path))


def _too_late(wanted: Settings, concerns_card: bool) -> list[str]:
    """The settings that differ from what TensorFlow has already fixed."""
    applied = _state.applied
    usual = Settings(growth=True, unified=False) if guard.plan else Settings()

    def changed(*names: str) -> list[str]:
        new, old = wanted.over(usual), applied.over(usual)
        return [name for name in names if new.get(name) != old.get(name)]

    late = []
    if tensorflow := sys.modules.get("tensorflow"):
        home = os.path.dirname(os.path.dirname(os.path.realpath(tensorflow.__file__ or "")))
        if changed("path") and (not wanted.path or os.path.realpath(wanted.path) != home):
            late.append("path")
        native = os.environ.get(environment.LOG_LEVEL, "0")
        if (
            changed("loglevel")
            and native != environment.import_environment(wanted)[environment.LOG_LEVEL]
        ):
            late.append("loglevel")
    reachable = _state.hold.can_reach(wanted) if concerns_card else True
    if has_started():
        late += changed(*SHARE, "threads")
    elif not reachable:
        late += dict.fromkeys(["gpu", *changed(*SHARE)])
    return late


def _take_cards(wanted: Settings, on_wait: Callable[[str], None]) -> list[str]:
    plan = _state.hold.take(wanted.pick(OWN), on_wait)
    lines = [plan.describe(note=plan.on_gpu or is_news(plan.note))]
    lines += filter(None, [allocator_warning(plan), guard.missing_gpu_warning()])
    if plan.share and cuda.has_context():
        lines.append(
            "This process is already on a GPU. What it holds there comes on top of the share, and "
            "if a Session or gpu_device_name() put it there, the cap cannot hold. Restart the "
            "kernel and put %tfalloc first."
        )
    return lines


def _apply_to_host(wanted: Settings, late: list[str]) -> None:
    """Everything but the GPUs."""
    names = [name for name in ("path", "loglevel", "threads", "nproc") if name not in late]
    applied = replace(_state.applied, **{name: wanted.get(name) for name in names})
    actions = {
        "nproc": limits.set_nproc,
        "threads": limits.limit_loaded_pools,
        "path": _put_first,
    }
    for name, action in actions.items():
        if applied.get(name) != _state.applied.get(name):
            _state.undo.pop(name, lambda: None)()
            if applied.get(name):
                _state.undo[name] = action(applied.get(name))  # type: ignore[operator]
    _state.applied, guard.threads = applied, applied.threads
    guard.loglevel, guard.loglevel_asked = environment.log_level(wanted), bool(wanted.loglevel)
    if "tensorflow" in sys.modules:
        install()
        set_loggers(guard.loglevel, guard.loglevel_asked)
        variables = environment.import_environment(applied)
        del variables[environment.LOG_LEVEL]
        environment.restore_import_environment(keep_level=True)
        environment.set_variables(variables)
    else:
        environment.restore_import_environment()
        environment.set_variables(environment.import_environment(applied))
        await_tensorflow()


def _put_first(folder: str) -> Callable[[], None]:
    sys.path.insert(0, folder)
    return lambda: sys.path.remove(folder) if folder in sys.path else None


def _cards_in_use() -> str:
    if guard.plan:
        return guard.plan.describe(note=False)
    return "TensorFlow started in this process with no share."


def _fixed(names: list[str]) -> str:
    if not any(name in SHARE or name == "threads" for name in names):
        return f"TensorFlow is already imported, so {' and '.join(names)} cannot change here."
    if not has_started():
        return "CUDA has already listed this process's GPUs, so it cannot reach others."
    keeps = guard.plan.describe(note=False) if guard.plan else "no share."
    return (
        f"TensorFlow has already started, so {', '.join(names)} cannot change here. Fixed: {keeps}"
    )


def _workers_only(settings: Settings) -> str:
    return (
        f"{settings.words() or 'The change'} applies to isolated cells only; restart the kernel to "
        "use it here too."
    )


def reset() -> str:
    """Back to the defaults, as far as TensorFlow allows."""
    base = _base()
    wanted = _own(base)
    late = _too_late(wanted, False)
    _state.asked = Settings()
    if not has_started():
        narrowed = guard.plan and guard.plan.mask is not None and cuda.device_count() is not None
        late += ["gpu"] if narrowed and guard.positions is None else []
        _state.hold.defer(wanted if wanted.given() else None)
        _state.applied = replace(_state.applied, **{name: wanted.get(name) for name in SHARE})
    _apply_to_host(wanted, late)
    if not wanted.given():
        environment.restore_import_environment(keep_level="tensorflow" in sys.modules)
        guard.loglevel = "info"
    text = f"Settings are reset to {base.words()}." if base.given() else "Settings are reset."
    return f"{text}\n{_fixed(late)} {_workers_only(Settings())}" if late else text


def describe() -> str:
    lines = [f"Settings: {_state.asked.words() or 'none given'}"]
    if site := defaults().words():
        lines.append(f"TFALLOC_DEFAULTS: {site}")
    if guard.plan or has_started():
        state = "fixed, since TensorFlow has started" if has_started() else "once TensorFlow starts"
        lines.append(f"This kernel ({state}): {_cards_in_use()}")
    return "\n".join(lines)


def adopt_defaults() -> None:
    """Arms TFALLOC_DEFAULTS. No GPU is looked at until TensorFlow needs one."""
    try:
        wanted = _own(in_force())
        if not wanted.given():
            return
        check(wanted)
        wanted = _with_site(wanted)
        late = _too_late(wanted, False)
        if not has_started() and guard.plan is None:
            _state.hold.defer(wanted)
            _state.applied = replace(_state.applied, **{name: wanted.get(name) for name in SHARE})
        _apply_to_host(wanted, late)
    except ValueError as error:  # An administrator's slip must not keep the extension from loading.
        say(str(error) if "TFALLOC_DEFAULTS" in str(error) else f"In TFALLOC_DEFAULTS: {error}")
        return
    if late:
        say(f"{_fixed(late)} TFALLOC_DEFAULTS applies to isolated cells only.")


class ProcessShare:
    """This process's share of the GPUs, and the other settings that act on it."""

    in_force = staticmethod(in_force)
    configure = staticmethod(configure)
    reset = staticmethod(reset)
    describe = staticmethod(describe)
    apply_defaults = staticmethod(adopt_defaults)
    is_news = staticmethod(is_news)

    def apply_plan(self, plan: Plan, settings: Settings) -> None:
        """Holds a fresh worker to the plan that its kernel has reserved."""
        from tfalloc_magic.shares.enforce import enforce

        enforce(plan, settings)


this_process = ProcessShare()
