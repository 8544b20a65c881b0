# The most accurate recipe. It chooses the backbone and the image size on your data, and fine-tunes the last blocks.
# Without augmentation, the other blocks run only once for each image.
data:
  batch_size: 16
  augment: none
model:
  backbone: auto
  freeze: {last_blocks: 3}
  label_smoothing: 0.1
  optimizer: {lr: 3.0e-3, weight_decay: 0.05}
  rates: {backbone: 0.05, layer_decay: 0.85, warmup: 0.15}
trainer:
  max_epochs: 2
  limit_val_batches: 0  # validate only before the first epoch and after the last
