"""`finetune validate` and `finetune test`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from finetune import run_folder
from finetune.cli import fit_help
from finetune.utils.console import printable
from finetune.utils.units import format_metric, name_metric

if TYPE_CHECKING:
    from finetune.tasks import Task

_TITLES = {"test": "Test", "val": "Validation", "cv": "Cross-validated"}
_LEAK_WORDS = {"copy": "identical", "near-duplicate": "nearly identical", "group": "in a training image's group"}


def validate(args: list[str]) -> None:
    _evaluate("validate", "val", args)


def test(args: list[str]) -> None:
    _evaluate("test", "test", args)


def _evaluate(command: str, split: str, args: list[str]) -> None:
    if fit_help.asks_for_help(args):
        print(fit_help.format_help(command, fit_help.EVALUATE.format(command=command, split=split), args))
        return
    from finetune.runs.evaluate import evaluate

    result = evaluate(command, args)
    print(format_split(result.model.task, split, result.entry, result.metric, result.model.metrics))
    if result.output:
        print(printable(f"Report: {result.output / run_folder.REPORT}"))


def format_split(task: "Task", split: str, entry: dict[str, Any], metric: str, own_metrics: Iterable[str]) -> str:
    """Put a split's entry of `summary.json` into words. `own_metrics` names those of `model.metrics`."""
    metrics = [task.format_metrics(entry)]
    metrics += [f"{name} {entry[name]:.4g}" for name in own_metrics if name in entry]
    lines = [f"{_TITLES[split]} {', '.join(metrics)} on {entry['images']:,} images: {entry['method']}"]
    if entry.get("interval"):
        groups = f", from {entry['groups']:,} groups of related images" if entry["groups"] < entry["images"] else ""
        lines.append(f"The 95% interval of the {name_metric(metric)} is {_format_interval(metric, entry)}{groups}.")
    elif "interval" in entry:
        lines.append("That is too few images, or groups of related images, for an interval.")
    if "leaks" in entry:
        kinds = ", ".join(f"{count:,} {_LEAK_WORDS[kind]}" for kind, count in entry["leaks"].items())
        lines.append(f"Leaks from the training data: {kinds}.")
    rest = entry.get("without_leaks")
    if rest:
        interval = f" ({_format_interval(metric, rest)})" if rest["interval"] else ""
        score = format_metric(metric, rest[metric])
        lines.append(f"Without the leaks, the {name_metric(metric)} is {score}{interval} on {rest['images']:,} images.")
    return "\n  ".join(lines)


def _format_interval(metric: str, entry: dict[str, Any]) -> str:
    return " to ".join(format_metric(metric, bound) for bound in entry["interval"])
