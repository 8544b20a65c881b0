"""The entry point. It imports nothing heavy until a command needs it."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import NamedTuple, TextIO

import finetune
from finetune.errors import InputError, TrainingError, did_you_mean
from finetune.utils.signals import handling_stops, stop_at_once


class Command(NamedTuple):
    """A command is the function of its own name, in a module of `finetune.cli`."""

    module: str
    arguments: str
    description: str


COMMANDS = {
    "demo": Command("fit", "[--out DIR]", "fit on the embedded images"),
    "fit": Command("fit", "DATA [--config FILE]", "train a classifier and write a run folder"),
    "validate": Command("evaluate", "RUN [--data.val DIR]", "score a run on validation images"),
    "test": Command("evaluate", "RUN [--data.test DIR]", "score a run on test images"),
    "compare": Command("compare", "RUN RUN... [--json]", "tell which run is better, and how sure that is"),
    "predict": Command("predict", "RUN PATH... [--output FILE]", "label files or folders"),
    "review": Command("review", "RUN [--unlabelled PATH]", "correct and add labels in a browser"),
    "suggest": Command("suggest", "[RUN] PATH... --output FILE", "say which images to label next"),
    "embed": Command("embed", "RUN PATH... --output FILE", "write the images' embeddings"),
    "check": Command("check", "DATA [--output FILE]", "audit a data set, and change nothing"),
    "rank": Command("rank", "DATA [--backbones A B ...]", "compare backbones on this data"),
    "report": Command("report", "RUN", "write report.html again"),
    "export": Command("export", "RUN [--format onnx|pt2|hub]", "write the model for use elsewhere, and check it"),
    "serve": Command("serve", "RUN [--port N]", "answer predictions over HTTP"),
    "layers": Command("layers", "BACKBONE", "list the names that prefixes can match"),
}


def usage() -> str:
    lines = [finetune.__doc__ or "", ""]
    for name, command in COMMANDS.items():
        call = f"{name} {command.arguments}"
        lines.append(f"  finetune {call:<38} {command.description}")
    lines += ["", "`finetune COMMAND --help` lists a command's options."]
    return "\n".join(lines)


def main(args: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    status = 0
    try:
        if not args or args[0] in ("-h", "--help", "help"):
            print(usage())
        elif args[0] == "--version":
            print(f"finetune {finetune.__version__}")
        else:
            status = _run_command(args[0], list(args[1:]))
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


def _run_command(name: str, args: list[str]) -> int:
    if name not in COMMANDS:
        raise InputError(f"{name!r} is not a command. {did_you_mean(name, COMMANDS)}`finetune --help` lists them.")
    from finetune.utils.system import threads_within_quota

    module = COMMANDS[name].module
    function = getattr(import_module(f"finetune.cli.{module}"), name)
    # Limiting the threads imports torch. A fit does that itself, once it has started its clock.
    is_deferred = module == "fit" or "--help" in args
    with nullcontext() if is_deferred else threads_within_quota():
        return function(args) or 0


def run() -> None:
    """Run the command that the process was started with, and exit with its status."""
    atexit.register(_skip_last_collection)  # registered first, so it runs after the libraries' own exit handlers
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with handling_stops(stop_at_once):
            status = main(sys.argv[1:])
        sys.exit(status)
    except BrokenPipeError:  # as with `| head`
        _discard(sys.stdout)
        sys.exit(1)


def _skip_last_collection() -> None:
    """Save the second or so that the interpreter would spend collecting the libraries' objects as it shuts down."""
    gc.freeze()
    _discard(sys.stderr)  # Triton would list its uncollected objects there as leaks


def _discard(stream: TextIO) -> None:
    """Send all further output of a standard stream nowhere, also that of compiled code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
