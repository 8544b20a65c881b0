# Distils a stronger run into a small, fast ResNet-18. Set `teacher` to that run's folder.
data:
  image_scale: 0.64
  batch_size: 16
  augment: light
model:
  backbone: resnet18.a1_in1k
  freeze: {last_blocks: 0.5}
  distill: {teacher: runs/teacher, weight: 1.0, temperature: 2.0}
  optimizer: {lr: 3.0e-3, weight_decay: 0.05}
  rates: {warmup: 0.15}
trainer:
  max_epochs: 3
