"""The parser and the options that are shared by the commands that need no Lightning.

Heavy modules are imported inside the functions that use them, so that `--help` stays quick.
"""

from typing import TYPE_CHECKING, Any, Literal, NoReturn

from jsonargparse import ArgumentParser

from finetune.config.data import DataConfig, TableSettings
from finetune.config.options import format_parser_error, list_options
from finetune.config.serialize import PARSER_MODE
from finetune.errors import InputError, first_line

if TYPE_CHECKING:
    import torch

    from finetune.data.decoding import PixelRange
    from finetune.data.sources import Sources


class PlainParser(ArgumentParser):
    """A parser that reads values as `fit` does, and reports a bad one as an `InputError`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.setdefault("parser_mode", PARSER_MODE)
        super().__init__(*args, **options)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        problem = format_parser_error(ValueError(message))
        raise InputError(f"{problem}\n`{self.prog} --help` lists the options.") from ex


def add_data_options(parser: PlainParser) -> None:
    """Add the options that say how to read a data set, under the names that `fit` gives them."""
    parser.add_argument(
        "source", metavar="DATA", nargs="+", help="A folder, a zip or a label file, or several to join."
    )
    parser.add_argument("--data.val", type=list[str] | str | None, help="Validation images, if DATA lacks them.")
    parser.add_argument("--data.test", type=list[str] | str | None, help="Test images, if DATA lacks them.")
    for declared in list_options(DataConfig, "data"):
        if declared.name in ("format", "label_pattern", "exclude", "rename", "corrections"):
            accepted = declared.info.config_type() if declared.info.config_type else declared.type
            parser.add_argument(f"--{declared.key}", type=accepted, default=declared.default, help=declared.info.help)
    parser.add_argument(
        "--data.task",
        type=str,
        default="auto",
        help="multiclass, multilabel or regression. auto tells the first two apart by the labels.",
    )
    parser.add_argument(
        "--data.nested",
        type=Literal["top", "path"],
        default="top",
        help="Which folders are classes.",
    )
    parser.add_argument(
        "--data.pixel_range",
        type=Literal["auto"] | tuple[float, float] | None,
        default="auto",
        help="The [black, white] of 16-bit and float images.",
    )
    parser.add_class_arguments(TableSettings, "data.table", instantiate=False)


def read_data(options: Any, cache_indexes: bool) -> tuple["Sources", "PixelRange | None"]:
    """Return the data sources and the pixel range that the parsed data options describe.

    `cache_indexes` says whether the indexes of tar shards may be written to the cache.
    """
    from finetune.data.pixel_range import automatic_range
    from finetune.data.sources import Sources

    data = options.data
    pixel_range = data.pixel_range
    if pixel_range not in ("auto", None):
        black, white = pixel_range
        if black >= white:
            raise InputError(f"data.pixel_range: expected [black, white] such as [0, 4095], but got {[black, white]}.")
    train = options.source[0] if len(options.source) == 1 else options.source
    settings = DataConfig(train, **data.as_dict() | {"pixel_range": "auto", "image_size": "auto"})
    settings.validate()
    sources = Sources(settings)
    sources.caches_indexes = cache_indexes
    if pixel_range == "auto":
        pixel_range = automatic_range(sources.unedited("train").images)
    return sources, pixel_range


def add_device_option(parser: PlainParser) -> None:
    """Add `--device`, for a command that has no Trainer to choose one."""
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1 or mps. auto takes a GPU if there is one.")


def chosen_device(name: str) -> "torch.device":
    """Return the device that `--device` names, after checking that it works. Under torchrun, ranks get their own."""
    import torch

    from finetune.utils import launcher, nvidia

    if name == "auto":
        name = "cpu"
        if not nvidia.falls_back_to_cpu():
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            name = str(accelerator or "cpu")
    elif name.startswith("cuda"):
        problem = nvidia.why_cuda_is_unusable()
        if problem:
            raise InputError(f"--device: cannot use {name!r}.\n{problem}")
    if name == "cuda":
        launch = launcher.launch()
        if launch:
            name = f"cuda:{launch.local_rank}"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device: cannot use {name!r} ({first_line(error)}). Try auto or cpu.") from error
