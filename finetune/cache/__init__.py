"""The on-disk cache of decoded images and frozen features, and the hashes that key it.

The store holds one row for each image, under a hash of the image's content. There are four kinds of row:

- Content hashes, and the descriptors by which duplicates and scene groups are found. These are always stored.
- Decoded pixels, for a fit that reads them more than once. `ImageDataModule.prepare` decides that.
- Pooled features of the unaugmented images. They serve the linear probe, scoring and the default fit's epochs.
- The frozen blocks' activations for a few augmented views, when only the last blocks are trainable.

`FeatureCache.update_plan` decides whether training batches come from the last two, and its `_reason_not_to_cache` is
the rule. Two of its inputs come from the `FitPlan`: anything that needs the images themselves, and the number of views.
"""
