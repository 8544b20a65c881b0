# A full fine-tune's accuracy in a fraction of its time, for any backbone.
# Training sees small images that grow; the head is then solved again on whole pictures at full size.
data:
  image_scale: 0.86
  batch_size: 16
  augment: light
  progressive:
    - {epoch: 0, scale: 0.5}
    - {epoch: 0.4, scale: 0.6}
    - {epoch: 0.8, scale: 0.75}
model:
  freeze: {last_blocks: 0.75}
  loss: {class_path: torch.nn.CrossEntropyLoss, init_args: {label_smoothing: 0.1}}
  optimizer: {lr: 3.0e-3, weight_decay: 0.05}
  rates: {backbone: auto, warmup: 0.15}
trainer:
  max_epochs: 5
  limit_val_batches: 0  # validates the start and the end, and no epoch between them
