"""Claims a share, then becomes the command.

With ``exec`` the command keeps our pid, so signals and the exit status need no passing on. Only a
log or a timeout needs a parent that stays: see watch.py.
"""

import os
import signal
from collections.abc import Sequence
from dataclasses import replace

from tfalloc_magic.errors import SettingsError, ShareError
from tfalloc_magic.logs import LogFile
from tfalloc_magic.notices import say
from tfalloc_magic.run.command import resolve
from tfalloc_magic.run.script import VARIABLE, encode
from tfalloc_magic.run.watch import watch
from tfalloc_magic.settings import Scope, Settings, defaults
from tfalloc_magic.shares import children, environment, limits
from tfalloc_magic.shares.claims import ShareRequest
from tfalloc_magic.shares.plan import Plan


def run(settings: Settings, command: Sequence[str]) -> int:
    """Runs the command within a share. It returns the exit status only if it stays to watch."""
    settings.only(Scope.RUN.keys, "tfalloc run")
    named_python = settings.python  # One from the defaults is no reason to refuse a command.
    settings = settings.over(defaults().pick(Scope.RUN.keys))
    argv, is_python = resolve(list(command), settings.python)
    if not is_python:
        _refuse_unenforceable(replace(settings, python=named_python), command[0])
    site = settings.path and environment.find_site(settings.path)
    if settings.nproc:
        limits.set_nproc(settings.nproc)
    log = LogFile(settings.logfile, settings.tail, say) if settings.logfile else None

    claim = ShareRequest(settings).wait(say)
    if settings.loglevel != "off" or claim.plan.note:
        say(claim.plan.describe())
    if warning := limits.nproc_warning():
        say(warning)
    logged = bool(log or settings.tail)
    watched = logged or bool(settings.timeout)
    variables = _variables(settings, claim.plan)
    folders = [site, variables.get("PYTHONPATH")]
    descriptors = [] if watched else claim.inheritable_fds()
    if is_python:
        folders.insert(0, children.STARTUP)
        variables[VARIABLE] = encode(claim.plan, settings, descriptors, logged)
    if any(folders):
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if claim.plan.binds_all and not is_python:
        words = settings.pick([*Scope.SHARE.keys, "wait"]).words()
        inheritance = children.Inheritance(os.getpid(), claim.plan.to_json(), words, True, {})
        variables |= inheritance.variables(variables.get("PYTHONPATH"))
    try:
        if watched:
            return watch(argv, variables, claim, settings, log)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(argv[0], argv, variables)
    except OSError as error:
        raise SettingsError(f"{argv[0]} cannot be run: {error.strerror}.") from None


def _variables(settings: Settings, plan: Plan) -> dict[str, str]:
    """Returns the command's environment."""
    variables = {**os.environ, **environment.import_environment(settings)}
    if plan.share:  # It replaces the share of the process that has started us.
        variables.pop(children.VARIABLE, None)
    if plan.on_gpu:
        variables[environment.GROWTH] = str(plan.growth).lower()
    if plan.mask is not None:
        variables[environment.MASK] = plan.mask
        if defaults().gpu:  # Its numbers would mean other GPUs under the new mask.
            variables["TFALLOC_DEFAULTS"] = replace(defaults(), gpu=None).words()
    return variables


def _refuse_unenforceable(settings: Settings, program: str) -> None:
    """Refuses the settings that need Python, for a program that is something else."""
    cap = settings.pick([name for name in ("frac", "mem", "unified") if settings.get(name)])
    if cap.given() and settings.cap != "all":
        raise ShareError(
            f"{cap.words()} cannot be enforced on {program}: a cap is set from inside Python. Name "
            "the script itself (-- train.py, or -- -m module; without -E, -I or -S), add cap=all "
            "to bind the Python programs that it starts, or leave the cap out of the settings and "
            "TFALLOC_DEFAULTS."
        )
    if settings.python:
        raise SettingsError(f"python= has no effect on {program}. Name a Python script instead.")
