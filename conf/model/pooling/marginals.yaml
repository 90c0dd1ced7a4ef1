# The mean of the CRF's marginals.
marginals:
  _target_: tracecrf.models.tagger.poolings.MeanMarginal
  weight: 1.0
  floor: 0.0001  # added to the mean before its log is taken
