# The most accurate recipe: it fine-tunes the last half of DINOv2-small, with progressive resizing.
data:
  image_scale: 0.75
  batch_size: 16
  augment: light
  progressive:
    - {epoch: 0, scale: 0.6}
    - {epoch: 0.4, scale: 0.75}
    - {epoch: 0.8, scale: 0.85}
model:
  backbone: hf/facebook/dinov2-small
  freeze: {last_blocks: 0.5}
  label_smoothing: 0.1
  optimizer: {lr: 3.0e-3, weight_decay: 0.05}
  rates: {backbone: 0.05, layer_decay: 0.85, warmup: 0.15}
trainer:
  max_epochs: 5
  limit_val_batches: 0  # validate only before the first epoch and after the last
