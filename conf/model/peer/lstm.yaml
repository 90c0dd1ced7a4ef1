# An LSTM in plain torch, on each trace's first 256 calls.
name: lstm
peer:
  _target_: tracecrf.runs.peers.lstm
