# Overlay: every GPU of two machines.
trainer:
  accelerator: gpu
  devices: -1
  num_nodes: 2
  strategy: ddp
  precision: bf16-mixed
