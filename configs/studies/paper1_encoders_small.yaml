# The encoder studies for two cores. --data_folder holds sst2_sentences, mnli, rte and boolq as Parquet.
base: paper1_encoders
description: Frozen backbones, subsampled rows and texts cut to 64 tokens.
data_folder: data

cells:
  sst2-bert: &sst2
    data:
      {path: sst2_sentences, name: null, design: validation, calibration: test, test: test,
       train_rows: 2000, design_rows: 500, calibration_rows: 500, test_rows: 1321}
    model: {max_length: 64}
    training: {regime: frozen, batch_size: 64, solve_heads: false}
    trainer: {max_epochs: 10}
  sst2-distilbert: *sst2
  mnli-bert: &mnli
    <<: *sst2
    data:
      {path: mnli, name: null, design: validation, calibration: validation, test: validation,
       train_rows: 1500, design_rows: 250, calibration_rows: 400, test_rows: 500}
  mnli-distilbert: *mnli
  rte-bert: &rte
    <<: *sst2
    data: {path: rte, name: null, train_rows: 600, design_rows: 200}
  rte-distilbert: *rte
  boolq-bert: &boolq
    <<: *sst2
    data: {path: boolq, name: null, train_rows: 500, design_rows: 150, calibration_rows: 400, test_rows: 400}
  boolq-distilbert: *boolq

studies:
  depths:
    kind: comparison
    title: "Separately trained depths: 6 blocks against 12"
    cells: [sst2-bert, sst2-distilbert, mnli-bert, mnli-distilbert]
    calibration_rows: 200
    macro: false
    methods: {pathwise: {plain: true}, minse: {}, bonferroni: {}}
