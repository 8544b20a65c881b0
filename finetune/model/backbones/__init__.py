"""One module for each library of backbones.

Each has `load(name, weights)`, where `weights` is true, false or a state dict, which returns the module and the
fields of its `BackboneInfo`; and `rebuild(name, arguments)`, which needs no network.
"""
