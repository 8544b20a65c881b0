"""The network in plain PyTorch: backbones, their blocks, freezing, the head, the linear probe and LoRA."""
