"""Images per second in a full fine-tune: ours, a plain PyTorch loop on the same files, and the model alone.

    python benchmarks/gpu.py

It needs no network, and makes its own JPEGs. Each figure leaves out a first epoch, in which kernels are chosen and our
images are decoded into the cache; the whole run's rate is shown too. Without a GPU it runs on the CPU, as a check of
the script: add --images 128 --size 64 --batch_size 16 --backbone resnet10t.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from harness import cold_cache, epochs
from PIL import Image
from torchvision import datasets, transforms

import finetune
from finetune.utils.system import usable_cores

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CLASSES, EPOCHS = 10, 3


def make_photos(folder: Path, count: int) -> None:
    def make(number: int) -> None:
        pixels = np.random.default_rng(number).integers(256, size=(48, 64, 3), dtype=np.uint8)
        (folder / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((640, 480)).save(folder / f"{number % CLASSES}/{number}.jpg", quality=88)

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(make, range(count)))


def rate(backbone: str, batches: Callable[[], Iterable[tuple[torch.Tensor, torch.Tensor]]]) -> float:
    """The loop gets every setting of ours that is one line: mixed precision, channels-last and a fused optimizer."""
    model = timm.create_model(backbone, num_classes=CLASSES).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for epoch in range(EPOCHS):
        if epoch == 1:
            started, count = time.perf_counter(), 0
        for images, labels in batches():
            images = images.to(DEVICE, non_blocking=True, memory_format=torch.channels_last)
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(images), labels.to(DEVICE, non_blocking=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            count = count + len(labels) if epoch else 0
        loss.item()
    return count / (time.perf_counter() - started)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--backbone", default="resnet50")
    options.add_argument("--images", type=int, default=20480)
    options.add_argument("--size", type=int, default=224)
    options.add_argument("--batch_size", type=int, default=128)
    args = options.parse_args()
    torch.backends.cudnn.benchmark = True
    with cold_cache() as scratch:
        make_photos(scratch / "photos", args.images)
        batch = torch.randn(args.batch_size, 3, args.size, args.size), torch.randint(CLASSES, (args.batch_size,))
        resident = batch[0].to(DEVICE, memory_format=torch.channels_last), batch[1].to(DEVICE)
        alone = rate(args.backbone, lambda: [resident] * min(50, args.images // args.batch_size))

        steps = [transforms.RandomResizedCrop(args.size, (0.5, 1)), transforms.RandomHorizontalFlip()]
        steps += [transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.225] * 3)]
        files = datasets.ImageFolder(scratch / "photos", transforms.Compose(steps))
        workers = {
            "num_workers": min(usable_cores(), 8),
            "persistent_workers": True,
            "pin_memory": DEVICE.type == "cuda",
        }
        loader = torch.utils.data.DataLoader(files, args.batch_size, shuffle=True, **workers)
        plain = rate(args.backbone, loader.__iter__)
        del loader

        run = finetune.fit(
            scratch / "photos",
            data={"val": 0, "image_size": args.size, "batch_size": args.batch_size, "augment": "light"},
            model={
                "backbone": args.backbone,
                "pretrained": False,
                "freeze": {"trainable": "all"},
                "head": {"solve": False},
            },
            trainer={"max_epochs": EPOCHS, "accelerator": DEVICE.type},
            report=False,
            out=scratch / "run",
        )
        ours = float(np.mean([float(row["images_per_second"]) for row in epochs(run.path)[1:]]))
    print(f"{run.summary['hardware']['device']}, {args.backbone} at {args.size} px, batches of {args.batch_size}")
    print(f"ours {ours:,.0f} images/s ({EPOCHS * args.images / run.summary['seconds']:,.0f} over the whole run)")
    print(f"{ours / plain:.2f}x a plain loop's {plain:,.0f}, {ours / alone:.2f}x the model's own {alone:,.0f}")


if __name__ == "__main__":
    main()
