"""A run that is stopped at any moment ends as an unbroken one does."""

import errno
import gc
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from kit import TINY, Watch, assert_same_ending, ending, own_loader, rows, summary, tiny_model, trainer
from torch import nn

import finetune
from finetune.cache import store
from finetune.cli.main import main
from finetune.runs import checkpointing, folder
from finetune.utils import files, signals

# Everything that has state or draws random numbers. An epoch is 5 steps and 2 validation batches.
BUSY = {
    "data": {"image_size": 32, "batch_size": 7, "val": 0.25, "augment": "medium", "views": 2, "num_workers": 0},
    "model": {
        **TINY,
        "freeze": {"stages": [{"epoch": 1, "last_blocks": 1}, {"epoch": 2, "trainable": "all"}]},
        "head": {"dropout": 0.2},
        "ema": 0.9,
        "rates": {"warmup": 0.1},
    },
    "trainer": {"max_epochs": 4, "callbacks": [{"class_path": "kit.Interrupt"}]},
}


def command(photos, other_photos, out, *more):
    config = json.dumps(BUSY)
    return ["fit", f"--config={config}", f"--data.train={photos}", f"--data.test={other_photos}", f"--out={out}", *more]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, photos, other_photos):
    base = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(base / "cache"))
        assert main(command(photos, other_photos, base / "run")) == 0
    return base / "run"


@pytest.fixture
def stopped(cli, monkeypatch, photos, other_photos):
    """Start the busy run, or with `resume` go on with it, and signal it at a moment."""

    def call(hook, count, *more, number=signal.SIGTERM, resume=False):
        with monkeypatch.context() as patch:
            patch.setenv("INTERRUPT", f"{hook} {count} {number:d} 0")
            done = cli(*(["fit", "--resume=run", *more] if resume else command(photos, other_photos, "run", *more)))
        assert done.status == 128 + number, done.err
        return done

    return call


def resume(cli, *flags):
    done = cli("fit", "--resume", "run", *flags)
    assert done.status == 0, done.err
    return done


def curves(run):
    return [
        {name: row[name] for name in ("epoch", "train_loss", "val_loss", "lr_head")}
        for row in rows(f"{run}/metrics.csv")
    ]


@pytest.mark.parametrize(
    ("hook", "count", "place"),
    [
        ("fit_start", 1, None),
        ("step", 2, "epoch 0, batch 2"),
        ("step", 10, "epoch 1, batch 5"),
        ("validation", 5, "epoch 2, batch 5"),
        ("validation", 6, "epoch 3."),
        ("epoch_start", 3, "epoch 2."),
        ("step", 18, "epoch 3, batch 3"),
        ("checkpoint", 2, "epoch 2."),
        ("fit_end", 1, "Finishing"),
        ("test", 1, "Finishing"),
    ],
)
def test_a_signal_loses_no_step(hook, count, place, stopped, cli, unbroken):
    assert (
        "finetune fit --resume run" in stopped(hook, count, number=signal.SIGTERM if count % 2 else signal.SIGINT).err
    )
    said = resume(cli).err
    assert place in said if place else "Going on" not in said
    assert_same_ending("run", unbroken)
    assert curves("run") == curves(unbroken)
    assert summary()["status"] == "finished"


@pytest.mark.slow
def test_stopping_again_and_again_with_workers_and_no_cache_left(stopped, cli, unbroken, tmp_path):
    stopped("step", 3, "--data.num_workers=1")
    for hook, count in [("step", 1), ("validation", 1), ("validation", 1), ("step", 8)]:
        shutil.rmtree(tmp_path / "cache")
        stopped(hook, count, resume=True)
    resume(cli)
    assert_same_ending("run", unbroken)


@pytest.mark.parametrize(
    "flags",
    [
        ["--model.scheduler=torch.optim.lr_scheduler.OneCycleLR", "--model.scheduler.max_lr=0.01", "--data.mixup=0.4"],
        [
            "--model.scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau",
            "--model.scheduler.patience=0",
            "--model.scheduler.threshold=0.9",
        ],
        ["--trainer.accumulate_grad_batches=2", "--data.balance=sampling", "--trainer.val_check_interval=2"],
        [
            "--trainer.max_steps=17",
            "--model.scheduler=torch.optim.lr_scheduler.ExponentialLR",
            "--model.scheduler.gamma=0.5",
        ],
        [
            "--trainer.callbacks+=EarlyStopping",
            "--trainer.callbacks.monitor=val_accuracy",
            "--trainer.max_epochs=9",
            "--trainer.callbacks.mode=max",
            "--trainer.callbacks.patience=2",
        ],
    ],
    ids=["one cycle", "plateau", "accumulating", "max_steps", "early stopping"],
)
def test_other_schedules_resume_exactly(flags, stopped, cli, photos, other_photos):
    flags = [*flags, "--report=false"]
    assert cli(*command(photos, other_photos, "whole", *flags)).status == 0
    stopped("step", 3, *flags)
    for hook, count in [("step", 4), ("checkpoint", 1), ("validation", 1), ("fit_end", 1)]:
        stopped(hook, count, resume=True)
    resume(cli)
    assert_same_ending("run", "whole")


def killed(args, prepare):
    """Run a command in a copy of this process, which is much quicker to start than a new one."""

    def child():
        prepare()
        main(args)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL


def dying_in(owner, name, call):
    def prepare():
        real, calls = getattr(owner, name), iter(range(1, call))

        def counted(*args, **arguments):
            result = real(*args, **arguments)
            return result if next(calls, None) else os.kill(os.getpid(), signal.SIGKILL)

        setattr(owner, name, counted)

    return prepare


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("moment", ["caching", "a long epoch", "a checkpoint", "saving the model"])
def test_kill_9(moment, cli, photos, other_photos, unbroken, monkeypatch):
    monkeypatch.setattr(checkpointing, "SECONDS_BETWEEN_SAVES", 0 if moment == "a long epoch" else 999)
    monkeypatch.setattr(store, "_SECONDS_PER_SHARD", 0)
    prepare = {
        "caching": dying_in(store.Store, "_write_shard", 8),
        "a long epoch": lambda: os.environ.update(INTERRUPT="step 14 9 0"),
        "a checkpoint": dying_in(torch, "save", 3),
        "saving the model": dying_in(Path, "write_bytes", 1),
    }[moment]
    killed(command(photos, other_photos, "run"), prepare)
    said = resume(cli).err
    assert moment != "a long epoch" or "epoch 2, batch 3" in said
    assert_same_ending("run", unbroken)
    assert not list(Path("run").rglob(".*"))


def test_the_real_program_saves_when_its_whole_group_is_signalled_and_keeps_others_out_meanwhile(
    cli, photos, other_photos, monkeypatch
):
    args = command(photos, other_photos, "run", "--trainer.max_epochs=9999", "--data.num_workers=1")
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    options = {"stderr": subprocess.PIPE, "text": True, "env": env, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-m", "finetune", *args], **options) as process:
        try:
            next(line for line in process.stderr if line.startswith("Epoch 2"))
            monkeypatch.setattr(folder, "_SECONDS_FOR_WORKERS_TO_END", 0)
            refused = cli("fit", "--resume=run")
        finally:
            os.killpg(process.pid, signal.SIGTERM)
        said = process.stderr.read()
    assert (refused.status, "Another process is writing" in refused.err) == (2, True)
    assert (process.returncode, "Traceback" in said, "--resume run" in said) == (143, False, True), said


class LosesAWorker(pl.Callback):
    def on_train_batch_start(self, *_):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            raise RuntimeError("DataLoader worker is killed by signal")


def test_a_stop_that_also_ends_a_worker_still_says_how_to_resume(fit):
    done = fit("--trainer.callbacks=[test_resuming.LosesAWorker]")
    assert done.status == 143
    assert "To resume: finetune fit --resume run" in done.err


class SignalsWhenCollected:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("in_a_run", [True, False])
@pytest.mark.parametrize(
    "signalled", [SignalsWhenCollected, lambda: weakref.ref(set(), lambda _: signal.raise_signal(signal.SIGTERM))]
)
def test_a_signal_that_lands_where_python_drops_exceptions_still_stops(signalled, in_a_run):
    stops = checkpointing.StopRequests()
    handlers = (stops.handle, stops.forget) if in_a_run else (signals.stop_at_once,)
    with signals.handling_stops(*handlers), pytest.raises(signals.Stopped, match="143"):
        signalled()
        time.sleep(10)


@pytest.mark.filterwarnings("error")
def test_a_signal_while_workers_start_ends_them_quietly(photos, monkeypatch):
    process = multiprocessing.process.BaseProcess
    start = process.start
    monkeypatch.setattr(process, "start", lambda worker: (start(worker), signal.raise_signal(signal.SIGTERM)))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    batches = finetune.ImageDataModule(photos, image_size=32, num_workers=2).train_dataloader()
    with signals.handling_stops(signals.stop_at_once), pytest.raises(signals.Stopped):
        iter(batches)
    gc.collect()
    assert torch.multiprocessing.active_children() == []


def test_a_time_budgets_plan_is_followed_and_not_made_again(stopped, cli):
    stopped("step", 3, "--time_budget=4s", "--data.batch_size=auto")
    planned = yaml.safe_load(Path("run/config.yaml").read_text())["data"]
    assert cli("fit", "--config=run/config.yaml", "--out=whole").status == 0
    assert "time_budget" in cli("fit", "--resume=run", "--time_budget=9s").err.partition("error:")[2]
    resume(cli)
    assert (summary()["batches_per_epoch"], planned["batch_size"]) == (planned["epoch_batches"], 32)
    assert_same_ending("run", "whole")


def test_more_epochs_for_a_finished_run_and_nothing_for_one_that_is_asked_nothing(fit, cli):
    flags = ["--model.freeze.last_blocks=1", "--model.ema=0.9", "--model.scheduler=constant", "--data.views=null"]
    assert fit(*flags, "--trainer.max_epochs=3", "--out=whole").status == 0
    assert fit(*flags, "--trainer.max_epochs=1").status == 0
    before = Path("run/summary.json").read_text()
    assert "has finished already" in fit(*flags, "--resume=run", "--trainer.max_epochs=1").err
    assert Path("run/summary.json").read_text() == before
    assert fit(*flags, "--ckpt_path=run/checkpoints/last.ckpt", "--trainer.max_epochs=3", "--out=more").status == 0
    resume(cli, "--trainer.max_epochs=3")
    assert_same_ending("run", "whole")
    assert_same_ending("more", "whole")


def rates():
    return [float(row["lr_head"]) for row in rows("run/metrics.csv")[1:]]


def test_another_rate_and_other_milestones_are_followed_from_where_the_run_is(stopped, cli):
    steps = ["--model.scheduler=torch.optim.lr_scheduler.MultiStepLR", "--model.rates.warmup=0"]
    stopped("epoch_start", 3, *steps, "--model.scheduler.milestones=[3]")
    resume(cli, "--model.optimizer.lr=0.1", "--model.scheduler.milestones=[1,4]", "--trainer.max_epochs=5")
    assert rates() == pytest.approx([1e-3, 1e-3, 1e-2, 1e-2, 1e-3])
    assert ending("run")["optimizer 0.step"] == 25
    assert yaml.safe_load(Path("run/config.yaml").read_text())["trainer"]["max_epochs"] == 5


def test_a_longer_cosine_is_joined_where_the_run_is(stopped, cli, photos, other_photos):
    assert cli(*command(photos, other_photos, "whole", "--trainer.max_epochs=6")).status == 0
    stopped("epoch_start", 4)
    resume(cli, "--trainer.max_epochs=6")
    assert rates()[3:] == [float(row["lr_head"]) for row in rows("whole/metrics.csv")[4:]]


def test_a_stage_that_is_still_to_come_can_move(stopped, cli, photos, other_photos):
    later = "--model.freeze.stages=[{epoch: 1, last_blocks: 1}, {epoch: 3, last_blocks: 2}]"
    assert cli(*command(photos, other_photos, "whole", later)).status == 0
    stopped("step", 7)
    assert "only those from epoch 2 on" in cli("fit", "--resume=run", "--model.freeze.stages=[]").err
    resume(cli, later)
    kept, whole = (finetune.load(each).state_dict() for each in ("run", "whole"))
    torch.testing.assert_close(kept, whole, atol=0, rtol=0)


def test_a_stock_trainer_follows_a_new_rate_too(tmp_path):
    first, watch = trainer(max_epochs=1), Watch(lambda fitted, *_: fitted.optimizers[0].param_groups[0]["lr"])
    first.fit(tiny_model(scheduler="constant"), own_loader())
    first.save_checkpoint(tmp_path / "x.ckpt")
    model = tiny_model(scheduler="constant", optimizer={"lr": 0.5})
    trainer(callbacks=[watch]).fit(model, own_loader(), ckpt_path=tmp_path / "x.ckpt")
    assert watch.seen == [0.5] * 3


def test_what_cannot_change_is_refused_by_name_and_the_run_stays_as_it_was(stopped, cli, photos, tmp_path):
    own = shutil.copytree(photos, tmp_path / "own")
    stopped("step", 7, f"--data.train={own}")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    for flag, named in {
        "--model.head.hidden=[4]": "model.head.hidden",
        "--model.backbone=test_vit": "model.backbone",
        "--model.optimizer=torch.optim.SGD": "model.optimizer",
        "--data.image_size=48": "data.image_size",
        "--seed_everything=1": "seed_everything",
        "--data.batch_size=4": "data.batch_size",
        "--data.val=0.5": "data.val",
        "--out=elsewhere": "out",
    }.items():
        done = cli("fit", "--resume=run", flag)
        assert (done.status, named in done.err.partition("error:")[2]) == (2, True), done.err
    (own / "red/0-1.png").rename(own / "blue/moved.png")
    shutil.copy(own / "red/0-2.png", own / "red/0-3.png")
    said = cli("fit", "--resume=run").err
    assert all(
        f"{title}: {own / name}" in said for title, name in [("Gone", "red/0-1.png"), ("Changed", "red/0-3.png")]
    )
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == before
    resume(cli, f"--data.train={photos}")  # the same images, somewhere else


def test_another_batch_size_within_an_epoch_takes_that_epoch_again_when_asked(stopped, cli):
    stopped("step", 7)
    assert "--restart_epoch true" in cli("fit", "--resume=run", "--data.batch_size=auto").err
    assert "Going on from epoch 1." in resume(cli, "--data.batch_size=16", "--restart_epoch=true").err
    assert ending("run")["optimizer 0.step"] == 7 + 3 * 2


def test_training_on_never_loses_a_better_model_or_records_a_rate_that_was_not_used(fit, cli):
    assert fit("--model.head.solve=false", "--trainer.max_epochs=1").status == 0
    assert "epochs are done" in cli("fit", "--resume=run", "--model.optimizer.lr=0.5").err.partition("error:")[2]
    before = Path("run/model.safetensors").read_bytes()
    assert (
        "from when it finished" in cli("fit", "--resume=run", "--model.optimizer.lr=1e38", "--trainer.max_epochs=4").err
    )
    assert Path("run/model.safetensors").read_bytes() == before
    Path("run/summary.json").write_text(json.dumps(summary() | {"val": {"accuracy": 2.0}}))
    assert "earlier-1" in resume(cli, "--model.optimizer.lr=1e-3").err
    assert (Path("run/earlier-1/model.safetensors").read_bytes(), len(finetune.load("run/earlier-1").classes)) == (
        before,
        3,
    )


def test_a_run_that_fails_through_no_fault_of_its_settings_stays_to_be_resumed(fit, cli, monkeypatch):
    def lost(*_):
        raise finetune.TrainingError("Another of the run's processes has ended.")

    with monkeypatch.context() as patch:
        patch.setattr(store.Store, "fill", lost)
        assert fit().status == 1
    resume(cli)


def test_one_process_in_a_slurm_job_of_several_tasks(fit, monkeypatch):
    for name, value in {"NTASKS": "8", "JOB_NAME": "job", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert fit().status == 0


def test_python_objects_must_be_given_again(photos):
    model = TINY | {"loss": nn.CrossEntropyLoss()}
    finetune.fit(photos, model=model, data={"image_size": 32}, trainer={"max_epochs": 1}, out="run")
    with pytest.raises(finetune.InputError, match=r"model\.loss was a Python object"):
        finetune.fit(resume="run", trainer={"max_epochs": 2})
    finetune.fit(resume="run", model=model, trainer={"max_epochs": 2})
    assert len(rates()) == 2


def test_a_full_disk_is_a_clear_error_that_leaves_the_last_checkpoint(stopped, cli, unbroken, monkeypatch):
    stopped("epoch_start", 2)
    before = Path("run/checkpoints/last.ckpt").read_bytes()

    def full(_checkpoint, file):
        file.write(b"part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full)
        done = cli("fit", "--resume=run")
    assert (done.status, "last.ckpt: No space left" in done.err) == (1, True)
    assert [path.read_bytes() for path in Path("run/checkpoints").iterdir()] == [before]
    resume(cli)
    assert_same_ending("run", unbroken)


def test_a_file_is_staged_beside_its_target_and_never_in_the_temporary_folder(tmp_path):
    with files.atomic_write(tmp_path / "deep/x.json") as temporary:
        temporary.write_text("new")
        assert (temporary.parent, (tmp_path / "deep/x.json").exists()) == (tmp_path / "deep", False)


@pytest.mark.parametrize("val", [0.25, 0])
def test_a_nan_keeps_the_last_good_model_and_a_resume_goes_on_from_before_it(val, photos, cli):
    def poison(fitted, model, _batch):
        if fitted.global_step == 4:
            model.fc.last_linear.weight.data.fill_(torch.nan)

    options = {"model": TINY | {"head": {"hidden": [4]}}, "data": {"image_size": 32, "val": val, "batch_size": 21}}
    with pytest.raises(finetune.TrainingError, match=r"(?s)NaN.*keeps the last good model: epoch 0"):
        finetune.fit(photos, trainer={"callbacks": [Watch(poison)], "max_epochs": 3}, out="run", **options)
    assert summary()["status"] == "failed"
    assert all(tensor.isfinite().all() for tensor in ending("run").values())
    assert finetune.fit(resume="run", trainer={"callbacks": [Watch(lambda *_: None)]}).summary["status"] == "finished"


def test_running_out_of_memory_names_what_to_lower(photos):
    greedy = Watch(lambda *_: torch.empty(2**50))
    with pytest.raises(finetune.TrainingError, match=r"Out of memory.*data\.batch_size"):
        finetune.fit(photos, model=TINY, data={"image_size": 32}, trainer={"callbacks": [greedy]})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_runs_fill_one_cache_at_once(photos, other_photos, unbroken):
    def child(out):
        sys.exit(main(command(photos, other_photos, out)))

    processes = [multiprocessing.get_context("fork").Process(target=child, args=(out,)) for out in ("one", "two")]
    for process in processes:
        process.start()
    for process, out in zip(processes, ("one", "two"), strict=True):
        process.join(120)
        assert_same_ending(out, unbroken)
