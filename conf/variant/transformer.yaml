# @package _global_
defaults:
  - override /model/encoder: transformer

label: transformer
