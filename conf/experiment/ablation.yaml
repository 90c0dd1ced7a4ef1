# @package _global_
# crf, with each change in conf/variant: python train.py -m +experiment=ablation
defaults:
  - override /data: adfa_ld
  - override /split: cv

split:
  folds: 5

hydra:
  sweeper:
    params:
      +variant: glob(*)
