"""The ``tfalloc`` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from tfalloc_magic.errors import SettingsError, TfallocError
from tfalloc_magic.settings import KEYS, from_arguments

_RUN = "tfalloc run [SETTINGS] -- (SCRIPT.py | -m MODULE | COMMAND) [ARGUMENTS]"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tfalloc", description="Share GPUs between TensorFlow notebooks and scripts."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    status = commands.add_parser("status", help="show the GPUs, and who holds their memory")
    status.add_argument("--json", action="store_true", help="print JSON")
    status.add_argument("--watch", action="store_true", help="keep refreshing")
    commands.add_parser("run", help="run a script within a share of a GPU")
    commands.add_parser("doctor", help="find out why TensorFlow does not see the GPU")
    return parser


def _help(usage: str, names: Sequence[str]) -> int:
    lines = [f"  {name:<9} {key.help}" for name, key in KEYS.items() if name in names]
    print("\n".join([f"usage: {usage}", "", "settings, each as key=value:", *lines]))
    return 0


def _run(arguments: list[str]) -> int:
    from tfalloc_magic.run import TAKES, run

    if "--" in arguments:
        words, command = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    else:  # The command starts at the first word that is not key=value.
        split = next((at for at, word in enumerate(arguments) if "=" not in word), len(arguments))
        words, command = arguments[:split], arguments[split:]
        if command[:1] in (["-h"], ["--help"]):
            return _help(_RUN, TAKES)
        if command and (command[0].startswith("--") or command[0] in KEYS):
            raise SettingsError(f"Put -- between the settings and the command: {_RUN}")
    return run(from_arguments(words), command)


def _doctor(arguments: list[str]) -> int:
    from tfalloc_magic.doctor import TAKES, examine, render

    if {"-h", "--help"} & set(arguments):
        return _help("tfalloc doctor [SETTINGS]", TAKES)
    findings = examine(from_arguments(arguments))
    print(render(findings))
    return int(any(finding.fix for finding in findings))


def _dispatch(arguments: list[str]) -> int:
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
    from tfalloc_magic.monitor.terminal import status

    return status(options.watch, options.json)


def main(arguments: Sequence[str] | None = None) -> int:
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
