# @package _global_
defaults:
  - override /model/encoder: lstm

label: lstm
