# Gradual unfreezing: ResNet-18's layer4 is trainable from the start, then layer3, then layer2.
data:
  image_scale: 0.72
  batch_size: 16
  views: null
model:
  backbone: resnet18.a1_in1k
  freeze:
    trainable: [layer4]
    stages:
      - {epoch: 1, trainable: [layer3]}
      - {epoch: 3, trainable: [layer2]}
  label_smoothing: 0.1
  optimizer: {lr: 3.0e-3, weight_decay: 0.05}
  rates: {layer_decay: 0.9, warmup: 0.1}
trainer:
  max_epochs: 5
