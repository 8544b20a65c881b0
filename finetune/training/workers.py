"""A DataLoader whose workers start safely under every start method, and leave signals to the run.

On macOS and Windows, and on Linux from Python 3.14, a worker is a new interpreter and not a fork. It imports the user's
script again, so a script that trains at its top level would start training in each worker. Such a script is hidden
while workers start, and what they need of it, such as a Dataset class or a transform, is sent by cloudpickle.
"""

import ast
import copy
import inspect
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import cloudpickle
from PIL import ImageFile
from torch.utils.data import DataLoader, Dataset

from finetune.errors import first_line
from finetune.utils.console import warn
from finetune.utils.signals import deferring_stops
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
    _leave_signals_to_the_run()


def _leave_signals_to_the_run() -> None:
    """A terminal or a scheduler signals every process. A worker that died of it would keep the run from saving."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    run = multiprocessing.parent_process()  # under forkserver, this is not the worker's parent in the system's sense
    if run is None or not hasattr(signal, "sigwaitinfo"):
        return

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != run.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
