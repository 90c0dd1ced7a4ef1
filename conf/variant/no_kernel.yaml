# @package _global_
label: no_kernel
model:
  pooling:
    kernel:
      weight: 0
