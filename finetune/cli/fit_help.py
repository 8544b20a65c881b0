"""The help of `fit`, `validate` and `test`. It is made from the declared options, and so needs no torch."""

import json
import textwrap
from collections.abc import Sequence

from finetune.config.options import Option, walk_options
from finetune.config.run import SECTIONS, RunConfig
from finetune.config.serialize import to_plain
from finetune.errors import InputError

_WIDTH = 120
_TOPICS = (*SECTIONS, "all")

FIT = """\
usage: finetune fit DATA... [options]

Train a classifier, and write it into a run folder with its metrics and a report.

  DATA...                            class folders, a table, a download, an export or a zip; several are joined
  --data.train PATH                  the same as DATA
  --data.val PATH|FRACTION           validation images (the val split inside train, else 0.15 of it)
  --data.test PATH                   scored at the end, and never used to choose anything
  --data.task TASK                   multiclass, multilabel or regression (auto)
  --data.format NAME                 the reader, where there is doubt: folders, table, coco, ... (auto)
  --data.label_pattern REGEX         take the labels from file names, as with '^(\\w+)_\\d'
  --config FILE|RECIPE               settings in YAML, or a shipped recipe: finetune, best, classic, ...
  --out DIR                          the run folder (a new one under runs/)
  --resume RUN                       continue a run that was stopped
  --time_budget 10m                  fit the whole schedule into this time
  --folds 5                          cross-validate a fine-tuned model too, with that many more fits
  --keep last                        save the last epoch, even if the linear probe validates better
  --model.backbone NAME              a timm name, torchvision/NAME, hf/NAME or auto (hf/facebook/dinov2-small)
  --model.init_from RUN              start from an earlier run's weights
  --model.freeze.last_blocks N       make the last N blocks trainable (0)
  --model.freeze.trainable [A,B]     make these name prefixes trainable, or all
  --model.head.hidden [256,32]       hidden layers of the head (none)
  --model.optimizer.lr RATE          the learning rate (0.001)
  --model.class_path MODULE.CLASS    your own subclass of TransferLearningModel
  --data.image_size N|[H,W]          (the backbone's pixel count, in the data's shape)
  --data.batch_size N                (32)
  --data.augment PRESET              none, flip, light, medium or strong
  --trainer.max_epochs N             (3 after a linear probe, 20 for another head, 10 or more to train the backbone)
  --trainer.devices N                how many GPUs to use (1)
  --print_config                     show every setting and stop
"""

EVALUATE = """\
usage: finetune {command} RUN [options]

Score a run's model, or a checkpoint. By default the run's own {split} images are used.

  RUN                    a run folder, or a Lightning checkpoint
  --ckpt_path FILE       a Lightning checkpoint, in place of RUN
  --data.{split:<4} PATH       other images: class folders, or a table
  --output DIR           also write per-class metrics, every prediction and a report there
  --data.batch_size N    (32)
  --model.metrics DICT   more torchmetrics, by name and class_path
  --trust_code           import the custom classes that the run names
"""

_MORE = """
More options:
  finetune {command} --help data       reading, splitting and augmenting images
  finetune {command} --help model      the backbone, freezing, the head, the loss and the optimizer
  finetune {command} --help trainer    Lightning's Trainer
  finetune {command} --help all        everything"""


def asks_for_help(args: Sequence[str]) -> bool:
    return any(arg.partition("=")[0] in ("-h", "--help") for arg in args)


def format_help(command: str, common_options: str, args: Sequence[str]) -> str:
    """Return the common options, or those of the topic that follows `--help` in `args`."""
    words = [word for arg in args for word in arg.split("=", 1)] + [""]
    position = next(index for index, word in enumerate(words) if word in ("-h", "--help"))
    topic = words[position + 1]
    if not topic or topic.startswith("-"):
        return common_options + _MORE.format(command=command)
    if topic not in _TOPICS:
        raise InputError(f"There is no help on {topic!r}. Use --help, or --help with one of {', '.join(_TOPICS)}.")

    entries = [common_options] if topic == "all" else []
    for declared in walk_options(RunConfig):
        is_on_topic = topic in ("all", declared.key.partition(".")[0])
        applies = command == "fit" or not declared.info.training_only
        if is_on_topic and applies and declared.key not in SECTIONS:
            entries.append(_describe_option(declared))
        elif is_on_topic and declared.key in ("data", "model"):
            text = "A class of your own, as MODULE.CLASS. Its arguments go under init_args, or beside the others."
            entries.append(_format_entry(f"--{declared.key}.class_path", text))
    if topic in ("trainer", "all"):
        entries.append(_describe_trainer())
    return "\n".join(entries)


def _describe_option(declared: Option) -> str:
    title = f"--{declared.key}"
    if not declared.is_group and declared.default not in (None, [], {}):
        default = to_plain(declared.default)
        title += f" ({default if isinstance(default, str) else json.dumps(default)})"
    return _format_entry(title, declared.info.help)


def _format_entry(title: str, text: str) -> str:
    indent = " " * 6
    return f"  {title}\n" + textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent=indent)


def _describe_trainer() -> str:
    """Only this topic waits for torch to be imported."""
    import docstring_parser
    import pytorch_lightning as pl

    from finetune.runs.parser import TRAINER_DEFAULTS

    entries = []
    for argument in docstring_parser.parse(pl.Trainer.__init__.__doc__ or "").params:
        text = " ".join((argument.description or "").split())
        if argument.arg_name in TRAINER_DEFAULTS:
            text += f" In finetune the default is {TRAINER_DEFAULTS[argument.arg_name]}."
        entries.append(_format_entry(f"--trainer.{argument.arg_name}", text))
    return "\n".join(entries)
