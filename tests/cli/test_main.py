"""How the program's process ends."""

import subprocess
import sys

LIBRARY_THAT_SPEAKS_AT_EXIT = """
import atexit, os, sys
from finetune.cli import main

def command(args):
    atexit.register(print, "could not upload the log", file=sys.stderr)
    print("the result")
    return 3

atexit.register(os.write, 2, b"leaked 4 instances")  # registered first, so it comes last, as Triton's report does
main.main = command
main.run()
"""


def test_exit_handlers_are_heard_and_a_leak_report_at_shutdown_is_not():
    command = [sys.executable, "-c", LIBRARY_THAT_SPEAKS_AT_EXIT]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 3
    assert done.stdout == "the result\n"
    assert done.stderr == "could not upload the log\n"
