# An LSTM in plain torch, with the maximum over all the calls of a trace.
name: lstm
peer:
  _target_: tracecrf.runs.peers.lstm
  epochs: 10
  piece: 256  # calls that it reads in one go
  pieces_per_step: 8  # of one trace, in training
