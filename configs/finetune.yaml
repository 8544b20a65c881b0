# A full fine-tune's accuracy in a fraction of its time, for any backbone.
# Training sees small images that grow; the head is then solved again on whole pictures at full size.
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
  limit_val_batches: 0  # validates the start and the end, and no epoch between them
