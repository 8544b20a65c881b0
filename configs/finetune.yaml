# Fine-tunes the last three quarters of any backbone, in a fraction of the time of full fine-tuning.
# Training uses progressive resizing. The linear probe is then refitted on unaugmented images at full size.
data:
  val: 0.1
  image_scale: 0.86
  batch_size: 16
  augment: medium
  progressive:
    - {epoch: 0, scale: 0.5}
    - {epoch: 0.34, scale: 0.57}
    - {epoch: 0.67, scale: 0.66}
    - {epoch: 0.84, scale: 0.78}
model:
  freeze: {last_blocks: 0.75}
  label_smoothing: 0.1
  optimizer: {lr: 4.0e-3, weight_decay: 0.05}
  rates: {backbone: auto, warmup: 0.15}
trainer:
  max_epochs: 6
  limit_val_batches: 0  # validate only before the first epoch and after the last
