# @package _global_
# Our models and their peers on the same grouped folds: python train.py -m +experiment=comparison
defaults:
  - override /data: adfa_ld
  - override /split: cv

split:
  folds: 5

hydra:
  sweeper:
    params:
      model: crf,ensemble,crf_copied,svm,nb,markov,peer/linear_svm,peer/sliding_svm,peer/rbf_svm,peer/random_forest,peer/boosting,peer/lstm
      seed: range(3)
