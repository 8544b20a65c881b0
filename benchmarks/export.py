"""What the exported forms of the default model and of a fine-tuned ResNet-18 cost and gain.

int8       size, speed and test accuracy against the fp32 file, as `finetune export` prints them
hub        the test accuracy of the Hub's layout on trash, as `finetune export` prints it
speed      the int8 file's speed against the fp32 file's, on trash's photos at their own size
openvino   whether each ONNX form gives the same labels in OpenVINO as in ONNX Runtime, on trash
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from harness import FINETUNE, RESNET, TASKS, draw_subset, fit, run_measures, timed
from PIL import Image

from finetune.inference.onnx_model import open_session

MODELS = {"default": [], "r18": ["--config=finetune", RESNET, "--keep=last"]}
ROWS = ("size", "latency", "agreement", "On ", "Weights", "This backbone")
INT8 = ("--quantize=int8",)
FIXED = ("--fixed_size",)
COMPARED_IMAGES = 100
IMAGES_PER_TURN = 10


def fit_runs(tasks: Path, folder: Path, names: tuple[str, ...] = TASKS) -> Iterator[Path]:
    """Yield a run of each model on each task. Runs that `--keep` has kept are used again."""
    for model, flags in MODELS.items():
        for task in names:
            run = folder / f"{model}-{task}"
            if not (run / "model.json").is_file():
                fit(tasks / task / "train", run, f"--data.test={tasks / task / 'test'}", *flags)
            yield run


def print_exports(runs: Iterator[Path], *flags: str) -> None:
    for run in runs:
        done = timed(FINETUNE, "export", run, "--max_drop=0.5", *flags)
        print(f"{run.name}, exported in {done.seconds:.0f} s")
        for line in done.output.splitlines():
            if line.startswith(ROWS):
                print(f"  {line}", flush=True)


def int8(tasks: Path, folder: Path) -> None:
    print_exports(fit_runs(tasks, folder), *INT8)


def hub(tasks: Path, folder: Path) -> None:
    print_exports(fit_runs(tasks, folder, ("trash",)), "--format=hub")


def export_form(tasks: Path, run: Path, flags: tuple[str, ...]) -> Path:
    """Export a run on trash, with a quick check on its smallest class. Files that `--keep` has kept are used again."""
    file = run.with_name(f"{run.name}{''.join(flags)}.compared.onnx")
    if not file.is_file():
        timed(FINETUNE, "export", run, f"--output={file}", f"--images={tasks / 'trash/train/trash'}", *flags)
    return file


def read_photos(tasks: Path, size: tuple[int, int] | None = None) -> list[np.ndarray]:
    """Return some of trash's test photos as batches of one, at their own size unless a height and width are given."""
    images = [Image.open(path).convert("RGB") for path in draw_subset(tasks / "trash/test", COMPARED_IMAGES, seed=0)]
    if size:
        images = [image.resize(size[::-1], Image.Resampling.BILINEAR) for image in images]
    return [np.asarray(image)[None] for image in images]


def speed(tasks: Path, folder: Path) -> None:
    batches = read_photos(tasks)
    for run in fit_runs(tasks, folder, ("trash",)):
        files = [export_form(tasks, run, flags) for flags in ((), INT8)]
        for threads in (2, 1):
            torch.set_num_threads(threads)
            sessions = [open_session(file) for file in files]
            seconds = [0.0, 0.0]
            for start in range(0, len(batches), IMAGES_PER_TURN):
                for index, session in enumerate(sessions):
                    started = time.perf_counter()
                    for batch in batches[start : start + IMAGES_PER_TURN]:
                        session.run(None, {"image": batch})
                    seconds[index] += time.perf_counter() - started
            fp32, quantized = (1000 * total / len(batches) for total in seconds)
            print(f"{run.name}, {threads} threads: {fp32:.1f} and {quantized:.1f} ms, ratio {fp32 / quantized:.2f}")


def openvino(tasks: Path, folder: Path) -> None:
    sys.modules["openvino_telemetry"] = None  # importing OpenVINO would report to its makers
    from openvino import Core

    for run in fit_runs(tasks, folder, ("trash",)):
        for flags in ((), FIXED, INT8, INT8 + FIXED):
            file = export_form(tasks, run, flags)
            session = open_session(file)
            compiled = Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
            size = json.loads(session.get_modelmeta().custom_metadata_map["image_size"])
            batches = read_photos(tasks, size if "--fixed_size" in flags else None)
            expected = np.concatenate([session.run(None, {"image": batch})[0] for batch in batches])
            actual = np.concatenate([compiled(batch)[0] for batch in batches])
            same_count = (expected.argmax(axis=1) == actual.argmax(axis=1)).sum()
            gap = np.abs(expected - actual).max()
            print(f"{run.name} {' '.join(flags)}: {same_count} of {len(batches)} labels, gap {gap:.2g}", flush=True)


if __name__ == "__main__":
    run_measures(__doc__, {"int8": int8, "hub": hub, "speed": speed, "openvino": openvino})
