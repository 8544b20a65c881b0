"""`finetune export`."""

from itertools import islice
from pathlib import Path
from typing import Any, Literal

from finetune.cli.options import PlainParser
from finetune.config.options import add_trust_option
from finetune.outputs import checked_output
from finetune.run_folder import listed_images, run_folder_of
from finetune.utils.console import printable
from finetune.utils.shipped_files import shipped
from finetune.utils.units import format_bytes

_MOST_CHECKED = 200


def export(args: list[str]) -> None:
    description = "Write a model as one file, and check that it predicts the same."
    parser = PlainParser(prog="finetune export", description=description)
    parser.add_argument("run", help="The run folder, or a Lightning checkpoint.")
    parser.add_argument("--format", type=Literal["onnx", "pt2"] | None, help="By default the output's, else onnx.")
    parser.add_argument(
        "--output", type=str | None, help="The file. By default it is in the run, or by the checkpoint."
    )
    parser.add_argument("--images", type=str | None, help="Images to check on, if not the run's validation images.")
    add_trust_option(parser)
    options = parser.parse_args(args)
    output = checked_output(options.output, [f".{options.format}"] if options.format else [".onnx", ".pt2"])

    from finetune.exporting.graph import export_checked
    from finetune.inference.classifier import load
    from finetune.inference.image_inputs import each_image

    classifier = load(options.run, trust_code=options.trust_code)
    source = run_folder_of(options.run)
    if output is None:
        suffix = f".{options.format or 'onnx'}"
        output = source.with_suffix(suffix) if source.is_file() else source / f"model{suffix}"
    if options.images:
        images = list(islice(each_image(options.images), _MOST_CHECKED))
        kind = "given"
    else:
        images, kind = _find_images_to_check(source, classifier.image_size)

    agreed, count, gap = export_checked(classifier, output, images)
    print(printable(f"Wrote {output} ({format_bytes(output.stat().st_size)})."))
    print(f"It agrees with `predict` on {agreed} of {count} {kind} images ({agreed / count:.1%}).", end=" ")
    print(f"The largest difference in an output is {gap:.2g}.")
    if kind == "sample":
        print("This model lists no images of its own. To check it on yours, add --images FOLDER.")


def _find_images_to_check(source: Path, size: tuple[int, int]) -> tuple[list[Any], str]:
    """Return the run's own images and what they are. A model that lists none is checked on the demo's."""
    from finetune.data.decoding import decode
    from finetune.data.readers.stored_names import images_named
    from finetune.inference.image_inputs import each_image
    from finetune.utils.batching import subsample

    for split, kind in (("val", "validation"), ("train", "training")):
        paths = [row["path"] for row in listed_images(source, split)]
        if paths:
            return images_named(subsample(paths, _MOST_CHECKED)), kind
    # These are foreign to the model, so many are near a tie, which the rounding in a resize could tip either way.
    samples = islice(each_image(shipped("data") / "test"), _MOST_CHECKED)
    return [decode(path, size) for path in samples], "sample"
