# @package _global_
defaults:
  - override /model/encoder: gru

label: gru
