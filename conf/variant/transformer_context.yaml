# @package _global_
defaults:
  - override /model/context: transformer

label: transformer_context
