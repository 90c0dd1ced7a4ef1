# A causal convolution over the last ngram calls.
name: conv
_target_: tracecrf.models.tagger.encoders.Convolution
hidden_size: 32
layers: 1
