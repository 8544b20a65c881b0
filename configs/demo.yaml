# A minute's tour on the embedded sample of Fashion-MNIST.
data:
  train: data/train
  test: data/test
  image_size: 96  # the pictures are 28 pixels a side, so more would only cost time
model:
  backbone: resnet18.a1_in1k
