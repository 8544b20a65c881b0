"""A model of your own: a subclass with an argument, a trainable layer, and its own `forward`.

Run it from the repository's root:

    finetune fit data/train --model.class_path examples.subclass.GatedModel --model.bottleneck 32 --out runs/gated
    finetune predict runs/gated data/test --trust_code
"""

from typing import Any

from torch import Tensor, nn

from finetune import TransferLearningModel


class GatedModel(TransferLearningModel):
    """Lets a small network weigh the backbone's features before the head gets them."""

    def __init__(self, bottleneck: int = 16, **options: Any) -> None:
        super().__init__(**options)
        width = sum(tap.width for tap in self.architecture.taps)
        self.gate = nn.Sequential(nn.Linear(width, bottleneck), nn.ReLU(), nn.Linear(bottleneck, width), nn.Sigmoid())

    def forward(self, images: Tensor) -> Tensor:
        features = self.features(images)  # normalises the uint8 images, runs the backbone, and pools its output
        return self.fc(features * self.gate(features))
