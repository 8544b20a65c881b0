# Trains LoRA on the last three blocks of DINOv2-small. The first nine are cached for two augmented views of each image.
data:
  image_scale: 0.56
  batch_size: 16
  views: 2
model:
  backbone: hf/facebook/dinov2-small
  lora:
    targets: [encoder.layer.9, encoder.layer.10, encoder.layer.11]
    rank: 8
  label_smoothing: 0.1
  optimizer: {lr: 2.0e-3}
  rates: {warmup: 0.1}
trainer:
  max_epochs: 4
