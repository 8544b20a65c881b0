"""The server's limits, and the options with which a request is predicted."""

from dataclasses import dataclass

from finetune import limits
from finetune.errors import InputError

_BODIES_IN_MEMORY = 8
_LARGEST_IMAGES_AT_ONCE = 2


@dataclass(frozen=True)
class Options:
    """The options of `predict` that each request may set for itself."""

    top_k: int = 1
    tta: bool = False
    min_confidence: float = 0.0
    unknown: bool = False
    engine: str = "auto"


@dataclass(frozen=True)
class Limits:
    """How much the server takes on.

    Attributes:
        batch_size: The most images in one forward pass.
        max_body: The most bytes in one request's body.
        max_pixels: The most pixels in one image.
        max_queue: The most images that have been uploaded and not yet answered.
    """

    batch_size: int = 16
    max_body: int = 50_000_000
    max_pixels: int = 64_000_000
    max_queue: int = 256

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise InputError(f"--{name} must be at least 1, not {value}.")
        if self.max_pixels > limits.IMAGE_PIXELS:
            raise InputError(f"--max_pixels can be at most {limits.IMAGE_PIXELS}, which is the decoder's own limit.")
        if self.batch_size > self.max_queue:
            raise InputError(
                f"--batch_size {self.batch_size} can never be filled from a queue of {self.max_queue}. "
                "Lower it, or raise --max_queue."
            )

    @property
    def total_bytes(self) -> int:
        """The most bytes in the bodies of all requests under way."""
        return _BODIES_IN_MEMORY * self.max_body

    @property
    def total_pixels(self) -> int:
        """The most pixels in all images that are in memory at their full size."""
        return _LARGEST_IMAGES_AT_ONCE * self.max_pixels
