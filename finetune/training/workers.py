"""A DataLoader whose workers start safely under every start method, and leave signals to the run.

On macOS and Windows, and on Linux from Python 3.14, a worker is a new interpreter and not a fork. It imports the user's
script again, so a script that trains at its top level would start training in each worker. Such a script is hidden
while workers start, and what they need of it, such as a Dataset class or a transform, is sent by cloudpickle.

A terminal or a scheduler sends its signal to every process of a run. A worker that died of it would keep the run from
saving, so workers never receive SIGINT or SIGTERM, and the run ends them itself.
"""

import ast
import copy
import inspect
import multiprocessing
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.context import BaseContext, SpawnProcess
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, cast

import cloudpickle
from PIL import ImageFile
from torch.utils.data import DataLoader, Dataset

from finetune.errors import first_line
from finetune.utils.console import warn
from finetune.utils.signals import STOPS, blocking_stops, deferring_stops
from finetune.utils.system import usable_cores

# With fewer batches, starting the workers takes longer than they save. One that is not forked must import torch.
_FEWEST_BATCHES_IF_FORKED = 8
_FEWEST_BATCHES_IF_SPAWNED = 200


def workers_pay_off(batches: int) -> bool:
    """Tell whether a pass of that many batches is long enough to start workers for."""
    return batches >= (_FEWEST_BATCHES_IF_FORKED if _forks_workers() else _FEWEST_BATCHES_IF_SPAWNED)


class WorkerLoader(DataLoader[Any]):
    """A DataLoader that needs no `if __name__ == "__main__"` in the script that uses it."""

    def _get_iterator(self) -> Any:
        self.worker_init_fn = partial(_set_up_worker, ImageFile.LOAD_TRUNCATED_IMAGES)
        with deferring_stops():  # an iterator whose workers have half started cannot end them
            if not self.num_workers:
                return super()._get_iterator()
            try:
                return self._iterator_with_workers()
            except Exception as error:  # an object's own pickling may raise anything
                warn(f"Loader workers cannot be started ({first_line(error)}), so none are used.", once=True)
                self.num_workers = 0
                return super()._get_iterator()

    def _iterator_with_workers(self) -> Any:
        self.multiprocessing_context = _make_context(self.multiprocessing_context)
        if _forks_workers() or _script_is_guarded():
            return super()._get_iterator()
        loader = copy.copy(self)
        vars(loader)["dataset"] = _SentByValue(self.dataset)
        with _script_hidden():
            return DataLoader._get_iterator(loader)

    def check_worker_number_rationality(self) -> None:
        """Replace torch's own warning, which is long and comes twice in each epoch."""
        if self.num_workers > usable_cores():
            warn(f"data.num_workers: {self.num_workers} workers on {usable_cores()} cores may be slow.", once=True)


class _Worker(BaseProcess):
    """A process that SIGINT and SIGTERM cannot reach, from its first instruction on."""

    def start(self) -> None:
        # The worker inherits the signal mask, and so does each of its threads. A handler would not do: torch sets its
        # own, which ends the worker, before it calls `worker_init_fn`.
        with blocking_stops():
            super().start()
        # `terminate` would send a SIGTERM. It is replaced on the handle, which multiprocessing calls directly at exit.
        handle = self._popen  # type: ignore[attr-defined]
        handle.terminate = partial(_kill_worker, weakref.proxy(handle))


class _SpawnedWorker(_Worker, SpawnProcess):
    """A worker that starts as a new interpreter."""


if sys.platform != "win32":

    class _ForkedWorker(_Worker, multiprocessing.context.ForkProcess):
        """A worker that starts as a fork of the run."""


def _make_context(chosen: BaseContext | None) -> BaseContext:
    """Return a multiprocessing context whose processes are `_Worker`s. `chosen` is the loader's own, if it has one.

    Spawning stands in for a fork server. The server would either die of a SIGTERM, or pass the blocked signals on to
    every process that the user's program starts later.
    """
    forks = chosen.get_start_method() == "fork" if chosen else _forks_workers()
    context: Any = copy.copy(multiprocessing.get_context("fork" if forks else "spawn"))
    context.Process = _ForkedWorker if forks else _SpawnedWorker
    return cast(BaseContext, context)


def _kill_worker(handle: Any) -> None:
    with _ignoring_dead_children():
        handle.kill()
        handle.wait()


@contextmanager
def _ignoring_dead_children() -> Iterator[None]:
    """Suspend torch's SIGCHLD handler, which raises an error if it finds a killed worker that is not yet joined."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    if not is_main_thread or not callable(handler):
        yield
        return
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)


class _SentByValue:
    """Arrives in a worker as the dataset itself. Classes and functions from the user's script travel with it."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self.pickled = cloudpickle.dumps(dataset)

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (self.pickled,)


def _forks_workers() -> bool:
    # Asking for the start method in the usual way would fix it, and the user's program could no longer set it.
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork"


def _script_is_guarded() -> bool:
    """Tell whether the script's current line is under `if __name__ == "__main__"`.

    Workers then import it as usual, since they may need what it sets up, such as a plug-in for Pillow.
    """
    script = sys.modules["__main__"]
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    lines = [line for frame, line in stack if frame.f_globals is vars(script)]
    try:
        statements = ast.parse(inspect.getsource(script)).body
    except (OSError, TypeError, SyntaxError):  # there is no script, as in a notebook
        return False
    for statement in statements:
        is_guard = isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
        if is_guard and lines and statement.lineno <= lines[-1] <= (statement.end_lineno or 0):
            return True
    return False


@contextmanager
def _script_hidden() -> Iterator[None]:
    """Processes that start inside the block find no script to import, as when Python is interactive."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _set_up_worker(loads_truncated_images: bool, _worker: int) -> None:
    ImageFile.LOAD_TRUNCATED_IMAGES = loads_truncated_images  # scripts often set this, and a hidden one is not run
    for number in STOPS:  # Windows cannot block signals, and elsewhere a library may unblock them
        signal.signal(number, signal.SIG_IGN)
