# A weight of 0 takes a pooling out, as in model.pooling.kernel.weight=0.
defaults:
  - stretch
  - damped_mean
  - tfidf
  - kernel
  - neighbours
