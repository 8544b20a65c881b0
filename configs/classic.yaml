# The textbook recipe: a frozen ResNet-50 with trainable BatchNorm, under a 2048-256-32-classes head.
data:
  augment: light
model:
  backbone: resnet50.a1_in1k
  train_bn: true
  head:
    hidden: [256, 32]
    features: last
    solve: false  # no linear probe
  optimizer: {lr: 1.0e-3}
trainer:
  max_epochs: 10
