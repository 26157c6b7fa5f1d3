"""The ``tfalloc`` command.

Each subcommand imports its own code when it is chosen, so that none pays for the others at start.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from tfalloc_magic.errors import SettingsError, TfallocError
from tfalloc_magic.settings import KEYS, Scope, from_arguments
from tfalloc_magic.system.platforms import IS_LINUX

_RUN_USAGE = "tfalloc run [SETTINGS] -- (SCRIPT.py | -m MODULE | COMMAND) [ARGUMENTS]"


def _parser() -> argparse.ArgumentParser:
    """Builds the parser of ``status``. The other subcommands are in it only for its help."""
    parser = argparse.ArgumentParser(
        prog="tfalloc", description="Share GPUs between TensorFlow notebooks and scripts."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    status = commands.add_parser("status", help="show the GPUs, and who holds their memory")
    status.add_argument("--json", action="store_true", help="print JSON")
    status.add_argument("--watch", action="store_true", help="keep refreshing")
    status.add_argument(
        "--by-user", action="store_true", help="show what each user holds, and how much is idle"
    )
    status.add_argument("--prometheus", action="store_true", help="print metrics, by GPU and user")
    commands.add_parser("run", help="run a script within a share of a GPU")
    commands.add_parser("doctor", help="find out why TensorFlow does not see the GPU")
    return parser


def _help(usage: str, scope: Scope) -> int:
    """Prints the help of a subcommand that takes settings."""
    print(f"usage: {usage}\n\nsettings, each as key=value:\n{scope.describe()}")
    return 0


def _run(arguments: list[str]) -> int:
    """Splits the arguments of ``tfalloc run`` into settings and a command, and runs it."""
    from tfalloc_magic.run import run

    if "--" in arguments:
        split = arguments.index("--")
        words, command = arguments[:split], arguments[split + 1 :]
    else:  # The command starts at the first word that is not key=value.
        split = next((at for at, word in enumerate(arguments) if "=" not in word), len(arguments))
        words, command = arguments[:split], arguments[split:]
        if command[:1] in (["-h"], ["--help"]):
            return _help(_RUN_USAGE, Scope.RUN)
        if command and (command[0].startswith("--") or command[0] in KEYS):
            raise SettingsError(f"Put -- between the settings and the command: {_RUN_USAGE}")
    return run(from_arguments(words), command)


def _doctor(arguments: list[str]) -> int:
    """Prints the doctor's report. Returns 1 if it has a problem."""
    from tfalloc_magic.doctor import examine, render

    if {"-h", "--help"} & set(arguments):
        return _help("tfalloc doctor [SETTINGS]", Scope.DOCTOR)
    findings = examine(from_arguments(arguments))
    print(render(findings))
    return int(any(finding.fix for finding in findings))


def _dispatch(arguments: list[str]) -> int:
    """Runs the subcommand, and returns its exit status."""
    if arguments[:1] in (["run"], ["doctor"]) and not IS_LINUX:
        raise TfallocError(f"{arguments[0]} needs Linux (on Windows, WSL will do).")
    # argparse would take --gpu 1 for an option of its own.
    if arguments[:1] == ["run"]:
        return _run(arguments[1:])
    if arguments[:1] == ["doctor"]:
        return _doctor(arguments[1:])
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command != "status":
        parser.print_help()
        return 0
    from tfalloc_magic.monitor.terminal import samples, status

    if not options.prometheus:
        return status(options.watch, options.json, options.by_user)
    if options.watch or options.json:
        raise SettingsError("Metrics are printed once, as text. Write tfalloc status --prometheus")
    from tfalloc_magic.monitor.metrics import Metrics

    sys.stdout.buffer.write(Metrics(next(samples(watch=False))).text())
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status: 2 for a refusal, 128 + N for signal N."""
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except TfallocError as error:
        print(f"tfalloc: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
