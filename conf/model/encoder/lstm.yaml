name: lstm
_target_: tracecrf.models.tagger.encoders.LSTM
hidden_size: 32
layers: 1
