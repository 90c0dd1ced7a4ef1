# @package _global_
# The paper's table: python train.py -m +experiment=paper
defaults:
  - override /data: unm_stide
  - override /split: paper

hydra:
  sweeper:
    params:
      model: crf,nb,svm
      ngram: range(1,9)
