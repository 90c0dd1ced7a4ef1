name: gru
_target_: tracecrf.models.tagger.encoders.GRU
hidden_size: 32
layers: 1
