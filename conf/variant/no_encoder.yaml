# @package _global_
defaults:
  - override /model/encoder: none

label: no_encoder
