# A data set of arXiv 2604.15764: its train split divided 80/10/10, and its held-out split for test.
# This copy is reported to be stored at 160 pixels on the shorter side, so its images are enlarged to 224.
data:
  path: clane9/imagenet-100
  train: train
  design: train
  calibration: train
  test: validation
  design_rows: 0.1
  calibration_rows: 0.1
model:
  image_size: 224
training:
  augment: resized_crop_flip
trainer:
  max_epochs: 90
