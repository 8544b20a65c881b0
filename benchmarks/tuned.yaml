# The `tuned` peer's recipe, step for step, to compare throughput.
report: false
data:
  val: 0
  image_size: 224
  augment: light
model:
  backbone: resnet18.a1_in1k
  freeze: {trainable: all}
  head: {features: last, solve: false}
  label_smoothing: 0.1
  optimizer: {weight_decay: 0.05}
  scheduler: {class_path: torch.optim.lr_scheduler.OneCycleLR, init_args: {max_lr: 2.0e-3, pct_start: 0.2}}
trainer:
  max_epochs: 6
