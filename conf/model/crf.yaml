# Embedded calls, an encoder, a context, a CRF, and a pooling. docs/detectors.md explains each part.
defaults:
  - encoder: conv
  - context: counts
  - pooling: stretch
  - _self_

name: crf
embedding_size: 16
frame: 2048  # calls that a pooling judges together
read_objects: true  # whether to embed each call's action, object, error and program, where there are attacks
tags: binary  # or kinds: a tag for each kind of attack
labels: traces  # or calls: also train on the calls that the data labels as intrusive
init_from: null  # the run's option of this name sets it

lr: 0.02
weight_decay: 0.01
activity_penalty: 0.02  # on the mean square of the encoder's part of the emissions
warmup: 0.05  # the share of the steps over which the learning rate rises; it then falls along a cosine
batch_size: 128  # traces; the processes of an intrusive capture count as one
min_batches: 16  # per epoch; a smaller data set is shuffled and passed over again
max_frames: 4  # of one trace or capture in a batch; an intrusion gives its most unusual ones
max_examples: 10000  # per class; past this, the epochs pass over a sample. Novelty and contrast count all
balance: 0.25  # intrusions are repeated (normal traces / intrusions) ** balance times
loss_knee: 10.0  # past this, a loss grows only as a logarithm, so a wrong label cannot decide the fit
new_call: 16.0  # nats for a call that no normal trace makes, where no normal group has a call of its own
cuda_graphs: false  # on one GPU, replay each batch's step as a CUDA graph. This has not run on a card yet

validation:
  folds: 5  # grouped folds of the training data. The first validates each epoch
  most_fits: 5  # how many of them may be fitted to set the thresholds; fewer are, where errors are few
  refit: true  # whether to train again on all of the data, for as many epochs
  padding: 2000  # held-out traces are also scored amid this many normal calls,
  padded_alarms: 0.048  # where at most this share of the normal ones may raise an alarm
  normal_margin: 3.0  # nats of room that the chain's threshold leaves normal traces
  price: 1.0  # in errors, of moving a threshold away from even odds

# With no intrusions to train on, foreign stretches are spliced into normal frames.
normal_only:
  splices: 0.5  # per normal trace
  shortest: 2  # calls in one
  longest: 16
  irregular: 0.01  # if more than this share of normal traces has an odd stretch, whole processes are compared too
  headroom: 0.5  # the chain's threshold rises by this share of its distance from the median normal score,
  margin: 6.0  # and by at least this many nats

# The mean and standard deviation of each Gaussian prior, in nats. [0, 0] takes a term out.
priors:
  enter: [-14.0, 1.0]
  stay: [-0.5, 0.1]
  ngram: [0.0, 3.0]  # summed over a window's suffixes
  novelty: [1.0, 0.3]  # of a window that is unfamiliar at every length
  unknown_call: [1.0, 0.1]
  object: [0.0, 12.0]  # of each field of a call
  contrast: [5.0, 10.0]
