"""How a split's figures are shown."""

from typing import Any


def figures_line(split: str, figures: dict[str, Any]) -> str:
    from finetune.tasks import TASKS

    task = next(each for each in reversed(TASKS.values()) if each.main_metric in figures)
    title = "Validation" if split == "val" else "Test"
    return f"{title} {task.format_metrics(figures)} on {figures['images']:,} images: {figures['method']}"
