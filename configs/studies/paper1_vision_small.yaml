# The frontier and grid for two cores. --data_folder holds cifar100 as Parquet, with 4,000 test images or more.
base: paper1_vision
description: A frozen DINOv2-small at 112 pixels, with 12 exits. One cell has linear heads, and one eexit's default.
data_folder: data
draws: 5

cells:
  cifar100: null
  cifar100-linear: &frozen
    recipes: [cifar100_dinov2]
    data: {path: cifar100, train_rows: 5000, design_rows: 1000, calibration_rows: 2000, test_rows: 2000}
    model: {head: linear}
    training: {distillation: 0, solve_heads: false}
  cifar100-cascade: {<<: *frozen, model: {}, training: {solve_heads: false}}

studies:
  frontier: {max_flops: [0.6, 0.7, 0.8, 0.9, 1.0], test_rows: 1000}
  grid: {cells: [cifar100-linear], exits: [4, 8, 12], calibration_rows: [50, 100, 500, 2000], test_rows: 1000}
