# @package _global_
# Optuna picks the options of crf, by validation within the training data: python train.py -m +experiment=search
defaults:
  - override /hydra/sweeper: optuna

objective: average_precision

hydra:
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 2  # trials that are picked, and run, together
    max_failure_rate: 1.0  # a trial that fails does not end the search
    sampler:
      seed: 0  # so that a search that is resumed picks the same trials again
    params:
      ngram: range(2,8)
      model.lr: tag(log, interval(0.001, 0.03))
      model.embedding_size: 8,16,32
