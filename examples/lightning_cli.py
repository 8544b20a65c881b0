"""The module and the DataModule in a plain LightningCLI program, with Lightning's own logs and checkpoints.

Run it from the repository's root:

    python examples/lightning_cli.py fit --data.train data/train --trainer.max_epochs 3
    finetune predict lightning_logs/version_0/checkpoints/*.ckpt data/test
"""

from pytorch_lightning.cli import LightningCLI

from finetune import ImageDataModule, TransferLearningModel

if __name__ == "__main__":
    LightningCLI(TransferLearningModel, ImageDataModule)
