# Distils a stronger run into a ResNet-18, on unlabelled images too.
# Set `teacher` to that run's folder, and add `unlabelled: <their folder>` beside it.
# The epochs train on smaller images. The linear probes before and after them are fitted at full size.
data:
  batch_size: 16
  augment: light
  progressive:
    - {epoch: 0, scale: 0.57}
    - {epoch: 0.34, scale: 0.64}
    - {epoch: 0.67, scale: 0.78}
model:
  backbone: resnet18.a1_in1k
  freeze: {last_blocks: 0.5}
  distill: {teacher: runs/teacher, weight: 1.0, temperature: 2.0}
  optimizer: {lr: 3.0e-3, weight_decay: 0.05}
  rates: {warmup: 0.15}
trainer:
  max_epochs: 3
  limit_val_batches: 0  # validate only before the first epoch and after the last
