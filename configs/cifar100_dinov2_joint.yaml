# CIFAR-100 with DINOv2-small trained under all its exits, so that shallow ones know more.
method: auto
max_flops: 0.56
data:
  path: uoft-cs/cifar100
  label_column: fine_label
model:
  backbone: facebook/dinov2-small
  image_size: 112
training:
  regime: joint
  batch_size: 32
  backbone_lr: 5.0e-5
  head_lr: 2.0e-3
  distillation: 0.3
trainer:
  max_epochs: 3
