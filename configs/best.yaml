# The most accuracy for the time of a ResNet-18 fine-tune: the last half of DINOv2-small learns.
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
  limit_val_batches: 0  # validates the start and the end, and no epoch between them
