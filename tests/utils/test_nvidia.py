"""A machine whose NVIDIA GPU torch cannot use."""

import os
import subprocess
from functools import partial

import pytest
import torch
from kit import summary

from finetune.utils import nvidia

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)."


@pytest.fixture
def machine(monkeypatch):
    """Set up a machine by the driver that `nvidia-smi` shows, and the CUDA version that torch was built for."""
    run = subprocess.run

    def fail_to_start():
        raise RuntimeError(TOO_OLD)

    def set_up(driver, built_for):
        def nvidia_smi(command, **options):
            if command[0] != "nvidia-smi":
                return run(command, **options)
            if driver is None:
                raise FileNotFoundError(command[0])
            return subprocess.CompletedProcess(command, 0, f"NVIDIA A100, {driver}\n" * 2)

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr("finetune.utils.console._warned", set())
        monkeypatch.setattr(subprocess, "run", nvidia_smi)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        if driver and built_for:
            # As in torch: the driver counts the GPU, and under Lightning's setting that count is all that is asked.
            monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
            monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
            monkeypatch.setattr(torch.cuda, "is_available", lambda: "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ)
            monkeypatch.setattr(torch.cuda, "_lazy_init", fail_to_start)

    return set_up


@pytest.mark.parametrize(
    ("driver", "built_for", "cause", "fix"),
    [
        ("535.104.05", "13.0", "driver 535.104.05, but torch was built for CUDA 13.0", "needs driver 580 or later"),
        ("580.65.06", None, "was built without CUDA", "Install a CUDA build"),
        ("580.65.06", "13.0", "found version 12020", "nvidia-smi"),
    ],
    ids=["old driver", "cpu build", "another failure"],
)
def test_auto_chooses_the_cpu_and_names_the_cause_and_the_fix(driver, built_for, cause, fix, machine, fit, cli, photos):
    predict = partial(cli, "predict", "run", photos)
    test = partial(cli, "test", "run", "--data.test", photos)
    for command in (fit, predict, test):
        machine(driver, built_for)
        result = command()
        assert result.status == 0, result.err
        (warning,) = [line for line in result.err.splitlines() if "GPU" in line]
        assert warning.startswith("warning: The GPU cannot be used")
        assert cause in warning
        assert fix in warning
    assert summary()["hardware"]["device"] == "cpu"


def test_asking_for_that_gpu_is_an_error_with_the_same_advice(machine, fit, cli, run, photos):
    machine("535.104.05", "13.0")
    for result in (fit("--trainer.accelerator=gpu"), cli("predict", run.path, photos, "--device=cuda")):
        assert result.status == 2
        assert "needs driver 580 or later" in result.err


def test_asking_for_the_cpu_works_without_a_warning(machine, fit):
    machine("535.104.05", "13.0")
    result = fit("--trainer.accelerator=cpu")
    assert result.status == 0, result.err
    assert "warning" not in result.err


def test_there_is_no_warning_without_a_gpu_or_with_one_that_is_hidden(machine, monkeypatch):
    machine(None, "13.0")
    assert nvidia.why_cuda_is_unusable() is None
    machine("535.104.05", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert nvidia.why_cuda_is_unusable() is None


@pytest.mark.parametrize(("capability", "is_usable"), [((7, 0), False), ((7, 5), True), ((12, 1), True)])
def test_a_gpu_that_the_build_has_no_kernels_for_is_not_used(capability, is_usable, machine, monkeypatch, capsys):
    machine("580.65.06", "13.0")
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: capability)
    assert nvidia.falls_back_to_cpu() != is_usable
    has_warned = "needs 7.5 or later" in capsys.readouterr().err
    assert has_warned != is_usable
