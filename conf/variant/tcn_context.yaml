# @package _global_
defaults:
  - override /model/context: tcn

label: tcn_context
