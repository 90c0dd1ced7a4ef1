# @package _global_
label: no_chain
model:
  pooling:
    stretch:
      weight: 0
