"""The on-disk cache of decoded images and frozen features, and the hashes that key it."""
