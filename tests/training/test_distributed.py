"""Two gloo ranks, as real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from kit import TINY, ending, flat_scores, rows, summary, tiny_model
from torch import nn

from finetune.training.callbacks import ddp
from finetune.training.samplers import TrainBatchSampler, evaluation_batches
from finetune.utils import distributed, launcher

# 35 training images make batches of 16, 16 and 3, and the 7 to validate do not divide evenly either.
CONFIG = {
    "data": {"image_size": 32, "val": 0.16, "augment": "medium", "views": 2, "balance": "sampling"},
    "model": {
        **TINY,
        "freeze": {"stages": [{"epoch": 1, "last_blocks": 1}, {"epoch": 2, "trainable": "all"}], "bn_stats": True},
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.002, "momentum": 0.9}},
        "ema": 0.9,
    },
    "trainer": {"max_epochs": 3, "accelerator": "cpu", "callbacks": [{"class_path": "kit.Interrupt"}]},
}


@pytest.fixture
def args(photos, other_photos):
    return ["fit", f"--config={json.dumps(CONFIG)}", f"--data.train={photos}", f"--data.test={other_photos}"]


@pytest.fixture(autouse=True)
def _children_find_the_kit(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def two(*args, **env):
    command = [sys.executable, "-m", "finetune", *args]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=180, check=False)


def torchrun(*args):
    return [sys.executable, "-m", "torch.distributed.run", *map(str, args)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_equal_to_one_process(cli, args):
    assert cli(*args, "--data.batch_size=16", "--out=alone").status == 0
    own, alone = ending("run"), ending("alone")
    for name in (name for name in own if not name.startswith("kept")):
        torch.testing.assert_close(
            own[name], alone[name], atol=2e-4, rtol=2e-3, msg=lambda text, name=name: name + text
        )
    assert own["live feature_extractor.conv1.0.weight"].ne(tiny_model().feature_extractor.conv1[0].weight).any()
    for split, count in (("val", 7), ("test", 15)):
        assert summary()[split]["images"] == count
        assert flat_scores(split) == pytest.approx(flat_scores(split, "alone"), abs=1e-3)
    assert rows("run/images.csv") == rows("alone/images.csv")
    for own_row, alone_row in zip(rows("run/metrics.csv")[1:], rows("alone/metrics.csv")[1:], strict=True):
        assert float(own_row["train_loss"]) == pytest.approx(float(alone_row["train_loss"]), rel=1e-2, abs=1e-5)
    torch.testing.assert_close(torch.load("weights0.pt"), torch.load("weights1.pt"), atol=0, rtol=0)


@pytest.mark.slow
def test_two_ranks_stop_together_resume_and_equal_one_process(cli, args):
    stopped = two(*args, "--trainer.devices=2", "--data.batch_size=8", "--out=run", INTERRUPT="step 4 15 1")
    assert (stopped.returncode, "Traceback" in stopped.stderr) == (143, False), stopped.stderr
    died = two("fit", "--resume=run", INTERRUPT="step 4 9 0")
    assert (died.returncode, "killed by SIGKILL" in died.stderr) == (1, True), died.stderr
    assert "Going on from epoch 1, batch 1" in died.stderr
    done = two("fit", "--resume=run", WEIGHTS="weights", SLURM_NTASKS="1", SLURM_PROCID="0", SLURM_JOB_NAME="job")
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("Saved in"), done.stderr.count("Keeping"), "Warning" in done.stderr) == (1, 1, False)
    assert summary()["hardware"]["processes"] == 2
    assert_equal_to_one_process(cli, args)


@pytest.mark.slow
def test_two_torchrun_nodes_with_caches_of_their_own_and_then_predict(cli, args, photos, tmp_path):
    port = free_port()
    nodes = []
    try:
        for node in range(2):
            command = torchrun("--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}")
            command += ["-m", "finetune", *args, "--data.batch_size=8", "--out=run"]
            env = os.environ | {"FINETUNE_CACHE": str(tmp_path / f"cache{node}"), "WEIGHTS": "weights"}
            nodes.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
        printed = [node.communicate(timeout=180)[0] for node in nodes]
    finally:
        for node in nodes:
            node.send_signal(signal.SIGTERM)
    assert ([node.returncode for node in nodes], ["Saved in" in each for each in printed]) == ([0, 0], [True, False])
    # The last bits of a feature depend on the batch size, and training amplifies them. So both sides cache at 8.
    assert cli(*args, "--data.batch_size=8", "--report=false", "--out=caching").status == 0
    assert_equal_to_one_process(cli, args)

    Path("bad.jpg").touch()
    predict = ["predict", "run", "bad.jpg", str(photos), "--batch_size=1"]
    command = torchrun("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "-m", "finetune")
    subprocess.run([*command, *predict, "--output=shared.csv"], check=True, timeout=180)
    cli(*predict, "--output=alone.csv")
    assert rows("shared.csv") == rows("alone.csv")


INT8_EVERYWHERE = """
from finetune.analysis import backbone_ranking
from finetune.cli.main import run
from finetune.model import cpu_arithmetic, engine
engine.detect_instructions = lambda: cpu_arithmetic.Instructions(int8_input_bits=7)
backbone_ranking.CANDIDATES = ["test_vit", "test_vit2"]
run()
"""


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="this CPU has no AVX2")
@pytest.mark.slow
def test_two_ranks_agree_on_the_backbone_and_the_engine_of_best(photos):
    Path("script.py").write_text(INT8_EVERYWHERE)
    command = torchrun("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "script.py")
    command += ["fit", str(photos), "--out=run", "--config=best", "--keep=last", "--report=false"]
    command += ["--model.engine=int8", "--model.pretrained=false", "--model.freeze.last_blocks=1"]
    command += ["--data.image_size=64", "--trainer.accelerator=cpu", "--trainer.callbacks+=kit.Interrupt"]
    env = os.environ | {"WEIGHTS": "weights"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180, check=False)
    assert done.returncode == 0, done.stderr
    assert summary()["hardware"]["processes"] == 2
    assert summary()["backbone"].startswith("test_vit")
    assert summary()["engine"].startswith("int8")
    assert summary()["kept"].startswith("epoch 1")
    torch.testing.assert_close(torch.load("weights0.pt"), torch.load("weights1.pt"), atol=0, rtol=0)


LEAVING = """
import atexit, pathlib, time, torch
from finetune.utils import distributed
def gloo_threads():
    return sum("gloo" in each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm"))
atexit.register(lambda: print(gloo_threads()))
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
distributed.use_process_group(True)
while gloo_threads() < 4:  # they name themselves once they run
    time.sleep(0.01)
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_no_gloo_thread_is_left_to_abort_a_rank_while_python_shuts_down():
    done = subprocess.run([sys.executable, "-c", LEAVING], capture_output=True, text=True, timeout=60, check=True)
    assert (done.stdout, done.stderr) == ("0\n", "")


STOCK = """
import os, sys, torch, finetune, kit
kit.OwnBackbone.images_seen = 0
model = kit.tiny_model(kit.OwnBackbone())
before, fitted = kit.OwnBackbone.images_seen, kit.trainer(devices=2, strategy="ddp", max_epochs=1)
fitted.fit(model, kit.tiny_data(sys.argv[1], batch_size=3))
seen = kit.OwnBackbone.images_seen - before

model = kit.tiny_model("test_vit", freeze={"trainable": "all"})
fitted = kit.trainer(devices=2, strategy="ddp", max_epochs=1)
torch.manual_seed(0)
fitted.fit(model, kit.own_loader(), kit.own_loader(count=5))
result = seen, model.scores["val"]["images"], model.fc.last_linear.weight.sum().item()
print(*result, file=open(f"result{fitted.global_rank}", "w"), flush=True)
"""


def test_a_stock_trainer_shares_the_features_and_counts_each_image_once(photos):
    Path("script.py").write_text(STOCK)
    subprocess.run([sys.executable, "script.py", photos], check=True, timeout=180)
    results = [Path(f"result{rank}").read_text().split() for rank in range(2)]
    assert results[0] == results[1]
    assert (21 <= int(results[0][0]) < 30, results[0][1]) == (True, "5")


@pytest.mark.parametrize(("images", "count", "size"), [(35, 2, 8), (18, 4, 4), (5, 3, 2), (2, 4, 8)])
def test_the_ranks_batches_add_up_to_one_processs(images, count, size, monkeypatch):
    whole, shares, scored = list(TrainBatchSampler(np.arange(images), size * count, 0, 0)), [], []
    monkeypatch.setattr(distributed, "world_size", lambda: count)
    for rank in range(count):
        monkeypatch.setattr(distributed, "rank", lambda rank=rank: rank)
        jobs = TrainBatchSampler(np.arange(images), size, 0, 0)
        shares.append([(job.indices, jobs.batch_share(at)[0]) for at, job in enumerate(jobs)])
        jobs, own = evaluation_batches(np.arange(images), size)
        scored += np.concatenate([job.indices for job in jobs])[:own].tolist()
        assert len(jobs) == -(-images // (size * count))
    assert sorted(scored) == list(range(images))
    for job, parts in zip(whole, zip(*shares, strict=True), strict=True):
        assert sum(share * positions.mean() for positions, share in parts) == pytest.approx(job.indices.mean())


def test_sync_batchnorm_keeps_the_activation_inside_timms_norms():
    net, images = timm.create_model("test_efficientnet").eval(), torch.randn(2, 3, 32, 32)
    before = net(images)
    converted = ddp._TimmSyncBatchNorm().apply(net)
    assert any(isinstance(module, nn.SyncBatchNorm) for module in converted.modules())
    torch.testing.assert_close(converted(images), before)


def test_slurm_and_torchrun_are_recognised(monkeypatch):
    assert launcher.launch() is None
    slurm = {"STEP_NUM_TASKS": 8, "NTASKS": 8, "NNODES": 2, "PROCID": 5, "LOCALID": 1}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (launcher.launch(), launcher.is_main_process()) == (launcher.Launch(5, 1, 2, 4), False)
