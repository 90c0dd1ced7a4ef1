# @package _global_
label: no_damped_mean
model:
  pooling:
    damped_mean:
      weight: 0
