# @package _global_
defaults:
  - override /model/context: none

label: no_context
