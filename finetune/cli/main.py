"""The entry point. It imports nothing heavy until a command needs it."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module

import finetune
from finetune.errors import InputError, TrainingError, did_you_mean
from finetune.utils.signals import handling_stops, stop_at_once

# Each command: the module and function behind it, how it is called, and what it does.
COMMANDS = {
    "demo": ("fit:demo", "[--out DIR]", "fit on the embedded images"),
    "fit": ("fit:fit", "--data.train DIR [--config FILE]", "train a classifier and write a run folder"),
    "validate": ("score:validate", "RUN [--data.val DIR]", "score a run on validation images"),
    "test": ("score:test", "RUN [--data.test DIR]", "score a run on test images"),
    "predict": ("predict:predict", "RUN PATH... [--output FILE]", "label files or folders"),
    "check": ("check:check", "DATA [--output FILE]", "audit a data set, and change nothing"),
    "rank": ("rank:rank", "DATA [--backbones A B ...]", "compare backbones on this data"),
    "report": ("report:report", "RUN", "write report.html again"),
    "export": ("export:export", "RUN [--format onnx|pt2]", "write the model as one file, and check it"),
    "layers": ("layers:layers", "BACKBONE", "list the names that prefixes can match"),
}


def usage() -> str:
    lines = [f"  finetune {f'{name} {arguments}':<38} {text}" for name, (_, arguments, text) in COMMANDS.items()]
    return "\n".join([finetune.__doc__ or "", "", *lines, "", "`finetune COMMAND --help` lists a command's options."])


def main(args: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    status = 0
    try:
        if not args or args[0] in ("-h", "--help", "help"):
            print(usage())
        elif args[0] == "--version":
            print(f"finetune {finetune.__version__}")
        elif args[0] not in COMMANDS:
            raise InputError(
                f"{args[0]!r} is not a command. {did_you_mean(args[0], COMMANDS)}`finetune --help` lists them."
            )
        else:
            from finetune.utils.system import threads_within_quota

            module, _, function = COMMANDS[args[0]][0].partition(":")
            # A fit limits its threads itself, once it has started the clock that torch's import counts towards.
            with nullcontext() if module == "fit" else threads_within_quota():
                status = getattr(import_module(f"finetune.cli.{module}"), function)(list(args[1:])) or 0
        sys.stdout.flush()
    except (InputError, TrainingError) as error:
        from finetune.utils.console import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except SystemExit as stop:  # --help and --print_config end this way
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    return status


def run() -> None:
    try:
        with handling_stops(stop_at_once):
            sys.exit(main(sys.argv[1:]))
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
