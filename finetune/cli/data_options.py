"""The options that say how to read a data set, for the commands that take one but do not train."""

from typing import TYPE_CHECKING, Any, Literal

from finetune.cli.plain_parser import PlainParser
from finetune.config.data import TableSettings
from finetune.errors import InputError

if TYPE_CHECKING:
    from finetune.data.decoding import PixelRange
    from finetune.data.sources import Sources


def add_data_options(parser: PlainParser) -> None:
    """They have the names that `fit` gives them."""
    parser.add_argument("source", metavar="DATA", help="Class folders, a folder with train, val and test, or a table.")
    parser.add_argument("--data.val", type=str | None, help="Validation images, if DATA does not hold them.")
    parser.add_argument("--data.test", type=str | None, help="Test images, if DATA does not hold them.")
    parser.add_argument("--data.task", type=Literal["auto", "multiclass", "multilabel", "regression"], default="auto")
    parser.add_argument("--data.nested", type=Literal["top", "path"], default="top", help="Which folders are classes.")
    parser.add_argument(
        "--data.pixel_range",
        type=Literal["auto"] | tuple[float, float] | None,
        default="auto",
        help="The [black, white] of 16-bit and float images.",
    )
    parser.add_class_arguments(TableSettings, "data.table", instantiate=False)


def read_data(options: Any, cache_indexes: bool) -> tuple["Sources", "PixelRange | None"]:
    from finetune.data.pixel_range import automatic_range
    from finetune.data.sources import Sources

    data, span = options.data, options.data.pixel_range
    if span not in ("auto", None) and span[0] >= span[1]:
        raise InputError(f"data.pixel_range: expected [black, white] such as [0, 4095], but got {list(span)}.")
    given = {"train": options.source, "val": data.val, "test": data.test}
    sources = Sources(given, data.task, TableSettings(**data.table.as_dict()), data.nested)
    sources.caches_indexes = cache_indexes
    return sources, automatic_range(sources.listing("train").images) if span == "auto" else span
