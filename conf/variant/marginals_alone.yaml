# @package _global_
defaults:
  - override /model/pooling: marginals

label: marginals_alone
