"""Where the recipes and the demo images are."""

from pathlib import Path


def shipped(name: str) -> Path:
    """`configs` or `data`: inside an installed package, or beside the package in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "shipped" / name
    return installed if installed.is_dir() else package.parent / name
