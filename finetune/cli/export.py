"""The `finetune export` command, which writes a model in a form that runs without this package."""

import random
from pathlib import Path
from typing import Any, Literal

from finetune.cli.options import PlainParser
from finetune.config.options import add_trust_option
from finetune.errors import InputError
from finetune.outputs import checked_output
from finetune.run_folder import run_folder_of
from finetune.utils import extras
from finetune.utils.console import printable
from finetune.utils.units import format_bytes

_MOST_GIVEN = 1000  # images


def export(args: list[str]) -> None:
    """Run the command with these command-line arguments."""
    options = _build_parser().parse_args(args)
    run = run_folder_of(options.run)
    output = _choose_output(options, run)
    output_format = options.format or output.suffix.lower().removeprefix(".")
    _check_options(options, output_format)
    if output_format == "onnx":
        extras.require("onnx", "ONNX")

    # These import torch, which --help and a mistyped option should not wait for.
    from finetune.inference.classifier import load

    classifier = load(options.run, trust_code=options.trust_code)
    images = _list_given_images(options.images)
    if output_format == "hub":
        from finetune.exporting.hub.folder import export_hub

        lines = export_hub(classifier, run, output, images=images, max_drop=options.max_drop)
    else:
        lines = _export_file(classifier, run, output, images, options)
    for line in lines:
        print(printable(line))


def _build_parser() -> PlainParser:
    description = "Write a model in a form that runs without this package, and check it."
    parser = PlainParser(prog="finetune export", description=description)
    parser.add_argument("run", help="The run folder, or a Lightning checkpoint.")
    parser.add_argument(
        "--format",
        type=Literal["onnx", "pt2", "hub"] | None,
        help="hub is a folder for transformers or timm. By default the output's suffix decides, else it is onnx.",
    )
    parser.add_argument(
        "--output", type=str | None, help="The file or folder. By default it is in the run, or by the checkpoint."
    )
    parser.add_argument(
        "--quantize",
        type=Literal["int8", "fp16"] | None,
        help="Make an ONNX file smaller. int8 is also faster on a CPU, and fp16 on a GPU.",
    )
    parser.add_argument(
        "--max_drop",
        type=float | None,
        help="Fail if the run's metric, or a multi-label model's macro F1, falls by more than this, where 0.01 is one "
        "point of accuracy. By default it is 0.02 for --quantize (0.1 without labels), and there is no limit for hub.",
    )
    parser.add_argument(
        "--fixed_size", action="store_true", help="Leave resizing out, for OpenVINO and others that cannot do it."
    )
    parser.add_argument("--images", type=str | None, help="Unlabelled images to check on, in place of the run's.")
    add_trust_option(parser)
    return parser


def _choose_output(options: Any, run: Path) -> Path:
    """Return `--output`, or a name that tells the forms of one model apart."""
    if options.format == "hub":
        default = run.with_name(f"{run.stem}-hub") if run.is_file() else run / "hub"
        return Path(options.output).expanduser() if options.output else default
    output = checked_output(options.output, [f".{options.format}"] if options.format else [".onnx", ".pt2"])
    if output:
        return output
    parts = [run.stem if run.is_file() else "model", options.quantize, options.fixed_size and "fixed"]
    name = f"{'-'.join(filter(None, parts))}.{options.format or 'onnx'}"
    return run.with_name(name) if run.is_file() else run / name


def _check_options(options: Any, output_format: str) -> None:
    """Refuse an option that the format would ignore."""
    if options.quantize and output_format != "onnx":
        raise InputError(f"--quantize is for ONNX files, and not for the {output_format} format.")
    if options.fixed_size and output_format == "hub":
        raise InputError("--fixed_size is for ONNX and pt2 files. A hub folder has an image processor that resizes.")
    if options.max_drop is None:
        return
    if not options.quantize and output_format != "hub":
        raise InputError("--max_drop is for --quantize and --format hub. An fp32 file must agree with `predict`.")
    if not 0 <= options.max_drop < 1:
        raise InputError(f"--max_drop is a fraction below 1, such as 0.01 for one point, and not {options.max_drop:g}.")


def _list_given_images(path: str | None) -> list[Any] | None:
    """Return a fair sample of `--images`, whose first few would all be from one subfolder."""
    from finetune.inference.image_inputs import list_unlabelled

    if path is None:
        return None
    images = list_unlabelled([path], "--images")
    return random.Random(0).sample(images, min(len(images), _MOST_GIVEN))


def _export_file(classifier: Any, run: Path, output: Path, images: list[Any] | None, options: Any) -> list[str]:
    from finetune.exporting.graph import OPSET, EndToEndModel

    model = EndToEndModel(classifier, options.fixed_size)
    if options.quantize:
        from finetune.exporting.quantized_file import export_quantized

        lines = export_quantized(model, run, output, images, options.quantize, options.max_drop)
    else:
        from finetune.exporting.exact_file import export_exact

        lines = export_exact(model, run, output, images)
    height, width = classifier.image_size
    facts = [format_bytes(output.stat().st_size)]
    if output.suffix.lower() == ".onnx":
        facts.append(f"opset {OPSET}")
    if options.fixed_size:
        facts.append(f"for images of height {height} and width {width}")
    return [f"Wrote {output} ({', '.join(facts)}).", *lines]
