"""Sources, decoding, splits and augmentation, in plain PyTorch."""
