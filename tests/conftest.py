import json
import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from kit import TINY, make_photos
from pytorch_lightning.accelerators import MPSAccelerator
from simulated_cuda import simulated_cuda

import finetune
from finetune.cli.main import main
from finetune.utils import nvidia

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
# For `pytest --hypothesis-profile long`.
settings.register_profile("long", max_examples=4000, deadline=None, database=None)
settings.load_profile("quick")

# CUDA reads CUDA_VISIBLE_DEVICES once, when it starts, which must be before the card is hidden.
HAS_CUDA = nvidia.why_cuda_is_unusable() is None and torch.cuda.is_available()
HIDING = pytest.MonkeyPatch()


def hide_gpus():
    """Hide any real GPU, also from child processes. Most tests expect the CPU's exact numbers."""
    HIDING.setenv("CUDA_VISIBLE_DEVICES", "")
    HIDING.setattr(torch.cuda, "is_available", lambda: False)
    HIDING.setattr(torch.cuda, "device_count", lambda: 0)
    HIDING.setattr(torch.accelerator, "is_available", lambda: False)
    HIDING.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    HIDING.setattr(MPSAccelerator, "is_available", staticmethod(lambda: False))


def pytest_configure():
    torch.set_num_threads(1)  # miniature models are quicker so
    os.environ["OMP_NUM_THREADS"] = "1"  # child processes would otherwise fight over the cores
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would otherwise report to its makers


@pytest.fixture(scope="session", autouse=True)
def _cpu_by_default():
    """It comes before the fixtures of every scope, some of which train."""
    hide_gpus()
    yield
    HIDING.undo()


@pytest.fixture(autouse=True)
def _real_gpu_if_marked(request):
    if not (HAS_CUDA and request.node.get_closest_marker("gpu")):
        yield
        return
    HIDING.undo()
    yield
    hide_gpus()


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def cuda(request):
    """A CUDA device: the real one where there is one, else a simulated one. The test must be marked `gpu`."""
    assert request.node.get_closest_marker("gpu")
    if HAS_CUDA:
        yield
        return
    with pytest.MonkeyPatch.context() as patch, simulated_cuda():
        patch.delenv("CUDA_VISIBLE_DEVICES")
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes of 14 images. Shared, so never change it."""
    return make_photos(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def other_photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("data") / "other", each=5, seed=1)


@pytest.fixture(scope="session")
def run(tmp_path_factory, photos, other_photos):
    """A finished default run. Shared, so never change it."""
    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(folder / "cache"))
        return finetune.fit(photos, model=TINY, data={"test": other_photos, "image_size": 32}, out=folder / "run")


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def call(*args):
        capsys.readouterr()
        status = main([each if isinstance(each, str) else _text(each) for each in args])
        return Outcome(status, *capsys.readouterr())

    return call


def _text(value):
    return json.dumps(value) if isinstance(value, dict | list | bool) else str(value)


@pytest.fixture
def fit(cli, photos):
    """`finetune fit` on the miniature backbone, into ./run unless told otherwise."""
    base = {"data": {"train": str(photos), "image_size": 32}, "model": TINY, "out": "run"}
    return lambda *args: cli("fit", "--config", base, *args)
