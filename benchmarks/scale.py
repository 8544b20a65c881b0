"""How time and memory grow with the data. It makes its own files, and needs no yardstick.

python benchmarks/scale.py rows files readers audit duplicates solver predict
"""

import argparse
import json
import os
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
from harness import FINETUNE, timed
from PIL import Image

LIST_ONLY = (
    "import sys; from finetune.data.sources import Sources; from finetune.config.data import DataConfig;"
    "s = Sources(DataConfig(sys.argv[1], 0));"
    "print(len(s.listing('train').images), len(s.classes))"
)


def _listed(source: Path, count: int, what: str) -> float:
    done = timed(sys.executable, "-c", LIST_ONLY, source)
    assert done.output.split() == [str(count), "100"], done.output
    print(f"{count:,} {what}: {done.seconds:.1f} s and {done.peak_mb:.0f} MB, imports included")
    return done.seconds


def _empty_files(paths: list[str], scratch: Path) -> None:
    """Listing opens no file, so links to an empty one will do."""
    for at, path in enumerate(paths):
        if at % 50_000 == 0:  # a file can have only so many names
            (source := scratch / f".source-{len(paths)}-{at}").touch()
        os.link(source, path)


def rows(scratch: Path) -> None:
    """A table of bare ids, each with its own file in a folder beside it."""
    for count in (100_000, 1_000_000):
        (images := scratch / str(count) / "images").mkdir(parents=True)
        _empty_files([f"{images}/photo_{at:07}.jpg" for at in range(count)], scratch)
        lines = (f"photo_{at:07},class {at % 100}\n" for at in range(count))
        (table := images.parent / "labels.csv").write_text("id,label\n" + "".join(lines))
        _listed(table, count, "rows")


def files(scratch: Path) -> None:
    for count in (10_000, 100_000):
        for label in range(100):
            (scratch / f"{count}/{label}").mkdir(parents=True)
        _empty_files([f"{scratch}/{count}/{at % 100}/{at}.jpg" for at in range(count)], scratch)
        _listed(scratch / str(count), count, "files")


LIST_TIMED = """
import sys, time, tracemalloc, pyarrow.parquet
from finetune.config.data import DataConfig
from finetune.data import archives
from finetune.data.sources import Sources

source, pattern = sys.argv[1], sys.argv[2] or None
if source.endswith("#object"):
    import datasets
    source = datasets.Dataset(pyarrow.parquet.read_table(source.removesuffix("#object")))

def count_images():
    return len(Sources(DataConfig(source, 0, label_pattern=pattern)).listing("train").images)

started = time.perf_counter()
count = count_images()
seconds = time.perf_counter() - started
archives._load_archive.cache_clear()
tracemalloc.start()
count_images()
print(count, seconds, tracemalloc.get_traced_memory()[1] / 1e6)
"""


def _write_layouts(root: Path, count: int) -> dict[str, str]:
    """Write one set of empty images with their labels in every format. Return the source for each reader."""
    import pyarrow
    import pyarrow.parquet

    labels = [f"c{index % 100}" for index in range(count)]
    names = [f"{label}_{index}.jpg" for index, label in enumerate(labels)]
    pairs = list(zip(names, labels, strict=True))
    (root / "images").mkdir(parents=True)
    for label in set(labels):
        (root / "classes" / label).mkdir(parents=True)
    paths = [f"{root}/images/{name}" for name in names] + [f"{root}/classes/{label}/{name}" for name, label in pairs]
    _empty_files(paths, root)

    tasks = []
    for name, label in pairs:
        result = {"from_name": "choice", "value": {"choices": [label]}}
        tasks.append({"data": {"image": f"/data/upload/1/0a1b2c3d-{name}"}, "annotations": [{"result": [result]}]})
    coco = {
        "images": [{"id": name, "file_name": name} for name in names],
        "annotations": [{"image_id": name, "category_id": label, "bbox": [0, 0, 9, 9]} for name, label in pairs],
        "categories": [{"id": label, "name": label} for label in set(labels)],
    }
    elements = "".join(f'<image name="{name}"><tag label="{label}"/></image>' for name, label in pairs)
    one_hot = [",".join("01"[column == row] for column in range(10)) for row in range(10)]
    marks = "".join(f"{name},{one_hot[index % 10]}\n" for index, name in enumerate(names))
    texts = {
        "imagefolder": ("images/metadata.csv", "file_name,label\n" + "\n".join(map(",".join, pairs))),
        "roboflow": ("images/_classes.csv", "filename,a,b,c,d,e,f,g,h,i,j\n" + marks),
        "label_studio": ("export.json", json.dumps(tasks)),
        "coco": ("coco.json", json.dumps(coco)),
        "cvat": ("annotations.xml", f"<annotations>{elements}</annotations>"),
        "lists": ("train.txt", "\n".join(f"classes/{label}/{name}" for name, label in pairs)),
    }
    sources = {}
    for reader, (name, text) in texts.items():
        (root / name).write_text(text)
        sources[reader] = str(root / name)
    (root / "kaggle").mkdir()
    (root / "kaggle/images").symlink_to(root / "classes")
    (root / "kaggle/train.csv").write_text("id,label\n" + "\n".join(map(",".join, pairs)))

    table = pyarrow.table({"image": [{"bytes": b"x", "path": name} for name in names], "label": labels})
    features = {"image": {"_type": "Image"}, "label": {"dtype": "string", "_type": "Value"}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, root / "train.parquet", row_group_size=100)
    with zipfile.ZipFile(root / "classes.zip", "w") as archive:
        for name, label in pairs:
            archive.writestr(f"{label}/{name}", b"x")
    others = {"kaggle": "kaggle", "parquet": "train.parquet", "datasets": "train.parquet#object"}
    others |= {"zip": "classes.zip", "file_names": "images"}
    return sources | {reader: str(root / name) for reader, name in others.items()}


def readers(scratch: Path) -> None:
    """Listing with each reader, without the imports. Memory is the peak of what Python allocates for it."""
    counts = (10_000, 100_000)
    layouts = [_write_layouts(scratch / str(count) / "set", count) for count in counts]
    for reader in layouts[0]:
        pattern = r"^(c\d+)_" if reader == "file_names" else ""
        results = []
        for count, sources in zip(counts, layouts, strict=True):
            listed, seconds, megabytes = timed(
                sys.executable, "-c", LIST_TIMED, sources[reader], pattern
            ).output.split()
            assert int(listed) == count, reader
            results.append((float(seconds), float(megabytes)))
        (small_seconds, small_mb), (seconds_taken, mb) = results
        ratios = f"{seconds_taken / small_seconds:.1f}x and {mb / small_mb:.1f}x those of 10,000"
        print(f"{reader}: 100,000 images take {seconds_taken:.1f} s and {mb:.0f} MB, {ratios}", flush=True)


def audit(scratch: Path) -> None:
    """The whole of `finetune check`, on small JPEGs."""
    rng, seconds = np.random.default_rng(0), []
    for count in (20, 2_000, 20_000):
        for at in range(count):
            (folder := scratch / f"{count}/{at % 5}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((64, 64)).save(
                folder / f"{at}.jpg"
            )
        seconds.append(timed(FINETUNE, "check", scratch / str(count)).seconds)
    start, small, large = seconds
    ratio = (large - start) / (small - start)
    print(f"check: 20,000 images take {large - start:.1f} s beyond its start, {ratio:.1f}x 2,000")


def duplicates(_scratch: Path) -> None:
    """The search alone, on thumbnails of which every hundredth is a noisy copy of the one before."""
    from finetune.data.duplicates import THUMBNAIL_BYTES, duplicate_groups

    rng, seconds = np.random.default_rng(0), []
    for count in (100_000, 1_000_000):
        thumbnails = rng.integers(8, 248, (count, THUMBNAIL_BYTES), dtype=np.uint8)
        thumbnails[1::100] = thumbnails[::100] + rng.integers(-6, 7, (count // 100, THUMBNAIL_BYTES))
        started = time.perf_counter()
        groups = duplicate_groups(rng.permutation(count), thumbnails.__getitem__)
        seconds.append(time.perf_counter() - started)
        found, sets = (groups[1::100] == groups[::100]).mean(), count - len(np.unique(groups))
        print(
            f"duplicates among {count:,}: {seconds[-1]:.1f} s, {found:.1%} of the copies found, {sets:,} joined in all"
        )
    print(f"ten times the images take {seconds[1] / seconds[0]:.1f}x the time")


SOLVE = """
import sys, numpy as np, torch
from pathlib import Path
from finetune import HeadSettings
from finetune.cache.store import Store
from finetune.model import linear_probe
from finetune.model.head import Head
from finetune.model.pooling import Tap

count, width = int(sys.argv[1]), 768
positions, means = np.arange(count), 0.15 * torch.randn(100, width)
make = lambda missing: ((at, (means[at % 100] + torch.randn(len(at), width)).numpy().view(np.uint8))
                        for at in np.array_split(missing, count // 1000))
keys = np.frombuffer(np.random.default_rng(0).bytes(16 * count), "S16")
rows = Store(Path(sys.argv[2]), float("inf")).fill(count, keys, 4 * width, make)
head = Head(HeadSettings(), [Tap("", "vector", "auto", width)], 100, True)
features = lambda at: torch.from_numpy(rows[at].view(np.float32))
linear_probe.fit_probe(head, linear_probe.ProbeData(features, positions % 100, positions, positions), 0)
predicted = head(means.repeat(20, 1) + torch.randn(2000, width)).argmax(1)
print(float((predicted == torch.arange(2000) % 100).float().mean()))
"""


def solver(scratch: Path) -> None:
    """Storing feature rows, and solving a head of 100 classes from them."""
    for count in (100_000, 1_000_000):
        done = timed(sys.executable, "-c", SOLVE, count, scratch)
        size, accuracy = count * 768 * 4 / 1e6, float(done.output)
        print(f"{count:,} rows, {size:,.0f} MB: {done.seconds:.0f} s, {done.peak_mb:.0f} MB, accuracy {accuracy:.1%}")


def predict(scratch: Path) -> None:
    """Peak memory of `predict` and `embed` on a tar shard. The backbone is a miniature, so that all else shows."""
    tiny = ["--model.backbone=test_resnet", "--model.pretrained=false", "--data.image_size=32"]
    Image.effect_noise((256, 256), 60).save(scratch / "x.jpg")
    timed(FINETUNE, "demo", *tiny, f"--out={scratch}/run")
    for count in (800, 8_000, 80_000):
        with tarfile.open(scratch / "x.tar", "w") as tar:
            for at in range(count):
                tar.add(scratch / "x.jpg", f"{at}.jpg")
        shard_mb = (scratch / "x.tar").stat().st_size / 1e6
        for command, output in (("predict", "out.csv"), ("embed", "out.parquet")):
            done = timed(FINETUNE, command, scratch / "run", scratch / "x.tar", f"--output={scratch / output}")
            print(f"{command} on {count:,} images, {shard_mb:,.0f} MB: {done.peak_mb:.0f} MB")


MEASURES = {each.__name__: each for each in (rows, files, readers, audit, duplicates, solver, predict)}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("measures", nargs="+", choices=MEASURES)
    # A child's peak memory is at least its parent's, so the one measure that works in this process goes last.
    for name in sorted(options.parse_args().measures, key="duplicates".__eq__):
        with tempfile.TemporaryDirectory() as scratch:
            MEASURES[name](Path(scratch))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
