name: gru
_target_: tracecrf.models.tagger.encoders.GRU
span: 256  # calls
hidden_size: 32
layers: 1
