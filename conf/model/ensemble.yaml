# The tagger beside classifiers of whole frames, in a weighted sum. It has every option of crf.
defaults:
  - crf
  - _self_
  - override context: none
  - override pooling: mix

name: ensemble

read_objects: false
batch_size: 64
min_batches: 24
new_call: 0  # the guard judges those

validation:
  most_fits: 1

guard:
  enabled: true
  fade: 0.1  # what a count loses at each familiar call
  headroom: 2.0  # a limit is this many times the highest count of a normal group
  one_offs: 5  # pieces of a lone recording that do not count towards it
