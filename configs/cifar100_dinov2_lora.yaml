# CIFAR-100 with DINOv2-small adapted so that its middle exits know more.
method: auto
max_flops: 0.48
data:
  path: uoft-cs/cifar100
  label_column: fine_label
model:
  backbone: facebook/dinov2-small
  image_size: 112
  pooling: tokens
training:
  regime: lora
  lora_rank: 16
  batch_size: 32
  exit_weights: [0.3, 0.3, 0.5, 1, 2, 3, 2, 1, 1, 1, 1, 2]
  distillation: 0.3
trainer:
  max_epochs: 3
