"""The `finetune embed` command, which writes the embeddings of images to a Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from finetune.cli.image_paths import PATHS_HELP, check_paths_exist, count_images
from finetune.cli.options import PlainParser, add_device_option, chosen_device
from finetune.config.options import add_trust_option
from finetune.errors import InputError
from finetune.outputs import checked_output
from finetune.utils.console import Progress, note, printable, warn
from finetune.utils.system import pausing_garbage_collection
from finetune.utils.units import format_count

if TYPE_CHECKING:
    from finetune.inference.classifier import Embedding


def embed(args: list[str]) -> None:
    """Run the command with these command-line arguments."""
    options = _build_parser().parse_args(args)
    output = checked_output(options.output, (".parquet",))
    assert output is not None

    # These import torch, which --help and a mistyped option should not wait for.
    with pausing_garbage_collection():
        from finetune.inference.classifier import load
        from finetune.inference.embeddings import embed_on_all_ranks
        from finetune.inference.shared_stream import joining_any_ranks
        from finetune.utils import launcher

    check_paths_exist(options.paths)
    classifier = load(options.run, device=chosen_device(options.device), trust_code=options.trust_code)
    image_count = count_images(options.paths)

    with joining_any_ranks():
        embeddings = embed_on_all_ranks(
            classifier, options.paths, options.batch_size, features=options.features, engine=options.engine
        )
        if launcher.is_main_process():
            _write(embeddings, image_count, output)
        else:
            for _ in embeddings:  # the other ranks only compute their share
                pass


def _build_parser() -> PlainParser:
    parser = PlainParser(prog="finetune embed", description="Write one feature vector for each image.")
    parser.add_argument("run", help="The run folder, or a Lightning checkpoint.")
    parser.add_argument("paths", nargs="+", help=PATHS_HELP)
    parser.add_argument("--output", required=True, help="A .parquet file, with the columns path and embedding.")
    parser.add_argument("--batch_size", type=int, default=16, help="The number of images in each forward pass.")
    parser.add_argument(
        "--features",
        type=Literal["last", "all"],
        default="last",
        help="last is the backbone's pooled output. all is everything that the run's head takes.",
    )
    parser.add_argument(
        "--engine",
        type=Literal["auto", "fp32"],
        default="fp32",
        help="auto lets a CPU run in bf16 or int8, which is faster and gives approximate vectors.",
    )
    add_device_option(parser)
    add_trust_option(parser)
    return parser


def _write(embeddings: Iterator["Embedding"], image_count: int | None, output: Path) -> None:
    """Stream the embeddings to the file. If no image can be read, fail and leave any earlier file as it is."""
    from finetune.inference.embeddings import write_embeddings

    total = 0
    unreadable_count = 0
    width = 0

    def track_progress() -> Iterator["Embedding"]:
        nonlocal total, unreadable_count, width
        with Progress("Embedding", image_count) as progress:
            for embedding in embeddings:
                total += 1
                if embedding.vector is None:
                    unreadable_count += 1
                    warn(f"{embedding.path}: {embedding.error}")
                else:
                    width = len(embedding.vector)
                progress.advance()
                yield embedding
        if unreadable_count == total:
            raise InputError("No image could be read, for the reasons above, so there are no embeddings.")
        checked_output(str(output), (".parquet",))  # another file may have been put there in the meantime

    write_embeddings(output, track_progress())
    print(printable(f"Wrote {format_count(total - unreadable_count, 'embedding')} of {width:,} values to {output}"))
    if unreadable_count:
        note(f"{unreadable_count:,} of {total:,} images are unreadable. Their embedding is null.")
