"""The `finetune suggest` command, which lists the images that are most worth labelling next."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from jsonargparse import Namespace

from finetune import run_folder
from finetune.cli.image_paths import PATHS_HELP
from finetune.cli.options import PlainParser, add_device_option, chosen_device
from finetune.config.data import list_sources
from finetune.config.options import add_trust_option
from finetune.errors import InputError
from finetune.outputs import SUGGESTION_COLUMNS, checked_suggestions_output
from finetune.utils import files
from finetune.utils.console import note, printable
from finetune.utils.system import pausing_garbage_collection
from finetune.utils.units import format_count

if TYPE_CHECKING:
    from finetune.analysis.suggestions import Suggestions
    from finetune.data.refs import ImageRef

_FIRST_BATCH_OPTIONS = ("model.backbone", "model.pretrained", "data.image_size")


def suggest(args: list[str]) -> None:
    """Run the command with these command-line arguments."""
    options = _build_parser().parse_args(args)
    if options.count < 1:
        raise InputError(f"--count must be at least 1, not {options.count}.")
    if options.seed < 0:
        raise InputError(f"--seed must be at least 0, not {options.seed}.")
    run, paths = _split_off_run(options.paths)
    given_options = [name for name in _FIRST_BATCH_OPTIONS if options[name] is not None]
    if run and given_options:
        raise InputError(
            f"--{given_options[0]} is for a first batch without a run. {run} has its own, so leave it out."
        )
    output = checked_suggestions_output(options.output)

    # These import torch, which --help and a mistyped option should not wait for.
    with pausing_garbage_collection():
        from finetune.analysis.suggestions import suggest_images
        from finetune.inference.classifier import load
        from finetune.inference.image_inputs import list_unlabelled

    images = list_unlabelled(paths)
    if run:
        model = load(run, device=chosen_device(options.device), trust_code=options.trust_code)
        suggestions = suggest_images(run_folder.run_behind(run), model, images, options.count, options.seed)
    else:
        suggestions = _suggest_first_batch(images, options)

    _describe_left_out(suggestions, len(images), options.count)
    checked_suggestions_output(options.output)  # an earlier list may have been labelled while this one was computed
    rows = [(path, label, float(f"{score:.4g}")) for path, label, score in suggestions.rows]
    files.write_csv(output, SUGGESTION_COLUMNS, rows)
    print(printable(f"Wrote {format_count(len(rows), 'suggestion')} to {output}"))
    note(_describe_next_step(run, output))


def _build_parser() -> PlainParser:
    parser = PlainParser(
        prog="finetune suggest",
        usage="finetune suggest [RUN] PATH... --output FILE.csv [--count N] [options]",
        description="List the images that are most worth labelling next. Without a run, pick a varied first batch.",
    )
    parser.add_argument(
        "paths",
        metavar="[RUN] PATH",
        nargs="+",
        help=f"The run folder or a Lightning checkpoint, if there is one yet. Then the images. {PATHS_HELP}",
    )
    parser.add_argument("--count", type=int, default=100, help="How many images to list.")
    parser.add_argument("--output", required=True, help="A .csv file, with the columns path, label and score.")
    parser.add_argument("--seed", type=int, default=0, help="The seed for sampling from many images.")
    parser.add_argument("--model.backbone", type=str | None, help="Without a run: the backbone, as in `fit`.")
    parser.add_argument("--model.pretrained", type=bool | str | None, help="Without a run: its weights, as in `fit`.")
    parser.add_argument(
        "--data.image_size", type=int | tuple[int, int] | None, help="Without a run: the image size, as in `fit`."
    )
    add_device_option(parser)
    add_trust_option(parser)
    return parser


def _split_off_run(arguments: list[str]) -> tuple[Path | None, list[str]]:
    """Return the run, if the first argument is one, and the paths of the images."""
    for later in arguments[1:]:
        if _is_run(Path(later)):
            raise InputError(f"{later} is a run. Give one run, before the images.")
    first = run_folder.run_folder_of(arguments[0])
    if not _is_run(first):
        # Their reports hold pictures, so a folder of runs would pass for a folder of images.
        inner_run = next((folder for folder in sorted(first.glob("*/")) if _is_run(folder)), None)
        if inner_run and len(arguments) > 1:
            raise InputError(f"{first} is not a run, but holds runs. Give one of them, such as {inner_run}.")
        return None, arguments
    if len(arguments) == 1:
        raise InputError(f"{first} is a run. Give the unlabelled images after it.")
    return first, arguments[1:]


def _is_run(path: Path) -> bool:
    """Tell whether a path is a run folder, finished or not, or a model's file. `load` refuses an exported one."""
    marks = (run_folder.DESCRIPTION, run_folder.WEIGHTS, run_folder.LAST)
    if path.suffix.lower() in (".ckpt", ".onnx", ".pt2") or any((path / name).is_file() for name in marks):
        return True
    config = path / run_folder.CONFIG
    return config.is_file() and b"format_version:" in config.read_bytes()


def _suggest_first_batch(images: list["ImageRef"], options: Namespace) -> "Suggestions":
    from finetune.analysis.suggestions import suggest_first_images
    from finetune.inference.cached_features import load_backbone_features
    from finetune.model.backbones.loading import DEFAULT_BACKBONE

    backbone = options.model.backbone or DEFAULT_BACKBONE
    pretrained = True if options.model.pretrained is None else options.model.pretrained
    size = options.data.image_size
    if isinstance(size, int):
        size = (size, size)
    if size and min(size) < 1:
        raise InputError(f"data.image_size: expected a number of pixels such as 224, but got {min(size)}.")
    note(f"No run is given, so this is a first batch, chosen for variety with {backbone}.")
    model, features = load_backbone_features(backbone, pretrained, size, chosen_device(options.device), images)
    return suggest_first_images(model, features, options.count, options.seed)


def _describe_left_out(suggestions: "Suggestions", image_count: int, count: int) -> None:
    """Say how many images were ruled out and why, and fail if that leaves none."""
    counts = {
        "unreadable": suggestions.unreadable_count,
        "labelled already": suggestions.labelled_count,
        "duplicates or near-duplicates": suggestions.duplicate_count,
    }
    for reason, left_out_count in counts.items():
        if left_out_count:
            note(f"{left_out_count:,} of {image_count:,} images are {reason}.")
    if not suggestions.rows:
        raise InputError("There is no new image to suggest, for the reasons above. Give a folder of unlabelled images.")
    if len(suggestions.rows) < count:
        note(f"That leaves {len(suggestions.rows):,} of the {count:,} that --count asks for.")


def _describe_next_step(run: Path | None, output: Path) -> str:
    if run is None:
        return f"Fill in the label column, then run:\n  finetune fit {shlex.quote(str(output))}"
    # A new fit needs the labels of the earlier rounds too.
    data = run_folder.read_config(run_folder.run_behind(run)).get("data") or {}
    earlier = [table for table in list_sources(data.get("corrections")) if isinstance(table, str)]
    reviewed = run_folder.run_behind(run) / run_folder.CORRECTIONS
    if reviewed.is_file():
        earlier.append(str(reviewed))
    tables = json.dumps([*earlier, str(output)], ensure_ascii=False) if earlier else str(output)
    return (
        "The labels are the model's predictions. Correct them, and delete the rows that you have not checked.\n"
        f"Then fit again with --data.corrections {shlex.quote(tables)}"
    )
