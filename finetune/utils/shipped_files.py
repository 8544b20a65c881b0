"""Finding the recipes and the demo images that ship with the package."""

from pathlib import Path


def shipped(name: str) -> Path:
    """Return the folder `configs` or `data`: inside an installed package, or beside the package in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "shipped" / name
    if installed.is_dir():
        return installed
    return package.parent / name
