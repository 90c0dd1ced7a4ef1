name: transformer
_target_: tracecrf.models.tagger.encoders.Transformer
span: 256  # calls
hidden_size: 32  # of the feed-forward layer
layers: 1
heads: 2
