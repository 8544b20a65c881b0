"""A LightningDataModule of your own, with torchvision's dataset and transforms.

Run it from the repository's root:

    finetune fit --data.class_path examples.own_datamodule.FolderData --data.root data --out runs/own
    finetune predict runs/own data/test
"""

from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2


class FolderData(pl.LightningDataModule):
    """Serves `root/train` and `root/test` as batches of (images, labels).

    The images are uint8, so the model normalises them for its backbone, and they are resized whole, as `predict` does.
    """

    def __init__(self, root: str, size: int = 224, batch_size: int = 32) -> None:
        super().__init__()
        self.batch_size = batch_size
        transform = v2.Compose([v2.PILToTensor(), v2.Resize((size, size))])
        images = ImageFolder(Path(root) / "train", transform)
        self.classes = images.classes  # the model reads this
        self.train_set, self.val_set = random_split(images, [0.85, 0.15], torch.Generator().manual_seed(0))
        self.test_set = ImageFolder(Path(root) / "test", transform)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test_set, self.batch_size)
