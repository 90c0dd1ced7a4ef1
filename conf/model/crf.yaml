# Embedded calls, an encoder, a CRF, and poolings. docs/detectors.md explains each part.
defaults:
  - encoder: conv
  - pooling: mix
  - _self_

name: crf
embedding_size: 16
frame: 2048  # calls that a pooling judges together

lr: 0.01
weight_decay: 0.01
activity_penalty: 0.02  # on the mean square of the encoder's part of the emissions
warmup: 0.05  # the share of the steps over which the learning rate rises; it then falls along a cosine
batch_size: 64  # traces; the processes of an intrusive capture count as one
min_batches: 16  # per epoch; a smaller data set is shuffled and passed over again
max_frames: 4  # of one trace or capture in a batch; an intrusion gives its most unusual ones
max_examples: 10000  # per class; past this, the epochs pass over a sample. Novelty and contrast count all
balance: 0.25  # intrusions are repeated (normal traces / intrusions) ** balance times
loss_knee: 10.0  # past this, a loss grows only as a logarithm, so a wrong label cannot decide the fit

validation:
  folds: 5  # one of this many grouped folds of the training data
  refit: true  # whether to train again on all of it, for as many epochs
  chain_first: true  # on much data, try the chain for an epoch; if it suffices, train no other pooling
  sharpness: 4.0  # a pooling's weight is divided by its validation loss to this power
  tolerated_errors: 0.05  # per intrusion; with no more than these, the chain works alone
  normal_margin: 3.0  # how much more room the chain's threshold leaves normal traces than intrusions
  price: 2.0  # in errors, of moving a threshold away from even odds

# With no intrusions to train on, foreign stretches are spliced into normal frames.
normal_only:
  splices: 0.5  # per normal trace
  min_splices: 64
  shortest: 2  # calls in one
  longest: 16
  irregular: 0.01  # if more than this share of normal groups has an odd stretch, neighbours join the chain
  headroom: 0.5  # the chain's threshold rises by this share of its distance from the median normal score,
  margin: 3.0  # and by at least this many nats

# The mean and standard deviation of each Gaussian prior, in nats. [0, 0] takes a term out.
priors:
  enter: [-14.0, 1.0]
  stay: [-0.5, 0.1]
  ngram: [0.0, 3.0]  # summed over a window's suffixes
  novelty: [1.0, 0.3]  # of a window that is unfamiliar at every length
  unknown_call: [1.0, 0.1]
  contrast: [5.0, 10.0]

guard:
  enabled: true
  fade: 0.1  # what a count loses at each familiar call
  headroom: 2.0  # a limit is this many times the highest count of a normal group
  one_offs: 5  # pieces of a lone recording that do not count towards it
