attention:
  _target_: tracecrf.models.tagger.poolings.Attention
  weight: 0.5
  hidden_size: 64
  dropout: 0.15  # of a frame's windows
