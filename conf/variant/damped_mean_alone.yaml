# @package _global_
defaults:
  - override /model/pooling: damped_mean

label: damped_mean_alone
