"""Kill a fit at random moments, resume each, and compare the end with an unbroken run's, bit for bit.

    python benchmarks/faults.py --trials 50

The fit has loader workers, augmentation, dropout, EMA, two unfreezes and a cold cache, and saves within its epochs.
Each process is a fork of this one, which spares it the imports and nothing else.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from harness import cold_cache
from safetensors.torch import load_file

from finetune.cli.main import run
from finetune.runs import checkpointing, launch
from finetune.utils.shipped_files import shipped

CONFIG = {
    "data": {"image_size": 32, "batch_size": 32, "augment": "medium", "views": 2, "num_workers": 1},
    "model": {
        "backbone": "test_resnet",
        "pretrained": False,
        "freeze": {"stages": [{"epoch": 1, "last_blocks": 1}, {"epoch": 2, "trainable": "all"}]},
        "head": {"dropout": 0.1},
        "ema": 0.9,
    },
    "trainer": {"max_epochs": 3, "accelerator": "cpu"},
}


def start(scratch: Path, *args: str) -> multiprocessing.process.BaseProcess:
    def child() -> None:
        os.setsid()
        with (scratch / "log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        checkpointing.SECONDS_BETWEEN_SAVES = 0.2
        sys.argv = ["finetune", "fit", *args]
        run()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process


def begin(scratch: Path) -> multiprocessing.process.BaseProcess:
    """A run can be resumed from the moment that its folder has a config, so that is when this returns."""
    process = start(
        scratch, f"--config={json.dumps(CONFIG)}", f"--data.train={shipped('data')}", f"--out={scratch}/run"
    )
    while process.is_alive() and not (scratch / "run/config.yaml").exists():
        time.sleep(0.005)
    return process


def ending(run_folder: Path) -> dict[str, object]:
    last = torch.load(run_folder / "checkpoints/last.ckpt", weights_only=True)
    parts = {"average": last["state_dict"], "live": last["live_weights"]}
    parts["kept"] = load_file(run_folder / "model.safetensors")
    summary = json.loads((run_folder / "summary.json").read_text())
    tensors = {f"{part} {name}": each.numpy().tobytes() for part in parts for name, each in parts[part].items()}
    return tensors | {key: summary[key] for key in ("val", "test", "kept", "status")}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--trials", type=int, default=50)
    options.add_argument("--seed", type=int, default=0)
    args = options.parse_args()
    assert launch  # imported once, here
    torch.set_num_threads(1)
    with cold_cache() as scratch:
        process, started = begin(scratch), time.perf_counter()
        process.join()
        seconds, expected = time.perf_counter() - started, ending(scratch / "run")

    rng, identical, places = random.Random(args.seed), 0, Counter[str]()
    while places.total() < args.trials:
        number = (signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)[places.total() % 5]
        with cold_cache() as scratch:
            process = begin(scratch)
            process.join(moment := rng.uniform(0, seconds))
            if not process.is_alive():
                continue
            os.killpg(process.pid, number)
            process.join()
            resumed = start(scratch, f"--resume={scratch}/run")
            resumed.join()
            said = (scratch / "log").read_text()
            if "has finished already" in said:  # the signal came too late to interrupt anything
                continue
            is_same = (
                process.exitcode in (-9, 128 + number) and not resumed.exitcode and ending(scratch / "run") == expected
            )
            kinds = {", batch": "within an epoch", "Going on": "between epochs", "Finishing": "after the epochs"}
            places[next((kind for words, kind in kinds.items() if words in said), "before any checkpoint")] += 1
            identical += is_same
            if not is_same:
                print(f"{number.name} at {moment:.2f} s, exit {process.exitcode}, then:\n{said}", flush=True)
    print(f"{identical} of {args.trials} ended identical. They went on from: {dict(places)}")
    sys.exit(identical != args.trials)


if __name__ == "__main__":
    main()
