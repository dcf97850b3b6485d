# The studies of arXiv 2604.15764 for two cores.
# --data_folder holds sst2_sentences, mrpc, qnli and cifar100 as Parquet.
# The SST-2 and CIFAR-100 cells are those of the other small configs, so they share cached heads.
title: "When do early-exit networks generalise?"
description: Linear heads on frozen backbones, with subsampled rows. The paper fine-tunes on whole data sets.
data_folder: data

cells:
  sst2-bert: &sst2
    task: SST-2
    model_name: BERT-base
    roles: fixed
    data:
      {path: sst2_sentences, design: validation, calibration: test, test: test,
       train_rows: 2000, design_rows: 500, calibration_rows: 500, test_rows: 1321}
    model: {backbone: google-bert/bert-base-uncased, head: linear, max_length: 64}
    training: {regime: frozen, distillation: 0, solve_heads: false}
    trainer: {max_epochs: 10}
  sst2-distilbert:
    <<: *sst2
    model_name: DistilBERT
    model: {backbone: distilbert/distilbert-base-uncased, head: linear, max_length: 64}
  mrpc-bert: &mrpc
    <<: *sst2
    task: MRPC
    data: &pairs
      {path: mrpc, design: train, calibration: train, test: validation,
       train_rows: 700, design_rows: 150, calibration_rows: 150, test_rows: 408}
    model: {backbone: google-bert/bert-base-uncased, head: linear, max_length: 128}
  mrpc-distilbert: &distilled
    <<: *mrpc
    model_name: DistilBERT
    model: {backbone: distilbert/distilbert-base-uncased, head: linear, max_length: 128}
  qnli-bert: {<<: *mrpc, task: QNLI, data: &qnli {<<: *pairs, path: qnli, test_rows: 450}}
  qnli-distilbert: {<<: *distilled, task: QNLI, data: *qnli}
  cifar100-dinov2:
    task: CIFAR-100
    model_name: DINOv2-small
    roles: fixed
    recipes: [cifar100_dinov2]
    data: {path: cifar100, train_rows: 5000, design_rows: 1000, calibration_rows: 2000, test_rows: 2000}
    model: {head: linear}
    training: {distillation: 0, solve_heads: false}

studies:
  tightness: {}
  gap_entropy: {}
  policy_ablation: {}
  threshold_selection: {}
  any_threshold:
    kind: threshold_selection
    title: Threshold selection, from never exiting to always
    candidates: all
