"""Backbones, blocks, freezing, heads and LoRA, in plain PyTorch."""
