# Separately trained paths of 12 and 24 exits (appendix O of arXiv 2610.20773), at its scale.
# ILSVRC/imagenet-1k is gated: accept its terms on the hub and log in first. Its cache takes well over 100 GB of disk.
title: "Selection-safe early exit: separately trained depths"
latency: true
settings: {alpha: 0.1, budget: 4, on_empty: all_labels}

cells:
  cifar100-vit-b: &base
    roles: subsampled
    data:
      {path: uoft-cs/cifar100, label_column: fine_label, design: train, calibration: train, test: test,
       design_rows: 5000, calibration_rows: 5000, test_rows: 10000}
    model: {backbone: google/vit-base-patch16-224-in21k, head: linear}
    training: {regime: joint, batch_size: 32, distillation: 0}
    trainer: {max_epochs: 5}
  cifar100-vit-l: &large
    <<: *base
    model: {backbone: google/vit-large-patch16-224-in21k, head: linear}
  imagenet-vit-b:
    <<: *base
    data: &imagenet
      {path: ILSVRC/imagenet-1k, design: validation, calibration: validation, test: validation,
       design_rows: 5000, calibration_rows: 5000, test_rows: 10000}
  imagenet-vit-l: {<<: *large, data: *imagenet}

studies:
  depths:
    kind: comparison
    title: Separately trained depths
    calibration_rows: 500
    macro: false
    methods: {pathwise: {plain: true}, minse: {}, bonferroni: {}}
