# @package _global_
defaults:
  - override /model/context: gru

label: gru_context
