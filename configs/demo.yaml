# A linear probe on the included sample of Fashion-MNIST. It takes under a minute.
data:
  train: data/train
  test: data/test
  image_size: 96  # the images are 28 pixels a side, so a larger size would only cost time
model:
  backbone: resnet18.a1_in1k
