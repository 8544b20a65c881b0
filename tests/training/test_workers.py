"""Loader workers outlive a signal to the whole process group, and only the run can end them."""

import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch

from finetune.training.workers import WorkerLoader

pytestmark = [
    pytest.mark.skipif(not hasattr(signal, "pthread_sigmask"), reason="needs POSIX signals"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def signal_this_process():
    for number in (signal.SIGTERM, signal.SIGINT):
        os.kill(os.getpid(), number)


class SignalsItsReader(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        signal_this_process()
        time.sleep(0.02)  # for another thread to receive the signal
        return index


class SignalsWhenUnpickled(SignalsItsReader):
    def __reduce__(self):
        return SignalsItsReader, (), True, None, None, signal_in_place_of_setting_state


def signal_in_place_of_setting_state(_dataset, _state):
    signal_this_process()


def start_a_thread():
    threading.Thread(target=time.sleep, args=(60,), daemon=True).start()


def start_loader(dataset, method="fork"):
    """Return an iterator and its one worker."""
    others = set(multiprocessing.active_children())
    batches = iter(WorkerLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context=method))
    (worker,) = set(multiprocessing.active_children()) - others
    return batches, worker


@pytest.fixture
def while_starting(monkeypatch):
    """Has a forked worker call a function after torch has set its signal handlers, and before `worker_init_fn`."""
    return lambda function: monkeypatch.setattr(torch, "set_num_threads", lambda _: function())


def test_a_worker_survives_a_signal_while_it_starts(while_starting):
    while_starting(signal_this_process)
    batches, _ = start_loader([0, 1])
    assert list(batches) == [0, 1]


def test_a_thread_from_a_workers_start_does_not_let_a_signal_in(while_starting):
    while_starting(start_a_thread)
    batches, _ = start_loader(SignalsItsReader())
    assert list(batches) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_that_is_not_forked_survives_a_signal_while_it_starts(method):
    batches, _ = start_loader(SignalsWhenUnpickled(), method)
    assert list(batches) == [0, 1]


def test_the_run_can_end_a_worker_that_is_still_starting(while_starting):
    while_starting(lambda: time.sleep(60))
    batches, worker = start_loader([0, 1])
    worker.terminate()
    worker.join(10)
    assert worker.exitcode is not None
    del batches


def test_a_process_that_exits_ends_its_busy_workers_quietly(while_starting, capfd):
    while_starting(lambda: time.sleep(60))
    loaders = []
    run = multiprocessing.get_context("fork").Process(target=lambda: loaders.append(start_loader([0, 1])))
    run.start()
    run.join(30)
    assert run.exitcode == 0
    assert "Traceback" not in capfd.readouterr().err


def test_starting_workers_leaves_the_runs_own_signals_unblocked():
    batches, _ = start_loader([0, 1])
    assert list(batches) == [0, 1]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, []) & {signal.SIGTERM, signal.SIGINT}
