"""Data sources, image decoding, splits and augmentation, in plain PyTorch."""
