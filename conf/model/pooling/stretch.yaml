# The chance of any intrusive stretch.
stretch:
  _target_: tracecrf.models.tagger.poolings.AnyStretch
  weight: 0.05
