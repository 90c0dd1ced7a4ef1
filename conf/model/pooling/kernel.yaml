# Kernel logistic regression on a frame's mix of calls and its length.
kernel:
  _target_: tracecrf.models.tagger.kernel.Kernel
  weight: 1.75
  landmarks: 2048
  damped_gamma: 2.0  # on sublinear tf-idf of the calls
  root_gamma: 1.5  # on the roots of their shares
  length_gamma: 0.4  # on the log of the length
  ridge: 0.1
  scale: 10.0  # of the coefficients, and so of their learning rate
  bias: -3.0  # at the start
