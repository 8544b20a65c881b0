"""`finetune validate` and `finetune test`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from finetune.cli import fit_help

if TYPE_CHECKING:
    from finetune.tasks import Task


def validate(args: list[str]) -> None:
    _evaluate("validate", "val", args)


def test(args: list[str]) -> None:
    _evaluate("test", "test", args)


def _evaluate(command: str, split: str, args: list[str]) -> None:
    if fit_help.asks_for_help(args):
        print(fit_help.format_help(command, fit_help.EVALUATE.format(command=command, split=split), args))
        return
    from finetune.runs.evaluate import evaluate

    model, entry = evaluate(command, args)
    print(format_split(model.task, split, entry, model.metrics))


def format_split(task: "Task", split: str, entry: dict[str, Any], own_metrics: Iterable[str]) -> str:
    """Put a split's entry of `summary.json` into words. `own_metrics` names those of `model.metrics`."""
    title = "Validation" if split == "val" else "Test"
    metrics = [task.format_metrics(entry)]
    metrics += [f"{name} {entry[name]:.4g}" for name in own_metrics if name in entry]
    return f"{title} {', '.join(metrics)} on {entry['images']:,} images: {entry['method']}"
