"""How a split's figures are shown."""

from typing import Any


def figures_line(split: str, figures: dict[str, Any]) -> str:
    title = "Validation" if split == "val" else "Test"
    balanced = f"balanced {figures['balanced_accuracy']:.1%}"
    return (
        f"{title} accuracy: {figures['accuracy']:.1%} ({balanced}) on {figures['images']:,} images: {figures['method']}"
    )
