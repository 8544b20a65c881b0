"""Speed and memory, each as a ratio of two things measured side by side.

python benchmarks/speed.py ../shared floor help start memory throughput prefix large budget
"""

import json
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from harness import FINETUNE, PEERS_SCRIPT, RESNET, TASKS, cold_cache, epochs, fit, parser, timed, timed_in_turns
from PIL import Image

PEERS_RECIPE = Path(__file__).with_name("tuned.yaml")


def floor(yardstick: Path, _train: Path) -> None:
    """A first frozen fit, and a second with another head, against the imports plus one plain pass."""
    for task in TASKS:
        train = yardstick / "tasks" / task / "train"
        with cold_cache() as scratch:
            least = timed(sys.executable, Path(__file__).with_name("floor.py"), train).seconds
            first = fit(train, scratch / "first", RESNET).seconds
            second = fit(train, scratch / "second", RESNET, "--model.head.hidden=[256]").seconds
        print(f"{task}: floor {least:.1f} s, first run {first / least:.2f}x, second run {second / least:.2f}x")


def top_help(_yardstick: Path, _train: Path) -> None:
    print(f"finetune --help: {median(timed(FINETUNE, '--help').seconds for _ in range(9)):.3f} s")


def start(_yardstick: Path, train: Path) -> None:
    """Predicting one image with the default model, and a default fit with a warm cache, against importing torch."""
    with cold_cache() as scratch:
        fit(train, scratch / "run")
        predict_ratios, refit_ratios = [], []
        for number in range(3):
            least = timed(sys.executable, "-c", "import torch").seconds
            predict_ratios.append(timed(FINETUNE, "predict", scratch / "run", min(train.glob("*/*"))).seconds / least)
            refit_ratios.append(fit(train, scratch / f"refit{number}").seconds / least)
    print(f"importing torch: {least:.1f} s, predict {median(predict_ratios):.2f}x, refit {median(refit_ratios):.2f}x")


def memory(_yardstick: Path, train: Path) -> None:
    """Peak memory for 800 and 8,000 different images. They are small, since the features' width is the same."""
    photos, peaks = sorted(train.glob("*/*")), {}
    small = [Image.open(path).resize((96, 96)) for path in photos]
    for count in (800, 8000):
        with cold_cache() as scratch:
            for number in range(count):
                lap, at = divmod(number, len(photos))
                (folder := scratch / "train" / photos[at].parent.name).mkdir(parents=True, exist_ok=True)
                small[at].rotate(36 * lap).save(folder / f"{number}.jpg")
            peaks[count] = fit(scratch / "train", scratch / "run", RESNET, "--data.image_size=64").peak_mb
            width = sum(tap["width"] for tap in json.loads((scratch / "run/model.json").read_text())["taps"])
    grown, needed = peaks[8000] - peaks[800], 7200 * width * 4 / 1e6
    print(f"memory: {peaks[800]:.0f} MB grows by {grown:.0f} MB, {grown / needed:.2f}x the features' {needed:.0f} MB")


def throughput(_yardstick: Path, train: Path) -> None:
    """An epoch of the peer's own recipe, by the peer and by us, decoding included.

    What starting and ending cost each side is measured on one batch, and taken off.
    """
    photos, seconds = sorted(train.glob("*/*")), []
    counts = 32, len(photos) // 32 * 32  # whole batches, as the peer drops the rest
    for count in counts:
        with cold_cache() as scratch:
            for at in np.linspace(0, len(photos) - 1, count).astype(int):
                for split in ("train", "test") if at == 0 else ("train",):
                    (folder := scratch / split / photos[at].parent.name).mkdir(parents=True, exist_ok=True)
                    shutil.copy(photos[at], folder)
            peer = [sys.executable, PEERS_SCRIPT, "tuned", scratch, "--epochs=1"]
            ours = [FINETUNE, "fit", f"--config={PEERS_RECIPE}", "--trainer.max_epochs=1"]
            seconds.append(timed_in_turns(peer, [*ours, f"--data.train={scratch}/train", f"--out={scratch}/run"]))
    peer_rate, our_rate = (counts[1] - counts[0]) / np.subtract(seconds[1], seconds[0])
    print(f"throughput: the peer {peer_rate:.1f} images/s, ours {our_rate / peer_rate:.2f}x")
    print(f"one batch, with start and end: the peer {seconds[0][0]:.1f} s, ours {seconds[0][1]:.1f} s")


def prefix(_yardstick: Path, train: Path) -> None:
    """An epoch of ResNet-18's last stage, from stored activations and from images."""
    flags = [RESNET, "--model.freeze.last_blocks=2", "--model.head.solve=false", "--data.views=1", "--data.val=0"]
    rates = {}
    for cache in ("true", "false"):
        with cold_cache() as scratch:
            fit(train, scratch / "run", *flags, f"--model.cache={cache}", "--trainer.max_epochs=1")
            rates[cache] = float(epochs(scratch / "run")[-1]["images_per_second"])
    print(f"prefix cache: uncached {rates['false']:.1f} images/s, cached {rates['true'] / rates['false']:.2f}x")


def large(_yardstick: Path, train: Path) -> None:
    """finetune.yaml on the task's photos at 12 megapixels, against the photos as they are.

    Grain is added to the enlarged ones, so that they take as many bytes, and as long to decode, as a camera's.
    """
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3000, 4000), np.uint8)).convert("RGB")
    with cold_cache() as scratch:

        def enlarge(path: Path) -> int:
            (target := scratch / "large" / path.parent.name / path.name).parent.mkdir(parents=True, exist_ok=True)
            Image.blend(Image.open(path).resize(grain.size, Image.Resampling.NEAREST), grain, 0.06).save(
                target, quality=88
            )
            return target.stat().st_size

        with ThreadPoolExecutor(2) as pool:
            megabytes = median(pool.map(enlarge, train.glob("*/*"))) / 1e6
        usual = fit(train, scratch / "usual-run", "--config=finetune", RESNET).seconds
        ratio = fit(scratch / "large", scratch / "large-run", "--config=finetune", RESNET).seconds / usual
    print(f"large photos of {megabytes:.1f} MB: {ratio:.2f}x the {usual:.0f} s of the usual ones")


def budget(_yardstick: Path, train: Path) -> None:
    with cold_cache() as scratch:
        seconds = fit(train, scratch / "run", "--config=finetune", RESNET, "--time_budget=80s").seconds
    print(f"time budget of 80 s: took {seconds / 80:.2f}x")


MEASURES: dict[str, Callable[[Path, Path], None]] = {
    "help": top_help,
    **{each.__name__: each for each in (floor, start, memory, throughput, prefix, large, budget)},
}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("measures", nargs="+", choices=MEASURES)
    options.add_argument("--task", default="trash", help="the task for the measures that take one")
    args = options.parse_args()
    for name in args.measures:
        MEASURES[name](args.yardstick, args.yardstick / "tasks" / args.task / "train")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
