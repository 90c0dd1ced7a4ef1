defaults:
  - _self_
  - model: crf
  - data: sample
  - split: holdout
  - trainer: default
  - callbacks: default
  - logger: tensorboard
  - override hydra/launcher: local
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

ngram: 6
seed: 0
# Whether a failed call is a token of its own, such as openat with ENOENT.
error_names: false
# Whether to use the files, programs and network addresses that calls name, where a capture has them.
arguments: true
# The share of normal traces that may raise an alarm, such as 0.01; null keeps the model's own threshold.
alarm_budget: null
# Whether to train on the normal traces alone, and only test on the intrusions.
normal_only: false
# A metric to measure on a validation part of the training data. A search takes average_precision.
objective: null
# Names this run's row in a report, in place of the options that its config files set.
label: null
# A checkpoint of model=crf to resume from, such as RUN/fold_0/checkpoints/last.ckpt.
ckpt_path: null
# A saved tagger to start from: its embeddings, by call name, and the other parts that are built alike.
init_from: null

split:
  folds: 10
  sample: null  # a number of distinct traces to draw from the data first
  padding: 0  # calls of held-out normal traces around each held-out trace, half on each side

# What a file in conf/data may set; docs/data.md explains each.
data:
  name: ${hydra:runtime.choices.data}
  normal: null
  intrusion: null
  labelled: null
  test_normal: null
  test_intrusion: null
  test_labelled: null
  pool_test: false
  architecture: null
  format: null
  columns: null
  members: {}
  group_pattern: null
  kind_pattern: null
  source: null
  terms: null
  downloads: {}
  bundled: []

hydra:
  job:
    name: train
  run:
    dir: outputs/${launch_id:}_${run_name:}
  sweep:
    dir: outputs/${launch_id:}_sweep
    subdir: ${run_name:}
  help:
    app_name: tracecrf train
    header: "Trains a detector, tests it on held-out traces and saves it.\n"
    template: |
      ${hydra.help.header}
      Usage: tracecrf train [-m] [--config-dir FOLDER] [OPTION=VALUE ...]

        tracecrf train model=crf ngram=6
        tracecrf train data=files data.normal=PATH data.intrusion=PATH
        tracecrf train -m model=crf,nb,svm 'ngram=range(1,9)' data=unm_stide split=paper
        tracecrf train -m +experiment=paper
        tracecrf train -m model=crf,peer/linear_svm seed=0,1,2

      Choose one of each:

      $APP_CONFIG_GROUPS
      Set any of these, as in split.folds=5:

      $CONFIG
      $FLAGS_HELP
