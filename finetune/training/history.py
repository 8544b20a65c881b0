"""What a module must remember of its training, to know what may still be fitted and what can be scored honestly."""

from dataclasses import dataclass
from typing import Any, Literal

from finetune.errors import InputError


@dataclass
class TrainingHistory:
    """The module keeps this up to date, and stores it in its checkpoints."""

    head_origin: Literal["new", "inherited", "trained"]  # an inherited head comes from `init_from`
    initial_head_digest: str | None = None  # of the head's random weights
    split_digest: str | None = None  # of the split that the model was trained with
    saw_validation: bool = False  # whether the final probe was also fitted on the held-out fraction
    unlabelled_digest: str | None = None  # of the unlabelled images that it was trained with, and of their teacher

    def check_held_out(self, split_digest: str) -> None:
        """A fraction that is drawn anew is only held out if it is the very one that training held out."""
        if self.saw_validation:
            raise InputError(
                "This model's head was also fitted on the held-out fraction. Validate on a `data.val` folder."
            )
        if self.split_digest not in (None, split_digest):
            raise InputError(
                "This is not the split that the model was trained with, so it has seen some of these images.\n"
                "Use the same data, data.val and seed, or validate on a `data.val` folder."
            )

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["head_origin"] = self.head_origin
        checkpoint["split_digest"] = self.split_digest
        checkpoint["saw_validation"] = self.saw_validation
        if self.unlabelled_digest:
            checkpoint["unlabelled_digest"] = self.unlabelled_digest

    def load_from(self, checkpoint: dict[str, Any]) -> None:
        # A Tuner saves the untrained model and restores it after its search, so a loaded head need not be trained.
        self.head_origin = checkpoint.get("head_origin", "trained")
        self.split_digest = checkpoint["split_digest"]
        self.saw_validation = checkpoint["saw_validation"]
        self.unlabelled_digest = checkpoint.get("unlabelled_digest")
