# @package _global_
defaults:
  - override /model/pooling: kernel

label: kernel_alone
