# The cosine distance to the nearest normal frames.
neighbours:
  _target_: tracecrf.models.tagger.kernel.Neighbours
  weight: 0.5
  landmarks: 4096
  neighbours: 3
  damping: 0.1  # a call counts 1 + damping * log(count)
  floor: 0.003  # distances well below this are all alike
