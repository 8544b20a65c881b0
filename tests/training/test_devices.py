"""What makes a GPU fast, shown on a CPU, and with `-m gpu` on a real one. `test_cuda.py` runs the commands."""

import os
import shutil
import signal
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
from kit import TINY, OwnBackbone, Watch, changed, make_photos, rows, summary, tiny_data, tiny_model, trainer
from simulated_cuda import simulated_cuda
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import finetune
from finetune.cache import images as image_cache
from finetune.cache import store
from finetune.cache.frozen_pass import FrozenPart
from finetune.cache.images import ImageCache
from finetune.data.augment import Augmenter, mix
from finetune.model.engine import default_engine
from finetune.model.network import CachedBatch
from finetune.runs.trainer import choose_device_defaults
from finetune.training import devices
from finetune.training.evaluation import MetricAccumulator
from finetune.training.loaders import ImagesToAugment, OnDeviceRows

BUSY = {"freeze": {"last_blocks": 2}, "ema": 0.9, "rates": {"warmup": 0.1}, "label_smoothing": 0.1}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda _device: True)
    monkeypatch.setattr(devices, "free_bytes", lambda _device: 1e9)


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if len({each.device for each in tree_leaves((args, kwargs)) if torch.is_tensor(each) and each.ndim}) > 1:
            raise RuntimeError(f"{function} mixes devices")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
@pytest.mark.parametrize(
    "settings",
    [BUSY, {"backbone": "test_vit", "lora": {"targets": "all"}}, {"head": {"hidden": [8], "dropout": 0.1}}],
    ids=["blocks", "lora", "head"],
)
def test_a_step_mixes_no_devices_and_reads_no_value(task, settings):
    """Meta tensors have no values to read, and stand for those of a GPU."""
    model = tiny_model(task=task, **settings).to("meta")
    if model.fc.standardize:
        model.fc.standardize.uses_batch_statistics = True
    with OneDevice():
        images = torch.zeros(8, 3, 48, 48, dtype=torch.uint8, device="meta")
        labels = torch.zeros((8,) if task == "multiclass" else (8, 3), dtype=model.task.label_dtype, device="meta")
        views = Augmenter("strong", True, 0)(images, torch.rand(8, 10, device="meta"), (32, 32))
        for mixup, cutmix in ((0.2, 0), (0, 1.0)):
            mixed_images, mixed = mix(views, labels, mixup, cutmix, [0])
            loss = model.objective.total(model.compute_losses((mixed_images, labels, mixed)))
        MetricAccumulator(model, {}).add(model(views), labels, loss)
        with pytest.raises(RuntimeError, match=r"(?i)device"):
            model(torch.zeros(2, 3, 32, 32, dtype=torch.uint8))
    assert (loss.device.type, views.dtype, loss.requires_grad) == ("meta", torch.uint8, True)


class Reads(TorchDispatchMode):
    """Counts what would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        waits = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero", "masked_select", "_unique2")
        Reads.count += function.__name__.split(".")[0] in waits
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("settings", [BUSY, {}], ids=["images", "features"])
def test_only_every_tenth_step_waits_for_the_device(settings, photos, as_on_a_gpu):
    watch = Watch(lambda *_: Reads.count)
    data = {"image_size": 32, "batch_size": 2, "num_workers": 0}
    with Reads():
        options = {"max_epochs": 1, "callbacks": [watch], "precision": "bf16-mixed"}
        finetune.fit(
            photos,
            model=TINY | settings | {"freeze": {**settings.get("freeze", {}), "bn_stats": bool(settings)}},
            data=data,
            trainer=options,
        )
    waiting = [step for step in range(1, 18) if watch.seen[step] > watch.seen[step - 1]]
    assert waiting == [1, 11]


def frozen_pass(photos, device, batch_size):
    model = tiny_model().to(device)
    images = ImageCache(sorted(map(str, photos.glob("*/*"))), (32, 32), None, None)
    part = FrozenPart(model, model.fc.taps, (32, 32), default_engine(torch.device("cpu")))
    return lambda: part.load_or_compute(images, store.Store.scratch(), "", batch_size).pooled(
        np.arange(len(images.keys))
    )


def test_the_frozen_pass_waits_for_the_device_once_in_32_batches(photos, tmp_path):
    waits = []
    with simulated_cuda() as device:
        for folder in (make_photos(tmp_path / "few", each=1), photos, make_photos(tmp_path / "many", each=43)):
            features = frozen_pass(folder, "cuda", batch_size=2)
            device.waits.clear()
            features()
            waits.append(device.waits.total())
    # There are 2, 21 and 65 batches. The waits of the shortest pass include those of setting it up.
    assert [count - waits[0] for count in waits] == [0, 0, 2]


def test_the_frozen_pass_gives_the_cpus_features_in_their_order(photos):
    with simulated_cuda():
        on_device = frozen_pass(photos, "cuda", batch_size=1)()
    torch.testing.assert_close(on_device, frozen_pass(photos, "cpu", batch_size=1)(), atol=0, rtol=0)


def test_cached_views_are_made_without_waiting_for_each_batch(photos, tmp_path):
    waits = []
    with simulated_cuda() as device:
        for batch_size in (2, 18):
            device.waits.clear()
            data = tiny_data(photos, batch_size=batch_size, views=1, seed=batch_size, num_workers=0)
            model = tiny_model(freeze={"last_blocks": 1}, head={"solve": False, "features": "last"})
            trainer(accelerator="cuda", devices=1, max_epochs=1, limit_val_batches=0).fit(model, data)
            waits.append(device.waits["cache/frozen_pass.py"] + device.waits["cache/features.py"])
    assert 0 < waits[0] == waits[1]


def test_decoding_and_writing_go_on_beside_the_forward_pass(photos, monkeypatch):
    """The first forward pass ends only once later images are decoded, and the first write once a later pass began."""
    decoded_ahead, ran_on = threading.Event(), threading.Event()
    decode, crc32, run = image_cache.decode, store.zlib.crc32, FrozenPart._run
    decoded, passes, overlaps = [], [], []

    def counting(*args):
        decoded.append(args)
        if len(decoded) > 2:
            decoded_ahead.set()
        return decode(*args)

    def forward(part, images):
        if decoded:
            passes.append(decoded_ahead.wait(10))
        if len(passes) > 32:
            ran_on.set()
        return run(part, images)

    def slow_disk(data, checksum):
        if len(passes) >= 32:
            overlaps.append(ran_on.wait(10))
        return crc32(data, checksum)

    with simulated_cuda():
        features = frozen_pass(photos, "cuda", batch_size=1)
        monkeypatch.setattr(image_cache, "decode", counting)
        monkeypatch.setattr(FrozenPart, "_run", forward)
        monkeypatch.setattr(store.zlib, "crc32", slow_disk)
        features()
    assert passes == [True] * 42
    assert set(overlaps) == {True}


def test_every_core_decodes_for_a_gpu(photos, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(40)), raising=False)
    monkeypatch.setattr("finetune.utils.system.cpu_quota", lambda: None)
    all_at_once = threading.Barrier(40)
    decode = image_cache.decode
    monkeypatch.setattr(image_cache, "decode", lambda *args: (all_at_once.wait(20), decode(*args))[1])
    images = ImageCache(sorted(map(str, photos.glob("*/*")))[:40], (32, 32), None, None)
    assert sum(len(found) for found, _ in images.batches(np.arange(40), 4, "", in_background=True)) == 40


def test_uint8_travels_and_is_augmented_where_it_lands(photos):
    data = tiny_data(photos)
    watch = Watch(lambda _trainer, _model, batch: batch[0])
    trainer(max_epochs=1, limit_val_batches=0, callbacks=[watch]).fit(tiny_model(train_bn=True), data)
    sent, _ = next(iter(data.train_dataloader()))
    assert isinstance(sent, ImagesToAugment)
    assert sent.images.dtype == torch.uint8
    assert {images.dtype for images in watch.seen} == {torch.uint8}


@pytest.mark.parametrize("data", [{}, {"augment": "flip", "views": 2}])
def test_features_stay_on_a_device_that_has_room_and_give_the_same_model(data, photos, monkeypatch):
    models, sent = [], []
    for free in (0, 1e9):
        monkeypatch.setattr(devices, "free_bytes", lambda _device, free=free: free)
        models.append(tiny_model(head={"hidden": [8]}))
        datamodule = tiny_data(photos, **data)
        trainer().fit(models[-1], datamodule)
        sent.append(type(next(iter(datamodule.train_dataloader()))[0]))
    assert (sent, changed(models[0], models[1].state_dict())) == ([CachedBatch, OnDeviceRows], set())


def test_an_automatic_batch_size_fits_the_memory_and_leaves_enough_steps():
    def step(count):
        if count > 200:
            raise torch.OutOfMemoryError("CUDA out of memory")

    cuda = torch.device("cuda")
    assert [devices.automatic_batch_size(step, images, cuda) for images in (800, 4000, 10**6)] == [32, 64, 128]
    assert devices.automatic_batch_size(step, 10**6, torch.device("cpu")) == 32


class Greedy(OwnBackbone):
    def forward(self, x):
        if len(x) > 12:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(x)


def test_a_run_tries_its_batch_size_changes_nothing_by_that_and_records_it(photos, as_on_a_gpu):
    model = {"freeze": {"stages": [{"epoch": 1, "last_blocks": 1}]}}
    runs = []
    for size in ("auto", 8):
        torch.manual_seed(0)
        data = {"batch_size": size, "num_workers": 0}
        runs.append(finetune.fit(photos, backbone=Greedy(), model=model, data=data, trainer={"max_epochs": 2}))
    assert "batch_size: 8" in (runs[0].path / "config.yaml").read_text()
    assert len({(run.path / "model.safetensors").read_bytes() for run in runs}) == 1


def test_little_shared_memory_means_fewer_workers_and_a_hint(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: namedtuple("Usage", "free")(64e6))
    monkeypatch.setattr("finetune.utils.console._warned", set())
    assert [devices.workers_that_fit(8, 3 * 224 * 224 * size) for size in (4, 32, 256)] == [8, 1, 0]
    assert capsys.readouterr().err.count("--shm-size") == 1


@pytest.mark.parametrize(("capability", "precision"), [((9, 0), "bf16-mixed"), ((7, 5), "16-mixed")])
def test_a_cuda_card_gets_the_precision_that_it_is_fast_in(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: capability)
    left_alone = {"precision": None, "plugins": [], "benchmark": None, "deterministic": None}
    assert choose_device_defaults(torch.device("cuda"), left_alone) == {"precision": precision, "benchmark": True}
    assert not choose_device_defaults(torch.device("cuda"), left_alone | {"precision": 32, "deterministic": True})


@pytest.mark.slow
def test_compiled_blocks_train_the_same_and_leave_no_trace(photos, monkeypatch):
    graphs, real, models = [], torch.compile, []
    monkeypatch.setattr(
        torch, "compile", lambda work: real(work, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    for compiled in (False, True):
        models.append(tiny_model(freeze={"last_blocks": 2}, compile=compiled))
        trainer(max_epochs=1).fit(models[-1], tiny_data(photos))
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    assert graphs
    assert not any("forward" in vars(module) for module in models[1].modules())


on_a_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
WAYS = {
    "frozen": ["--data.batch_size=auto"],
    "cached blocks": ["--model.freeze.last_blocks=1", "--data.views=2"],
    "stages": ["--model.freeze.stages=[{epoch: 1, trainable: all}]", "--model.ema=0.9", "--data.mixup=0.2"],
    "lora": ["--model.backbone=test_vit", "--model.lora.targets=all", "--data.balance=weights"],
}


@pytest.mark.parametrize(
    ("accelerator", "way", "more"),
    [
        *(("cpu", way, ["--trainer.precision=bf16-mixed"]) for way in WAYS),
        *(pytest.param("auto", way, ["--data.num_workers=2"], marks=on_a_gpu) for way in WAYS),
        pytest.param("auto", "stages", ["--trainer.precision=16-mixed"], marks=on_a_gpu),
        pytest.param("auto", "stages", ["--model.compile=true"], marks=on_a_gpu),
        pytest.param("auto", "cached blocks", ["--trainer.strategy=ddp"], marks=on_a_gpu),
    ],
)
def test_a_run_in_mixed_precision_stops_resumes_and_predicts(
    accelerator, way, more, fit, cli, other_photos, monkeypatch
):
    flags = [*WAYS[way], *more, f"--trainer.accelerator={accelerator}", "--trainer.callbacks=[kit.Interrupt]"]
    monkeypatch.setenv("INTERRUPT", f"step 3 {signal.SIGTERM:d} 0")
    stopped = fit(*flags, "--data.test", other_photos, "--trainer.max_epochs=3")
    assert stopped.status == 143, stopped.err
    monkeypatch.delenv("INTERRUPT")
    done = cli("fit", "--resume=run")
    assert done.status == 0, done.err
    assert summary()["test"]["accuracy"] == 1.0
    assert (summary()["hardware"]["device"] == "cpu") == (accelerator == "cpu")
    assert cli("predict", "run", other_photos, "--output=out.csv").status == 0
    assert [row["label"] for row in rows("out.csv")] == [
        each.label for each in finetune.load("run").predict(other_photos)
    ]


@pytest.mark.parametrize("_", [pytest.param("cuda", marks=on_a_gpu)])
def test_an_ordinary_step_on_a_gpu_never_synchronises(_, tmp_path):
    def look(fitted, _model, _batch):
        torch.cuda.set_sync_debug_mode("error" if 2 <= fitted.global_step < 9 else "default")

    photos = make_photos(tmp_path / "many", each=40)
    options = {"max_epochs": 1, "callbacks": [watch := Watch(look)]}
    try:
        finetune.fit(photos, model=TINY | BUSY, data={"image_size": 64, "batch_size": 8}, trainer=options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(watch.seen) > 10
