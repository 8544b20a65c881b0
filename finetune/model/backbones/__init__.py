"""Loads backbones, with one module for each library of pretrained models.

To add a library, write a `from_*` module and list it in `loading.LIBRARIES`. The module needs three things:

- `PREFIX` is how its names start in `model.backbone`, such as `torchvision/`.
- `load(name, pretrained)` returns the network without its classifier, and a `BackboneInfo` whose `library` is its
  key in `LIBRARIES`. `pretrained` is True, False or a state dict.
- `rebuild(name, arguments)` builds the same network with random weights, and needs no internet connection.
"""
