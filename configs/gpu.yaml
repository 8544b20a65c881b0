# Fine-tunes all of DINOv2-small on a GPU. bf16 (fp16 on older cards), TF32, channels-last and a fused optimizer
# are on by default. Add --trainer.devices N for more GPUs.
data:
  batch_size: auto
  augment: medium
model:
  backbone: hf/facebook/dinov2-small
  freeze: {trainable: all}
  label_smoothing: 0.1
  optimizer: {lr: 3.0e-3, weight_decay: 0.05}
  rates: {backbone: 0.05, layer_decay: 0.85, warmup: 0.1}
  ema: 0.99
  compile: false  # true adds a minute or two of start-up, which pays off in a long run
trainer:
  max_epochs: 15
