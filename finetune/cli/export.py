"""`finetune export`."""

from itertools import islice
from pathlib import Path
from typing import Any, Literal

from finetune.cli.options import PlainParser
from finetune.cli.outputs import checked_output
from finetune.config.options import add_trust_option
from finetune.errors import InputError
from finetune.run_folder import listed_images, run_folder_of
from finetune.utils.console import printable
from finetune.utils.units import format_bytes

_MOST_CHECKED = 200


def export(args: list[str]) -> None:
    parser = PlainParser(prog="finetune export", description="Write a run's model as one file, and check its answers.")
    parser.add_argument("run", help="The run folder.")
    parser.add_argument("--format", type=Literal["onnx", "pt2"] | None, help="By default the output's, else onnx.")
    parser.add_argument("--output", type=str | None, help="The file. By default model.onnx or model.pt2 in the run.")
    parser.add_argument("--images", type=str | None, help="Images to check on, if not the run's validation images.")
    add_trust_option(parser)
    options = parser.parse_args(args)
    output = checked_output(options.output, [f".{options.format}"] if options.format else [".onnx", ".pt2"])

    from finetune.inference.classifier import each_image, load
    from finetune.inference.export import export_checked

    classifier, run = load(options.run, trust_code=options.trust_code), run_folder_of(options.run)
    output = output or run / f"model.{options.format or 'onnx'}"
    images, kind = (list(islice(each_image(options.images), _MOST_CHECKED)), "given") if options.images else _own(run)
    agreed, count, gap = export_checked(classifier, output, images)
    print(printable(f"Wrote {output} ({format_bytes(output.stat().st_size)})."))
    print(f"It agrees with `predict` on {agreed} of {count} {kind} images ({agreed / count:.1%}).", end=" ")
    print(f"The largest difference in an output is {gap:.2g}.")


def _own(run: Path) -> tuple[list[Any], str]:
    from finetune.data.readers.shards import images_named
    from finetune.utils.batching import subsample

    for split, kind in (("val", "validation"), ("train", "training")):
        if paths := [row["path"] for row in listed_images(run, split)]:
            return images_named(subsample(paths, _MOST_CHECKED)), kind
    raise InputError(f"{run} lists no images to check the export on. Give some with --images FOLDER.")
