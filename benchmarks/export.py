"""What the exported forms of the default model and of a fine-tuned ResNet-18 cost and gain.

int8       size, speed and test accuracy against the fp32 file, as `finetune export` prints them
hub        the test accuracy of the Hub's layout, as `finetune export` prints it
openvino   whether each ONNX form gives the same labels in OpenVINO as in ONNX Runtime, on trash
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import FINETUNE, RESNET, TASKS, draw_subset, fit, run_measures, timed
from PIL import Image

MODELS = {"default": [], "r18": ["--config=finetune", RESNET, "--keep=last"]}
ROWS = ("size", "latency", "agreement", "On ", "Weights", "This backbone")
COMPARED_IMAGES = 200


def fit_runs(tasks: Path, folder: Path, names: tuple[str, ...] = TASKS) -> Iterator[Path]:
    """Yield a run of each model on each task. Runs that `--keep` has kept are used again."""
    for model, flags in MODELS.items():
        for task in names:
            run = folder / f"{model}-{task}"
            if not (run / "model.json").is_file():
                fit(tasks / task / "train", run, f"--data.test={tasks / task / 'test'}", *flags)
            yield run


def print_exports(tasks: Path, folder: Path, *flags: str) -> None:
    for run in fit_runs(tasks, folder):
        done = timed(FINETUNE, "export", run, "--max_drop=0.5", *flags)
        print(f"{run.name}, exported in {done.seconds:.0f} s")
        for line in done.output.splitlines():
            if line.startswith(ROWS):
                print(f"  {line}", flush=True)


def int8(tasks: Path, folder: Path) -> None:
    print_exports(tasks, folder, "--quantize=int8")


def hub(tasks: Path, folder: Path) -> None:
    print_exports(tasks, folder, "--format=hub")


def openvino(tasks: Path, folder: Path) -> None:
    # Both runtimes would otherwise report to their makers.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None
    import onnxruntime
    from openvino import Core

    paths = list(draw_subset(tasks / "trash/test", COMPARED_IMAGES, seed=0))
    for run in fit_runs(tasks, folder, ("trash",)):
        for flags in ([], ["--fixed_size"], ["--quantize=int8"], ["--quantize=int8", "--fixed_size"]):
            file = folder / "compared.onnx"
            timed(FINETUNE, "export", run, f"--output={file}", f"--images={paths[0].parent.parent / 'trash'}", *flags)
            session = onnxruntime.InferenceSession(file)
            compiled = Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
            height, width = json.loads(session.get_modelmeta().custom_metadata_map["image_size"])
            images = [Image.open(path).convert("RGB") for path in paths]
            if "--fixed_size" in flags:
                images = [image.resize((width, height), Image.Resampling.BILINEAR) for image in images]
            batches = [np.asarray(image)[None] for image in images]
            expected = np.concatenate([session.run(None, {"image": batch})[0] for batch in batches])
            actual = np.concatenate([compiled(batch)[0] for batch in batches])
            same_count = (expected.argmax(axis=1) == actual.argmax(axis=1)).sum()
            gap = np.abs(expected - actual).max()
            print(f"{run.name} {' '.join(flags)}: {same_count} of {len(paths)} labels, gap {gap:.2g}", flush=True)


if __name__ == "__main__":
    run_measures(__doc__, {"int8": int8, "hub": hub, "openvino": openvino})
