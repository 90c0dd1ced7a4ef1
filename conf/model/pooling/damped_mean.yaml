# The mean of the encoder's vectors, with repeats damped.
damped_mean:
  _target_: tracecrf.models.tagger.poolings.DampedMean
  weight: 0.5
  hidden_size: 64
  dropout: 0.15  # of a frame's windows
