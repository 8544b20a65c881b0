"""Our linear probe against the ten-line script's, on tasks that are derived from each data set.

Both run DINOv2-small once for each image, with their own preprocessing, and every derived task reuses those features.

    python benchmarks/probe.py ../shared --features features/
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from harness import TASKS, parser
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import AutoImageProcessor

import finetune
from finetune.cache.images import ImageCache
from finetune.config.data import DataConfig
from finetune.data.dataset import ImageDataset
from finetune.data.decoding import decode
from finetune.data.preprocessing import median_aspect
from finetune.data.sources import Sources
from finetune.model import linear_probe
from finetune.model.cpu_arithmetic import detect_instructions
from finetune.model.engine import FP32, list_fast_engines
from finetune.model.head import Head

SPLITS = ("train", "test")
FEW_IMAGE_DRAWS = 10  # which few images are drawn matters more than the model does


def shrink(task: Path, side: int, target: Path) -> Path:
    """Copy a task with every image reduced to `side` pixels on its longer side."""
    for path in task.glob("*/*/*"):
        (folder := target / path.parent.relative_to(task)).mkdir(parents=True, exist_ok=True)
        image = Image.open(path).convert("RGB")
        image.thumbnail((side, side))
        image.save(folder / f"{path.stem}.png")
    return target


def extract(model: finetune.TransferLearningModel, files: dict[str, list[str]]) -> dict[str, Tensor]:
    """Return our features, from this CPU's fastest engine, and the script's, in bf16 if the CPU has it."""
    processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    size = model.freeze_plan.structure.automatic_size(model.feature_extractor, median_aspect(files["train"]), 1.0)
    engine = next(iter(list_fast_engines(model)), FP32).convert(model, size)
    features = {}
    for split, paths in files.items():
        ours, scripts = [], []
        for start in range(0, len(paths), 8):
            batch = paths[start : start + 8]
            pixels = torch.stack([decode(path, size) for path in batch])
            ours.append(engine.run(model, pixels, model.fc.taps).pooled.float())
            cropped = processor([Image.open(path).convert("RGB") for path in batch], return_tensors="pt")
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=detect_instructions().bf16):
                scripts.append(model.feature_extractor(cropped["pixel_values"])[:, 0].float())
        features[f"our {split}"] = torch.cat(ours)
        features[f"script {split}"] = torch.cat(scripts)
    return features


def find_groups(train: Path) -> dict[str, int]:
    """Return each file's group of duplicates and similar scenes, as a fit finds them."""
    sources = Sources(DataConfig(str(train)))
    dataset = ImageDataset.from_listings({"train": sources.listing("train")}, sources.classes, sources.task)
    images = ImageCache(dataset.images, (224, 224), None, None)
    dataset = dataset.split(images.problems, images.descriptors(), 0, 0)
    return dict(zip(dataset.images, dataset.groups.tolist(), strict=True))


def derive(labels: np.ndarray, truth: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each task's name, the training images that it keeps, and its training and test labels."""
    random = np.random.default_rng(0)
    everything = np.arange(len(labels))
    sizes = np.bincount(labels)
    count = len(sizes)
    has_many_classes = count > 20

    def keep(kept_sizes: list[int]) -> np.ndarray:
        return np.concatenate([random.permutation(everything[labels == c])[:n] for c, n in enumerate(kept_sizes)])

    yield "whole", everything, labels, truth
    few = [3 if has_many_classes else 6] * count
    yield "few images", keep(few), labels, truth
    if np.median(sizes) > 25:
        yield "25 a class", keep([25] * count), labels, truth
    merged = random.permutation(count) % (6 if has_many_classes else 2)
    yield "merged classes", everything, merged[labels], merged[truth]
    is_noisy = random.random(len(labels)) < 0.2
    yield "noisy labels", everything, np.where(is_noisy, random.integers(count, size=len(labels)), labels), truth
    fractions = 0.08 ** (random.permutation(count) / (count - 1))
    yield "imbalanced", keep([max(2, int(size)) for size in sizes * fractions]), labels, truth
    for _ in range(FEW_IMAGE_DRAWS - 1):
        yield "few images", keep(few), labels, truth


def predict_as_script(train: Tensor, labels: Tensor, test: Tensor) -> Tensor:
    """Fit the logistic regression of `peers.py probe`."""
    mean, std = train.mean(0), train.std(0)
    torch.manual_seed(0)
    head = torch.nn.Linear(train.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(head((train - mean) / std), labels, reduction="sum")
        loss = loss + head.weight.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(closure)
    return head((test - mean) / std).argmax(1)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--features", type=Path, required=True, help="a folder that keeps the features between runs")
    options.add_argument("--tasks", nargs="+", default=TASKS)
    options.add_argument("--side", type=int, help="first shrink the images to this many pixels on their longer side")
    args = options.parse_args()
    args.features.mkdir(exist_ok=True)
    model = finetune.TransferLearningModel(classes=2).eval()
    scores = []
    for name in args.tasks:
        task = (args.yardstick / "tasks" / name).absolute()
        if args.side:
            task = shrink(task, args.side, args.features.absolute() / f"{name}-{args.side}")
        files = {split: sorted(map(str, (task / split).glob("*/*"))) for split in SPLITS}
        stored = args.features / f"{task.name}.pt"
        if not stored.exists():
            torch.save(extract(model, files), stored)
        features = torch.load(stored)
        classes = sorted({Path(path).parent.name for path in files["train"]})
        encoded = [np.array([classes.index(Path(path).parent.name) for path in files[split]]) for split in SPLITS]
        group_of_file = find_groups(task / "train")
        groups = np.array([group_of_file[path] for path in files["train"]])

        draws = defaultdict(list)
        for variant, kept, labels, truth in derive(*encoded):
            head = Head(finetune.HeadSettings(), model.fc.taps, int(labels.max()) + 1, standardized=True).eval()
            data = linear_probe.ProbeData(features["our train"].__getitem__, labels, groups, kept)
            linear_probe.fit_probe(head, data, seed=0)
            ours = head(features["our test"]).argmax(1)
            script = predict_as_script(
                features["script train"][kept], torch.tensor(labels[kept]), features["script test"]
            )
            draws[variant].append([float((predicted.numpy() == truth).mean()) for predicted in (ours, script)])
        for variant, pairs in draws.items():
            scores.append(np.mean(pairs, axis=0).tolist())
            print(f"{task.name}, {variant}: ours {scores[-1][0]:.1%}, the script {scores[-1][1]:.1%}", flush=True)
    our_mean, script_mean = map(mean, zip(*scores, strict=True))
    print(f"mean of {len(scores)}: ours {our_mean:.1%}, the script {script_mean:.1%}")


if __name__ == "__main__":
    main()
