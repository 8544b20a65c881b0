"""The LightningModule, the DataModule, and the callbacks that the module brings to any Trainer."""
