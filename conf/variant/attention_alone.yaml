# @package _global_
defaults:
  - override /model/pooling: attention

label: attention_alone
