"""The description of a backbone that a saved model holds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class BackboneInfo:
    """Everything needed to rebuild a backbone and preprocess its input. Saved models store the fields as JSON.

    Attributes:
        library: A key of `loading.LIBRARIES`, or class_path, or object for a module that was passed in Python.
        name: The backbone's full name in that library.
        arguments: What the library's `rebuild` needs besides the name.
        mean: The mean of each RGB channel, for pixels from 0 to 1. The default is ImageNet's.
        std: The standard deviation of each channel, likewise.
        size: The image height and width that it was pretrained at.
        licence: The licence of the published weights, if it is known.
    """

    library: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    mean: list[float] = field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: list[float] = field(default_factory=lambda: [0.229, 0.224, 0.225])
    size: list[int] = field(default_factory=lambda: [224, 224])
    licence: str | None = None

    @property
    def is_own_code(self) -> bool:
        """Whether the backbone is the user's own code, and not a library's."""
        return self.library in ("class_path", "object")
