"""Fingerprints, and the store of decoded images and frozen activations."""
