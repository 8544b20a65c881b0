"""What differs on macOS, Windows, newer Pythons, clusters and containers."""

import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import ROOT, TINY, Watch, rows, summary, tiny_data, tiny_model, tiny_transformers_folder, trainer
from safetensors.torch import save_file

import finetune
from finetune.cache.keys import KEY
from finetune.cache.store import Store
from finetune.training import loaders, workers
from finetune.utils import launcher, system

# ---- start methods

# The README's example, after lines that make it small and have its backbone train with a worker.
SCRIPT = """
import functools, multiprocessing, pathlib, torch
import finetune

with pathlib.Path("started").open("a") as log:
    log.write("once\\n")
multiprocessing.set_start_method({method!r})
torch.set_num_threads(1)

class Flip:
    def __call__(self, image):
        if torch.utils.data.get_worker_info():
            pathlib.Path("in-a-worker").touch()
        return image.rotate(180)

finetune.fit = functools.partial(
    finetune.fit,
    model={{"pretrained": False, "freeze": {{"trainable": "all"}}}},
    data={{"image_size": 32, "num_workers": 1, "val": 0, "augment": [Flip(), lambda image: image]}},
    trainer={{"max_epochs": 1, "accelerator": "cpu"}},
    report=False,
)
{example}
"""


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=() if name == "spawn" else pytest.mark.slow)
        for name in multiprocessing.get_all_start_methods()
    ],
)
def test_the_readmes_script_trains_with_workers_and_no_main_guard(method, photos):
    shutil.copytree(photos, "photos")
    shutil.copy(photos / "red/0-0.png", "cat.jpg")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    Path("train.py").write_text(SCRIPT.format(method=method, example=example.replace("resnet18", "test_resnet")))
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    assert "label='red'" in done.stdout
    assert "Traceback" not in done.stderr
    assert Path("started").read_text() == "once\n"
    assert Path("in-a-worker").exists()


@pytest.mark.slow
def test_workers_import_a_script_that_has_a_main_guard(photos):
    Path("train.py").write_text(f"""
import multiprocessing, pathlib, finetune
with pathlib.Path("started").open("a") as log:
    log.write(__name__ + " ")

def main():
    multiprocessing.set_start_method("spawn")
    data = finetune.ImageDataModule({str(photos)!r}, val=0, image_size=32, num_workers=1)
    print(sum(len(labels) for _, labels in data.train_dataloader()))

if __name__ == "__main__":
    main()
""")
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, timeout=300, check=False)
    assert done.stdout == "42\n", done.stderr
    assert Path("started").read_text().split() == ["__main__", "__mp_main__"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("is_guarded", [False, True])
def test_data_that_cannot_be_sent_to_workers_is_loaded_without_them(is_guarded, photos, monkeypatch, capsys):
    monkeypatch.setattr(workers, "_forks_workers", lambda: False)
    monkeypatch.setattr(workers, "_script_is_guarded", lambda: is_guarded)
    monkeypatch.setattr("finetune.utils.console._warned", set())
    lock = threading.Lock()
    loader = tiny_data(photos, val=0, num_workers=1, augment=[lambda image: lock and image]).train_dataloader()
    loader.multiprocessing_context = "spawn"
    assert sum(len(labels) for _, labels in loader) == 42
    assert "Loader workers cannot be started" in capsys.readouterr().err


def test_workers_that_must_import_torch_are_started_only_for_long_epochs(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "fork")
    assert workers.workers_pay_off(20)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    assert not workers.workers_pay_off(20)
    assert workers.workers_pay_off(2000)


# ---- Windows' rules for files, and its encodings


def files_in_use():
    mapped = {line.split(maxsplit=5)[-1].strip() for line in Path("/proc/self/maps").read_text().splitlines()}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            mapped.add(str(descriptor.readlink()))
    return mapped


@pytest.fixture
def temporary_folder(tmp_path, monkeypatch):
    """An empty folder for temporary files, on a system that deletes and replaces no file that is open or mapped."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    if sys.platform == "win32":
        return folder
    if sys.platform != "linux":
        pytest.skip("needs Windows, or Linux's list of the files in use")

    def refusing(function):
        def checked(*paths, dir_fd=None):
            base = Path(f"/proc/self/fd/{dir_fd}") if dir_fd else Path()
            for path in paths:
                if str((base / path).resolve()) in files_in_use():
                    raise PermissionError(13, "The file is being used by another process", str(path))
            return function(*paths, **({"dir_fd": dir_fd} if dir_fd else {}))

        return checked

    monkeypatch.setattr(os, "unlink", refusing(os.unlink))
    monkeypatch.setattr(os, "replace", refusing(os.replace))
    return folder


def fill(store, keys, way="way"):
    return store.fill(way, np.array(keys, KEY), 1000, lambda missing: [(missing, np.ones((len(missing), 1000), "u1"))])


def test_a_run_is_written_resumed_and_exported_under_those_rules(temporary_folder, fit, cli, photos):
    name = tiny_transformers_folder(Path("hub"), layers=2)
    done = fit("--model.backbone", name, "--model.pretrained=true", "--model.freeze.last_blocks=1")
    assert done.status == 0, done.err
    shutil.rmtree("hub")
    for args in (
        ["fit", "--resume=run", "--trainer.max_epochs=11"],
        ["export", "run", "--format=onnx"],
        ["export", "run", "--format=pt2"],
        ["report", "run"],
    ):
        done = cli(*args)
        assert done.status == 0, done.err
    assert [path.name for path in Path("run").rglob(".*")] == []

    classifier = finetune.load("run")
    module = finetune.TransferLearningModel.load_from_checkpoint("run/checkpoints/best.ckpt")
    shutil.rmtree("run")
    assert classifier.predict(photos / "red/0-0.png")[0].label == "red"
    assert module.classes == classifier.classes


def test_a_weights_file_can_be_deleted_once_it_is_loaded(temporary_folder):
    state = {name: tensor.contiguous() for name, tensor in tiny_model().feature_extractor.state_dict().items()}
    save_file(state, "weights.safetensors")
    model = tiny_model(pretrained="weights.safetensors")
    Path("weights.safetensors").unlink()
    torch.testing.assert_close(model.feature_extractor.state_dict(), state)


def test_the_temporary_store_is_removed_although_its_rows_are_mapped(temporary_folder, monkeypatch):
    at_exit = []
    monkeypatch.setattr("atexit.register", at_exit.append)
    stored = fill(Store.scratch(), [b"a"])
    assert stored.present.all()
    at_exit[0]()
    assert list(temporary_folder.iterdir()) == []


def test_eviction_passes_over_a_shard_that_another_run_has_mapped(temporary_folder, tmp_path):
    in_use = fill(Store(tmp_path, 2500), [b"a"], "oldest")
    fill(Store(tmp_path, 2500), [b"b"], "newer")
    fill(Store(tmp_path, 2500), [b"c"], "newest")
    assert len(list(tmp_path.glob("*/*.rows"))) == 2
    assert fill(Store(tmp_path, 2500), [b"a"], "oldest").computed_count == 0
    assert in_use[np.arange(1)].all()


def test_a_damaged_shard_that_another_run_has_mapped_is_made_again(temporary_folder, tmp_path):
    in_use = fill(Store(tmp_path, 1e6), [b"a"])
    with next(tmp_path.glob("*/*.rows")).open("r+b") as file:
        file.write(b"damage")
    assert fill(Store(tmp_path, 1e6), [b"a"])[np.arange(1)].max() == 1
    assert in_use.present.all()


def test_training_goes_on_while_its_metrics_are_open_in_another_program(temporary_folder, photos):
    opened = []

    def open_and_close(fitted, *_):
        if fitted.current_epoch == 0:
            opened.append(Path("run/metrics.csv").open())  # noqa: SIM115
        while opened and fitted.current_epoch == 2:
            opened.pop().close()

    finetune.fit(photos, model=TINY, data={"image_size": 32}, trainer={"callbacks": [Watch(open_and_close)]}, out="run")
    assert summary()["status"] == "finished"
    assert [row["epoch"] for row in rows("run/metrics.csv")] == ["-1", "0", "1", "2"]


def test_a_config_is_utf_8_where_the_locale_is_not(cli, monkeypatch):
    monkeypatch.setattr("jsonargparse._paths.open", partial(open, encoding="cp1252"), raising=False)
    Path("run.yaml").write_text("data:\n  table: {label: Größe}\n", encoding="utf-8")
    assert "label: Größe" in cli("fit", "--config=run.yaml", "--print_config").out


# ---- cores

SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
TORCHRUN = {"RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "4"}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Give this process that many cores, and these files of control groups."""

    def set_up(cores, membership="0::/", files=()):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
        monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "membership")
        monkeypatch.setattr(system, "_CGROUP_ROOT", tmp_path / "groups")
        (tmp_path / "membership").write_text(membership)
        for name, content in dict(files).items():
            (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "groups" / name).write_text(f"{content}\n")

    return set_up


@pytest.mark.parametrize(
    ("environment", "affinity", "expected"),
    [
        (SRUN | {"SLURM_CPUS_ON_NODE": "32"}, 8, 8),
        (SRUN | {"SLURM_CPUS_PER_TASK": "8"}, 8, 8),
        (SRUN | {"SLURM_CPUS_ON_NODE": "32"}, 32, 8),
        (SRUN | {"SLURM_CPUS_PER_TASK": "8"}, 64, 8),
        (TORCHRUN, 32, 8),
        (SRUN | TORCHRUN | {"SLURM_CPUS_PER_TASK": "32"}, 32, 8),
        ({}, 32, 32),
    ],
    ids=["bound", "bound by flag", "unbound", "unbound by flag", "torchrun", "torchrun under srun", "alone"],
)
def test_a_rank_takes_its_own_share_of_the_cores(environment, affinity, expected, container, monkeypatch):
    container(affinity)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert launcher.cores_for_this_process() == expected


def test_a_slurm_tasks_loader_gets_a_worker_for_each_of_its_other_cores(container, photos, monkeypatch):
    container(8)
    data = tiny_data(photos, batch_size=2)
    data.trainer = trainer()
    monkeypatch.setattr(type(data.trainer), "num_devices", 4)
    monkeypatch.setattr(loaders, "workers_pay_off", lambda _batches: True)
    assert data.train_dataloader().num_workers == 1
    for name, value in SRUN.items():
        monkeypatch.setenv(name, value)
    assert data.train_dataloader().num_workers == 7


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/id\n2:memory:/", {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
    ids=["v2", "v2 without a limit", "v2 nested", "v1", "v1 without a limit"],
)
def test_a_cpu_quota_limits_the_cores(membership, files, expected, container):
    container(64, membership, files)
    assert system.usable_cores() == expected
    assert launcher.cores_for_this_process(devices=2) == max(1, expected // 2)


@pytest.mark.parametrize("ranks", [1, 4])
def test_torch_keeps_to_its_share_of_the_quota_while_a_fit_lasts(ranks, container, photos, monkeypatch, request):
    container(64, files={"cpu.max": f"{ranks * 100000} 100000"})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(2)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    watch = Watch(lambda *_: torch.get_num_threads())
    finetune.fit(photos, model=TINY, data={"image_size": 32}, trainer={"callbacks": [watch]})
    assert set(watch.seen) == {1}
    assert torch.get_num_threads() == 2
