# @package _global_
defaults:
  - override /model/pooling: stretch

label: stretch_alone
